"""FX graphs as routines: Dynamo's from a real run, and ATen graphs from their ops' schemas."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from gdebug.backends.compile.private import lineage
from gdebug.backends.compile.private.dynamo import example_of, hint_of, is_transformed
from gdebug.backends.compile.worker.graphs.routines import (
    Fixed,
    Instruction,
    Routine,
    Variable,
    dtype_name,
    plain_tensors,
    variable_for,
)
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import schema_of, storage_id, version_of
from gdebug.backends.pytorch.randomness import random_state
from gdebug.backends.pytorch.state import stamps
from gdebug.graph.model import Trait

_DRAWS = ("run_and_save_rng_state", "inductor_seeds", "inductor_seed")
_OWN_OPS = ("aten", "prims", "inductor", "mkldnn", "mkl", "onednn")
_MODES = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled", "_log_api_usage_once")
"""Each node runs in the modes that it was seen in, so these are no steps."""


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call")]


def _run(module: fx.GraphModule, node: fx.Node, variables: dict[str, Any]) -> None:
    def value(read: fx.Node) -> Any:
        is_body = read.op == "get_attr" and read.name not in variables
        return operator.attrgetter(str(read.target))(module) if is_body else variables[read.name]

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    target: Any = node.target
    if node.op == "call_method":
        target, args = getattr(args[0], target), args[1:]
    elif node.op == "call_module":
        target = module.get_submodule(target)
    variables[node.name] = target(*args, **kwargs)


def _instruction(routine: Routine, module: fx.GraphModule, node: fx.Node) -> Instruction:
    op, settings = ops.name_of(node.target), ops.by_name(node.target, node.args, node.kwargs)
    is_setting = (it for it in settings.items() if not _mentions_node(it[1]))
    return Instruction(
        node.name,
        op,
        [read.name for read in node.all_input_nodes if read.name in routine.variables],
        [node.name],
        partial(_run, module, node),
        origins=lineage.origins_of([node]),
        traits=ops.traits_of(op),
        attributes={name: str(value) for name, value in is_setting if value is not None},
        is_pure=is_pure(node),
    )


def is_pure(node: fx.Node) -> bool:
    """A custom op, a body or a function of the user's may have state or side effects."""
    home = str(getattr(node.target, "__module__", ""))
    if home.startswith(("torch._ops.", "torch.ops.")):
        return home.rpartition(".")[2] in _OWN_OPS and ops.name_of(node.target) != "_print"
    return node.op == "call_method" or home.partition(".")[0] in ("torch", "_operator", "math")


def _mentions_node(argument: Any) -> bool:
    found: list[fx.Node] = []
    fx.node.map_arg(argument, found.append)
    return bool(found)


def _frame(module: fx.GraphModule) -> Routine:
    """With its inputs, constants and outputs."""
    inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
    ends = module.graph.output_node().args[0]
    assert isinstance(ends, Sequence)
    outputs = [end.name if isinstance(end, fx.Node) else Fixed(end) for end in ends]
    routine = Routine(inputs, [], outputs, dict.fromkeys(inputs, Variable()))
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(data := operator.attrgetter(node.target)(module), torch.Tensor):
            routine.constants[node.name], routine.variables[node.name] = data, variable_for(data)
    return routine


def is_random(node: fx.Node) -> bool:
    return ops.name_of(node.target) in _DRAWS or ops.is_random(node.target, node.args, node.kwargs)


def example_variable(node: fx.Node) -> Variable:
    if (form := lineage.form_of(node)) is None:
        return variable_for(hint_of(example_of(node)))
    sizes = tuple(size for size in form[1] if size is not None)
    return Variable(dtype_name(form[0]), sizes if sizes == form[1] else None)


def flops_of(node: fx.Node) -> int:
    """Two for each multiply-add of a product, and else one for each element."""
    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
        return hint_of(formula(*args, **kwargs, out_val=example_of(node))) or 0
    moves = Trait.MOVES in ops.traits_of(ops.name_of(node.target))
    return 0 if moves else math.prod(example_variable(node).shape or (0,))


def aten_routine(module: fx.GraphModule) -> Routine:
    routine = _frame(module)
    for node in _calls(module):
        if node.target is operator.getitem and not node.users:  # its tuple may be gone
            continue
        step = _instruction(routine, module, node)
        written = ops.written(node.target, node.args, node.kwargs)
        step.written = [read.name for read in written if isinstance(read, fx.Node)]
        step.traits |= Trait.RANDOM if is_random(node) else Trait.NONE
        step.flops = flops_of(node)
        is_view = schema_of(node.target) and ops.may_alias(node.target)
        is_view = is_view or node.target is operator.getitem or step.op == "_unsafe_view"
        routine.instructions.append(step)
        routine.variables[node.name] = replace(
            example_variable(node),
            view_of=next(iter([*step.written, *step.reads]), None) if is_view else None,
            equals=node.meta.get(lineage.EQUALS),
        )
    return routine


def _versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(version_of, tensors))


class _Observer(fx.Interpreter):
    """Dynamo's nodes are any torch functions, so only a run tells what they alias and write."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.routine, self._module, self._device = _frame(module), module, device
        self.is_opaque = False

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call") or ops.name_of(node.target) in _MODES:
            return super().run_node(node)
        step, kind = _instruction(self.routine, self._module, node), self._device.type
        read = {n.name: list(plain_tensors(self.env[n])) for n in node.all_input_nodes}
        is_custom = schema_of(node.target) is not None and not step.is_pure
        marks = stamps if is_custom or step.op in ops.NORMS else _versions
        before = {name: marks(tensors) for name, tensors in read.items()}
        state = random_state(self._device)
        if torch.is_autocast_enabled(kind):
            step.run = torch.autocast(kind, torch.get_autocast_dtype(kind))(step.run)
        result = super().run_node(node)
        self.is_opaque |= is_transformed(result) or "_functorch" in str(
            node.target.__module__ if callable(node.target) else ""
        )
        if self.is_opaque:
            return result
        step.written = [name for name, tensors in read.items() if marks(tensors) != before[name]]
        if is_custom and step.written and not ops.written(node.target, node.args, node.kwargs):
            self.routine.undeclared.append(step.op)
        if not torch.equal(state, random_state(self._device)):
            step.traits |= Trait.RANDOM
        own = set(map(storage_id, plain_tensors(result)))
        bases = (name for name in step.reads if own & set(map(storage_id, read[name])))
        self.routine.instructions.append(step)
        self.routine.variables[node.name] = replace(
            variable_for(result), view_of=next(bases, None), equals=node.name
        )
        if result is None and not node.users:
            step.gives = []
        return result


def dynamo_routine(
    module: fx.GraphModule, args: list[Any], device: torch.device
) -> tuple[Routine, Any]:
    """With the outputs of the run that it takes."""
    observer, state = _Observer(module, device), random_state(device)
    versions = [_versions(plain_tensors(arg)) for arg in args]
    outputs = observer.run(*args)
    if not observer.is_opaque:
        return observer.routine, outputs
    routine = _frame(module)
    made = {n: d for n, d in zip(routine.outputs, outputs, strict=True) if isinstance(n, str)}
    gives = [name for name in made if name not in routine.inputs]
    now = (_versions(plain_tensors(arg)) for arg in args)
    step = Instruction(
        "graph", "graph", routine.inputs, gives, partial(_run_whole, module, routine)
    )
    step.written = [n for n, a, b in zip(routine.inputs, versions, now, strict=True) if a != b]
    step.origins = lineage.origins_of(_calls(module))
    step.traits = Trait.NONE if torch.equal(state, random_state(device)) else Trait.RANDOM
    step.attributes = {"note": "Its ops run under vmap or grad, and cannot be stepped singly."}
    routine.instructions = [step]
    routine.variables |= {name: replace(variable_for(made[name]), equals=name) for name in gives}
    return routine, outputs


def _run_whole(module: Callable[..., Any], routine: Routine, variables: dict[str, Any]) -> None:
    outputs = module(*(variables[name] for name in routine.inputs))
    pairs = zip(routine.outputs, outputs, strict=True)
    variables.update({name: data for name, data in pairs if isinstance(name, str)})


def run_routine(
    routine: Routine,
    args: list[Any],
    around: Callable[[int, Callable[[], None]], None] = lambda _at, run: run(),
) -> list[Any]:
    """In place, and freeing each variable after its last use."""
    variables = routine.constants | dict(zip(routine.inputs, args, strict=True))
    args.clear()
    last = {n: at for at, it in enumerate(routine.instructions) for n in (*it.reads, *it.gives)}
    last |= {name: -1 for name in routine.outputs if isinstance(name, str)}
    for at, step in enumerate(routine.instructions):
        around(at, partial(step.run, variables))
        for name in {*step.reads, *step.gives}:
            if last[name] == at:
                del variables[name]
    return [variables[end] if isinstance(end, str) else end.value for end in routine.outputs]
