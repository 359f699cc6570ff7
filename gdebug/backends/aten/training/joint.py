"""One training step of a module as a single graph: model, loss, and the way back.

It is recorded on fake tensors, so it takes no memory, and below autograd, so custom autograd
functions and tensor hooks are in it. `torch.export` would drop both without a word.
"""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import fx
from torch.autograd.graph import saved_tensors_hooks

from gdebug.backends.aten.capture import Captured
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.calls import Calls
from gdebug.backends.aten.training.caveats import ONE_DRAW, OWN_CHECKPOINTS, RESEEDS, SPARSE
from gdebug.backends.aten.training.forecast.card import CardKernels
from gdebug.backends.aten.training.forecast.card_view import (
    SEES_A_CPU,
    SeesCard,
    with_cards_autocast,
)
from gdebug.backends.aten.training.holdings import Holdings, bytes_of
from gdebug.backends.aten.training.indices import RealIndices, is_index
from gdebug.backends.aten.training.recorder import COPIED, StepRecorder, place_of
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.modules import Call, borrowed, cause_of
from gdebug.backends.pytorch.outputs import Loss, loss_of, tensors_of
from gdebug.backends.pytorch.randomness import own_randomness
from gdebug.backends.pytorch.strays import without_strays
from gdebug.backends.pytorch.watching.moment import Moment, RandomStates, as_at
from gdebug.backends.quiet import quiet
from gdebug.errors import GdebugError, ModelError, UsageError
from gdebug.graph.model import Training

_MOST_BYTES_TO_RUN = 2 << 30
"""Of weights. A larger model is run for real only as the last resort."""
Made = TypeVar("Made")
_FAILS = "A training step fails on these inputs. "
_NO_HOOKS = (
    "Nothing can be recomputed: the model uses torch.func, which allows no saved-tensor hooks."
)
_NEEDS_DATA = (
    "\nIts ops or sizes depend on data, and with plan_for=, world_size= or weights on the meta "
    "device a step is recorded without any. With real weights and none of those, one is run."
)


@dataclass(frozen=True)
class Setup:
    """Everything that decides which ops a step runs, beside the module and its inputs."""

    device: torch.device
    autocast: torch.dtype | None = None
    loss: Loss | None = None
    moment: Moment | None = None
    has_hooks: bool = True
    """Saved-tensor hooks show what autograd holds, and a plan needs them."""
    for_card: bool = False
    """It takes a CUDA card's kernels, on CPU tensors."""
    sees_card: bool = True
    """With `for_card`: the model's own code is told that its tensors are on one."""
    may_run: bool = True
    """Whether a real step can stand in for one that cannot be recorded without data."""

    @property
    def is_on_card(self) -> bool:
        return self.for_card or self.device.type != "cpu"


class Way(Enum):
    """How a step is recorded."""

    FAKE = auto()
    REAL = auto()
    AS_WHEN_COMPILING = auto()


_NOTICES = {
    Way.REAL: "This is a trace of one step: it holds only the branches that these inputs took.",
    Way.AS_WHEN_COMPILING: "This step takes the branches that the model takes under "
    "torch.compile, so eager mode may run other ops.",
}


@dataclass
class Joint:
    captured: Captured
    facts: Training
    """Its `gradients` are the parameters whose gradients follow the loss among the outputs."""
    way: Way
    setup: Setup
    notices: list[str] = field(default_factory=list)
    draws: RandomStates | None = None
    """Python's and numpy's generators before the step, if it draws from them."""

    @property
    def is_trace(self) -> bool:
        """Whether it holds only the branches that its own data took."""
        guards = self.captured.module.graph.find_nodes(op="call_function", target=markers.expect)
        return self.way is Way.REAL or bool(guards)


def seeing_a_card(for_card: bool, work: Callable[[bool], Made]) -> tuple[Made, tuple[str, ...]]:
    """Where the model's code for a card fails, it is shown the CPU, and a caveat says so.

    `work` is given `Setup.sees_card`.
    """
    try:
        return work(True), ()
    except ModelError as error:
        if not for_card:
            raise
        reason = str(error).removeprefix(_FAILS).removesuffix(_NEEDS_DATA)
    return work(False), (f"{SEES_A_CPU} {reason}",)


@contextlib.contextmanager
def in_models_view(setup: Setup, caveats: list[str]) -> Iterator[None]:
    """For `for_card`. It comes after all other modes."""
    with contextlib.ExitStack() as stack:
        if setup.for_card:
            stack.enter_context(with_cards_autocast(caveats))
            stack.enter_context(SeesCard() if setup.sees_card else contextlib.nullcontext())
        yield


def failure(problem: str, reason: str) -> ModelError:
    if op := re.search(r"no rule registered for HigherOrderOperator (\w+)", reason):
        return ModelError(f"gdebug cannot record a training step that uses torch's {op[1]}.")
    needs_data = reason.startswith(("DynamicOutputShape", "DataDependentOutput"))
    return ModelError(f"{problem}{reason}{_NEEDS_DATA * needs_data}")


def record_step(
    module: torch.nn.Module, call: Call, setup: Setup, only: Way | None = None
) -> Joint:
    joint, caveats = seeing_a_card(
        setup.for_card,
        lambda sees: _by_first_way(module, call, replace(setup, sees_card=sees), only),
    )
    facts = replace(joint.facts, caveats=(*joint.facts.caveats, *caveats))
    return replace(joint, facts=facts, notices=[*joint.notices, *caveats])


def _is_small(tensors: Iterable[torch.Tensor]) -> bool:
    return sum(t.numel() * t.element_size() for t in tensors) <= _MOST_BYTES_TO_RUN


def _by_first_way(module: torch.nn.Module, call: Call, setup: Setup, only: Way | None) -> Joint:
    tensors = (*module.parameters(), *module.buffers(), *call.tensors())
    ways = [Way.FAKE, Way.AS_WHEN_COMPILING]
    if only or setup.for_card or not all(map(private.has_elements, tensors)):
        ways, setup = [only] if only else ways, replace(setup, may_run=False)
    else:
        ways.insert(1 if _is_small(tensors) else 2, Way.REAL)
    reasons: dict[Way, str] = {}
    for way in ways:
        try:
            joint = record(module, call, setup, way)
        except GdebugError:
            raise
        except Exception as error:
            reasons[way] = cause_of(error)
            if setup.has_hooks and "saved tensor hooks" in reasons[way]:
                joint = _by_first_way(module, call, replace(setup, has_hooks=False), only)
                return replace(joint, notices=[*joint.notices, _NO_HOOKS])
            if way is Way.REAL:
                break
        else:
            if reasons:
                why = f"Recording without data failed with {reasons[Way.FAKE]}"
                joint.notices.append(f"{_NOTICES[way]} {why}")
            return joint
    raise failure(_FAILS, reasons.get(Way.REAL) or reasons[ways[0]])


def record(
    module: torch.nn.Module, call: Call, setup: Setup, way: Way, backward: bool = True
) -> Joint:
    call, device = call.sorted(), setup.device
    recorder = StepRecorder(module, sys._getframe())
    mode = None if way is Way.REAL else private.FakeTensorMode(allow_non_fake_inputs=True)
    indices = RealIndices(not setup.may_run) if way is Way.FAKE else None
    checkpoints: list[bool] = []
    caveats, holdings = [_NOTICES[way]] if way in _NOTICES else [], Holdings(module)
    with contextlib.ExitStack() as stack:
        for guard in (
            borrowed(module, call, train=True),
            quiet("torch"),
            torch.inference_mode(False),
        ):
            stack.enter_context(guard)
        stack.enter_context(without_strays(module, setup.loss))
        stack.enter_context(own_randomness(device, device.type != "cpu"))
        stack.enter_context(as_at(setup.moment))
        draws = RandomStates.outside_torch()
        fed, inputs = _feed(module, call, recorder, device, mode, indices)
        recorder.follow_scopes(module)
        recorder.keys.follow(module)
        tables = _swap_in_stand_ins(module, recorder, device, mode)
        holdings.begin()
        recorder.note_random_state()
        for context in (
            mode or asserts.checking(module, fed.tensors()),
            indices,
            CardKernels() if setup.for_card else None,
            Calls(recorder, indices),
            private.as_when_compiling() if way is Way.AS_WHEN_COMPILING else None,
            private.without_checkpoints(lambda: checkpoints.append(True)),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            saved_tensors_hooks(recorder.pack, recorder.unpack) if setup.has_hooks else None,
            recorder,
            in_models_view(setup, caveats),
        ):
            stack.enter_context(context or contextlib.nullcontext())
        with torch.autocast(device.type, setup.autocast, setup.autocast is not None):
            output = module(*fed.args, **fed.kwargs)
            _write_back(tables)
            recorder.mark(markers.model_outputs, *tensors_of(output), *holdings.made(fed.tensors()))
            loss = loss_of(output, setup.loss) if backward else None
        output_bytes = bytes_of(tensors_of(output))
        del output
        torch.clear_autocast_cache()  # as on leaving the outermost autocast, which this is not
        outputs = {} if loss is None else _differentiate(recorder, loss, caveats)
        recorder.end()
        weight_bytes = holdings.weight_bytes(recorder.outside.values())
        lasting_bytes = bytes_of(holdings.made(fed.tensors()))
        has_drawn = draws.has_drawn()
    caveats += [ONE_DRAW] * has_drawn
    recorder.graph.output(tuple(outputs.values()))
    captured = Captured(private.uncompiled(recorder.root, recorder.graph), inputs)
    facts = Training(
        "",
        dict.fromkeys(list(outputs)[1:], ""),
        without_gradient(module, outputs),
        weight_bytes=weight_bytes,
        planned_for="cuda" if setup.for_card else None,
        lasting_bytes=lasting_bytes,
        output_bytes=output_bytes,
        caveats=tuple(dict.fromkeys(caveats)),
    )
    notices = [OWN_CHECKPOINTS] * bool(checkpoints) + [ONE_DRAW] * has_drawn
    notices += [RESEEDS] * recorder.has_reseeded
    return Joint(captured, facts, way, setup, notices, draws if has_drawn else None)


def without_gradient(module: torch.nn.Module, gradients: Collection[str]) -> dict[str, str]:
    return {
        name: "no gradient reaches it" if parameter.requires_grad else "frozen"
        for name, parameter in module.named_parameters()
        if name not in gradients
    }


def _feed(
    module: torch.nn.Module,
    call: Call,
    recorder: StepRecorder,
    device: torch.device,
    mode: Any,
    indices: RealIndices | None,
) -> tuple[Call, dict[str, torch.Tensor]]:
    """The call with stand-ins, and by their names the tensors that runs are to use."""
    names, inputs = iter(input_names(module, call)), {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        name = next(names)
        if indices and private.has_elements(tensor) and (is_index(tensor) or "mask" in name):
            made = indices.copy_of(tensor, device)
        else:
            made = _stand_in(tensor, device, mode)
        inputs[recorder.add_input(name, made)] = _on(tensor.detach(), device)
        return made

    return call.map(stand_in), inputs


def _differentiate(
    recorder: StepRecorder, loss: torch.Tensor, caveats: list[str]
) -> dict[str, fx.Node]:
    """The loss, then the gradients."""
    if not loss.requires_grad:
        raise UsageError(
            "No gradient reaches a parameter: the loss does not depend on anything that has "
            "requires_grad. Look for frozen parameters, detach() and no_grad."
        )
    outputs = {"": recorder.mark(markers.loss, loss)}
    recorder.is_backward = True
    recorder.lifetimes.begin_backward()
    recorder.sums.follow(loss)
    sources = dict(recorder.sources)
    found: Any = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
    for (name, source), gradient in zip(sources.items(), found, strict=True):
        if gradient is not None:
            outputs[name] = node = recorder.mark(markers.gradient, gradient, name=f"{name}_grad")
            max(node.all_input_nodes[0], outputs[""]).append(node)  # handed over at once
            node.meta.update(place_of(min(recorder.node_of(source).users)))
            if gradient.layout != torch.strided:
                caveats.append(SPARSE)
            elif not _is_laid_out_as(gradient, source):
                node.meta[COPIED] = source.numel() * source.element_size()
    return outputs


def _is_laid_out_as(gradient: torch.Tensor, source: torch.Tensor) -> bool:
    strides = zip(source.shape, source.stride(), gradient.stride(), strict=True)
    return all(ours == theirs for size, ours, theirs in strides if size > 1)


def _on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor for runs to use. One without data becomes a fake one on the device."""
    if private.has_elements(tensor):
        return tensor.to(device)
    return _stand_in(tensor, device, private.FakeTensorMode()).detach()


def _stand_in(
    tensor: torch.Tensor, device: torch.device, mode: Any, copy: bool = True
) -> torch.Tensor:
    if mode is None:
        made = tensor.detach().to(device, copy=copy)
    elif tensor.layout != torch.strided:
        raise NotImplementedError(f"a {tensor.layout} tensor has no size without its data")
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
    buffers, is_small = [], _is_small(module.parameters())
    for prefix, part in module.named_modules():
        parameters, own_buffers = private.own_tensors(part)
        for table in (parameters, own_buffers, vars(part)):
            for key, tensor in list(table.items()):
                if not isinstance(tensor, torch.Tensor) or tensor.grad_fn is not None:
                    continue
                if id(tensor) not in made:
                    is_copied = is_small or table is not parameters
                    made[id(tensor)] = _stand_in(tensor, device, mode, is_copied)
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


def input_names(module: torch.nn.Module, call: Call) -> list[str]:
    try:
        named = inspect.signature(module.forward).bind_partial(*call.args).arguments
    except (TypeError, ValueError):
        named = {}
    positional = [*named, *["input"] * len(call.args)]
    pairs = (*zip(positional, call.args, strict=False), *call.kwargs.items())
    return [name for name, item in pairs for _ in Call((item,), {}).tensors()]
