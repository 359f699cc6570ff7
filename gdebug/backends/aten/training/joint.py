"""One training step of a module as a single graph: model, loss, and the way back.

It is recorded on fake tensors, so it takes no memory, and below autograd, so custom autograd
functions and tensor hooks are in it. `torch.export` would drop both without a word.
"""

import contextlib
import inspect
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx

from gdebug.backends.aten.capture import Captured
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.calls import Calls
from gdebug.backends.aten.training.recorder import STOP, StepRecorder, place_of
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call, borrowed, cause_of, plain_attributes
from gdebug.backends.pytorch.outputs import Loss, Template, loss_of
from gdebug.backends.pytorch.randomness import own_randomness
from gdebug.backends.quiet import quiet
from gdebug.errors import GdebugError, ModelError, UsageError


@dataclass(frozen=True)
class Setup:
    """Everything that decides which ops a step runs, beside the module and its inputs."""

    device: torch.device
    autocast: torch.dtype | None = None
    loss: Loss | None = None


@dataclass
class Joint:
    captured: Captured
    template: Template
    gradients: list[str]
    """The parameters whose gradients follow the loss among the outputs."""
    smooth: list[bool]
    """Which outputs of the model require a gradient."""
    outsiders: dict[str, torch.Tensor]
    """Tensors that require a gradient, and are neither the module's nor inputs."""
    attributes: list[str]
    """Plain attributes that the forward pass changes."""
    notices: list[str] = field(default_factory=list)
    is_trace: bool = False
    """It was recorded on real data, and holds only the branches that those took."""
    unrepeatable: str = ""
    """Why the recording cannot stand in for the module, if so."""


def record_step(module: torch.nn.Module, call: Call, setup: Setup) -> Joint:
    tensors = (*module.parameters(), *module.buffers(), *call.tensors())
    for is_fake in (True, False):
        try:
            joint = record(module, call, setup, is_fake)
            break
        except GdebugError:
            raise
        except Exception as error:
            reason = cause_of(error)
            if not is_fake or not all(map(private.has_elements, tensors)):
                raise ModelError(f"A training step fails on these inputs. {reason}") from None
    if not is_fake:
        joint.is_trace = True
        joint.notices.append(
            "This is a trace of one step: it holds only the branches that these inputs took. "
            f"Recording without data failed with {reason}"
        )
    return joint


def record(
    module: torch.nn.Module, call: Call, setup: Setup, is_fake: bool, backward: bool = True
) -> Joint:
    call = call.sorted()
    recorder, calls = StepRecorder(module, sys._getframe()), Calls()
    mode = private.FakeTensorMode(allow_non_fake_inputs=True) if is_fake else None
    checkpoints: list[bool] = []
    with contextlib.ExitStack() as stack:
        for guard in (borrowed(module, train=True), quiet("torch"), torch.inference_mode(False)):
            stack.enter_context(guard)
        stack.enter_context(own_randomness(setup.device, setup.device.type != "cpu"))
        drawn = stack.enter_context(_other_generators())
        before = plain_attributes(module)
        recorder.follow_scopes(module)
        tables = _swap_in_stand_ins(module, recorder, setup.device, mode)
        fed = call.map(lambda tensor: _stand_in(tensor, setup.device, mode))
        inputs = {
            recorder.add_input(name, tensor): _on(given.detach(), setup.device)
            for name, tensor, given in zip(
                _input_names(module, call), fed.tensors(), call.tensors(), strict=True
            )
        }
        with (
            mode or contextlib.nullcontext(),
            calls,
            private.as_when_compiling(),
            private.without_checkpoints(lambda: checkpoints.append(True)),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            recorder,
        ):
            with torch.autocast(setup.device.type, setup.autocast, setup.autocast is not None):
                template = Template(module(*fed.args, **fed.kwargs))
                _write_back(tables)
                recorder.mark(markers.model_outputs, *template.tensors)
                cut = [t.detach().requires_grad_(t.requires_grad) for t in template.tensors]
                for tensor, output in zip(cut, template.tensors, strict=True):
                    recorder.note(tensor, recorder.node_of(output))
                loss = loss_of(template.filled(cut), setup.loss) if backward else None
            outputs = {} if loss is None else _differentiate(recorder, template, cut, loss)
        after = plain_attributes(module)
    attributes = [name for name in before if after.get(name) != before[name]]
    recorder.graph.output(tuple(outputs.values()))
    _drop_saved_detaches(recorder.graph)
    captured = Captured(private.uncompiled(recorder.root, recorder.graph), inputs)
    smooth = [tensor.requires_grad for tensor in template.tensors]
    outsiders = {
        name: tensor
        for name, tensor in recorder.sources.items()
        if name not in inputs and id(tensor) not in recorder.weights
    }
    joint = Joint(captured, template.hollowed(), list(outputs)[1:], smooth, outsiders, attributes)
    if checkpoints:
        joint.notices.append(
            "The model's own checkpoint calls are left out: the plan replaces them."
        )
    if drawn:
        joint.unrepeatable = f"it draws from {drawn[0]}, and a graph would repeat one draw"
    if calls.escapes and not is_fake:
        joint.unrepeatable = f"it reads a tensor's data with {min(calls.escapes)}()"
    return joint


def _differentiate(
    recorder: StepRecorder, template: Template, cut: list[torch.Tensor], loss: torch.Tensor
) -> dict[str, fx.Node]:
    """The loss, then the gradients. The loss is differentiated apart from the model, since in the
    user's loop autograd does that part."""
    if not loss.requires_grad:
        raise UsageError(
            "No gradient reaches a parameter: the loss does not depend on anything that has "
            "requires_grad. Look for frozen parameters, detach() and no_grad."
        )
    outputs = {"": recorder.mark(markers.loss, loss)}
    recorder.is_backward = True
    names, sources = list(recorder.sources), list(recorder.sources.values())
    smooth = [at for at, tensor in enumerate(cut) if tensor.requires_grad]
    found: Any = torch.autograd.grad(
        loss, [cut[at] for at in smooth] + sources, allow_unused=True, retain_graph=True
    )
    tangents = {
        at: recorder.through(markers.output_gradient, tangent.contiguous(), role=at)[0]
        for at, tangent in zip(smooth, found, strict=False)
        if tangent is not None
    }
    turn = max([outputs[""], *map(recorder.node_of, tangents.values())])
    ends = [template.tensors[at] for at in tangents]
    through: Any = [None] * len(sources)
    if ends:
        through = torch.autograd.grad(ends, sources, list(tangents.values()), allow_unused=True)
    for name, own, direct in zip(names, through, found[len(smooth) :], strict=True):
        if own is not None:
            own, node = recorder.through(markers.gradient, own, f"{name}_grad", name)
            max(node.all_input_nodes[0], turn).append(node)  # handed over at once
        if direct is not None:
            whole = direct if own is None else direct + own
            node = recorder.mark(markers.gradient, whole, name=f"{name}_grad")
        if own is not None or direct is not None:
            node.meta.update(place_of(min(recorder.node_of(recorder.sources[name]).users)))
            outputs[name] = node
    return outputs


def _drop_saved_detaches(graph: fx.Graph) -> None:
    """Autograd detaches each result that it saves. Only the model's own detaches matter."""
    end = next(iter(graph.find_nodes(op="call_function", target=markers.loss)), None)
    for node in reversed(
        graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default)
    ):
        if all(end is not None and user > end for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    for node in graph.nodes:
        if node.meta.get(STOP) and not node.users:
            del node.meta[STOP]


def _on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor for runs to use. One without data becomes a fake one on the device."""
    if private.has_elements(tensor):
        return tensor.to(device)
    return _stand_in(tensor, device, private.FakeTensorMode()).detach()


def _stand_in(tensor: torch.Tensor, device: torch.device, mode: Any) -> torch.Tensor:
    if mode is None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        made = tensor.detach().to(device, copy=not is_parameter)
    else:
        shape, stride, dtype = tensor.shape, tensor.stride(), tensor.dtype
        with mode:
            made = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return made.requires_grad_(tensor.requires_grad)


_Entry = tuple[dict[str, Any], str, torch.Tensor]


def _swap_in_stand_ins(
    module: torch.nn.Module, recorder: StepRecorder, device: torch.device, mode: Any
) -> list[_Entry]:
    """Tied weights share one stand-in. Returns the places of the buffers."""
    made: dict[int, torch.Tensor] = {}
    buffers = []
    for prefix, part in module.named_modules():
        parameters, own_buffers = private.own_tensors(part)
        for table in (parameters, own_buffers, vars(part)):
            for key, tensor in list(table.items()):
                if not isinstance(tensor, torch.Tensor) or tensor.grad_fn is not None:
                    continue
                if id(tensor) not in made:
                    made[id(tensor)] = _stand_in(tensor, device, mode)
                    path = f"{prefix}.{key}".lstrip(".")
                    recorder.weights[id(made[id(tensor)])] = path, _on(tensor.detach(), device)
                table[key] = made[id(tensor)]
                buffers += [(table, key, table[key])] * (table is own_buffers)
    return buffers


def _write_back(buffers: list[_Entry]) -> None:
    """`self.buffer = …` becomes a write, which a graph can hold."""
    for table, key, old in buffers:
        new = table.get(key)
        if new is not None and new is not old and new.shape == old.shape:
            with torch.no_grad():
                old.copy_(new)


def _input_names(module: torch.nn.Module, call: Call) -> list[str]:
    try:
        named = inspect.signature(module.forward).bind_partial(*call.args).arguments
    except (TypeError, ValueError):
        named = {}
    positional = [*named, *["input"] * len(call.args)]
    pairs = (*zip(positional, call.args, strict=False), *call.kwargs.items())
    return [name for name, item in pairs for _ in Call((item,), {}).tensors()]


@contextlib.contextmanager
def _other_generators() -> Iterator[list[str]]:
    """Puts Python's and NumPy's generators back, and lists those that were drawn from."""
    python, numpy, drawn = random.getstate(), np.random.get_state(), list[str]()
    try:
        yield drawn
    finally:
        drawn += ["Python's random"] * (random.getstate() != python)
        now: Any = np.random.get_state()
        drawn += ["numpy.random"] * (not all(map(np.array_equal, now, numpy)))
        random.setstate(python)
        np.random.set_state(numpy)
