"""Reading Inductor's finished work into plain data, and putting off the C++ compile."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._inductor import async_compile, ir
from torch._inductor.codegen.wrapper import ReuseLine
from torch._inductor.graph import GraphLowering

from gdebug.backends.compile.private import lineage
from gdebug.backends.compile.private.hooks import hook
from gdebug.backends.compile.private.scheduling import Scheduling, aten_nodes, label_of
from gdebug.backends.compile.private.watch import Watch, current
from gdebug.backends.compile.switches import FUSIONS, VECTORIZE

_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


@dataclass(frozen=True)
class Storage:
    """One of Inductor's buffers."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None
    equals: fx.Node | None
    """The ATen node whose result it holds, perhaps in another shape."""
    aliases: tuple[str, ...]
    allocation: str
    """A statement that allocates it, if it takes over another buffer's storage."""
    is_in_place: bool
    """It takes over that buffer's content too."""
    is_in_parts: bool
    """A concatenation, which several calls fill through views of it."""


@dataclass
class MarkedCall:
    nodes: list[fx.Node]
    written: set[str]
    is_unpacking: bool
    """It only picks one result of the call before it."""
    loops: list[str]
    unfused: list[tuple[int, str]] = field(default_factory=list)
    """An earlier call or this one, with why a loop of this one is apart from it."""


@dataclass(frozen=True)
class Generated:
    source: str
    namespace: dict[str, Any]
    calls: list[MarkedCall]
    buffers: Mapping[str, Storage]


class _Deferred:
    def __init__(self, start: Any) -> None:
        self.start = start


@hook(async_compile.AsyncCompile, "cpp_pybinding")
def _defer(original: Any, *args: Any) -> Any:
    return _Deferred(lambda: original(*args)) if current().root else original(*args)


def compile_kernels(generated: Generated) -> None:
    namespace = generated.namespace
    started = {name: it.start() for name, it in namespace.items() if isinstance(it, _Deferred)}
    namespace.update({n: it.result() if hasattr(it, "result") else it for n, it in started.items()})


@hook(GraphLowering, "_compile_to_module_lines")
def _module(original: Any, graph: Any, code: Any) -> Any:
    watch, module = current(), original(graph, code)
    if graph.module is watch.root:
        state = watch.scheduling or Scheduling()
        calls = [_call(state, graph.scheduler, nodes) for nodes in state.calls]
        for later, earlier, reason in _unfused(state, graph.scheduler):
            calls[later].unfused.append((earlier, reason))
        buffers = dict(_buffers(graph))
        watch.generated = Generated(code.value, vars(module), calls, buffers)
        watch.scheduling = None
        _note_options(watch, graph, calls)
    return module


def _note_options(watch: Watch, graph: Any, calls: list[MarkedCall]) -> None:
    source, buffers = watch.generated.source, watch.generated.buffers.values()
    acts = {
        "layout_optimization": graph.layout_opt and graph.num_channels_last_conv,
        FUSIONS: False,
        VECTORIZE: "at::vec" in source,
        "inplace_buffers": any(buffer.is_in_place for buffer in buffers),
        "allow_buffer_reuse": any(b.allocation and not b.is_in_place for b in buffers),
    }
    for name, has_acted in acts.items():
        places = watch.changes(name, "option").places
        if has_acted:
            places += [lineage.origins_of(call.nodes) for call in calls if call.loops] or [()]


def _call(state: Scheduling, plan: Any, nodes: list[Any]) -> MarkedCall:
    outputs = [buffer for node in nodes for buffer in node.get_outputs()]
    names = {name for buffer in outputs for name in (buffer.get_name(), *buffer.get_mutations())}
    loops = dict.fromkeys(plan.name_to_fused_node[node.get_name()] for node in nodes)
    return MarkedCall(
        sorted({aten for node in nodes for aten in aten_nodes(node)}),
        names | {plan.mutation_real_name.get(name, name) for name in names},
        len(nodes) == 1 and isinstance(nodes[0].node, ir.MultiOutput),
        [label_of(state, loop) for loop in loops if _is_loop(loop)],
    )


def _is_loop(node: Any) -> bool:
    return not node.is_extern() and type(node).__name__ != "NopKernelSchedulerNode"


def _unfused(state: Scheduling, plan: Any) -> Iterator[tuple[int, int, str]]:
    """For each loop or extern call, its producers and the one that runs just before it."""

    def makers(node: Any) -> Iterator[Any]:
        for buffer in (plan.name_to_buf.get(read.name) for read in node.read_writes.reads):
            if buffer and buffer.defining_op:
                maker = plan.name_to_fused_node[buffer.defining_op_name()]
                yield from [maker] if maker in places or maker is node else makers(maker)

    places: dict[Any, int] = {}
    for at, nodes in enumerate(state.calls):
        for node in (plan.name_to_fused_node[single.get_name()] for single in nodes):
            if _is_loop(node) or (node.is_extern() and not isinstance(node.node, ir.MultiOutput)):
                places.setdefault(node, at)
    previous = None
    for node, at in places.items():
        producers = list(makers(node))
        for other in dict.fromkeys([*producers, previous]):
            if other is not None and other is not node and places[other] <= at:
                yield at, places[other], _why(state, other, node, other in producers)
        previous = node


def _why(state: Scheduling, first: Any, second: Any, is_producer: bool) -> str:
    if externs := [node for node in (first, second) if node.is_extern()]:
        op = getattr(externs[0].node, "python_kernel_name", None) or "one of them"
        return f"{op} is an extern call, and Inductor fuses only code that it generates."
    names = first.get_name(), second.get_name()
    reason = state.refusals.get(names) or state.refusals.get(names[::-1])
    if FUSIONS in current().disabled:
        reason = f"{FUSIONS} is switched off"
    elif reason is None and first.used_buffer_names().isdisjoint(second.used_buffer_names()):
        reason = "they share no data"
    elif reason is None:
        shapes = (
            f"{'a reduction' if node.is_reduction() else 'a loop'} over {_ranges(node)}"
            for node in (first, second)
        )
        reason = f"Inductor gave no reason. They are {' and '.join(shapes)}"
    verb = "feeds" if is_producer else "runs before"
    return f"{label_of(state, first)} {verb} {label_of(state, second)}, but {reason}."


def _ranges(node: Any) -> str:
    groups = (part if isinstance(part, tuple | list) else (part,) for part in node.group[1])
    return " × ".join(str(size) for sizes in groups for size in sizes) or "one element"


def _buffers(graph: Any) -> Iterator[tuple[str, Storage]]:
    def hints(sizes: Any) -> tuple[int, ...] | None:
        known = graph.sizevars.backed_var_to_val
        values = [n if isinstance(n, int) else n.xreplace(known) for n in sizes]
        is_known = all(isinstance(n, int) or n.is_number for n in values)
        return tuple(map(int, values)) if is_known else None

    wrapper = graph.wrapper_code
    reusing = {line.reused_as.get_name() for line in wrapper.lines if isinstance(line, ReuseLine)}
    for name, buffer in graph.name_to_buffer.items():
        if not isinstance(buffer.get_output_spec(), ir.Layout):
            continue
        yield (
            name,
            Storage(
                buffer.get_dtype(),
                hints(buffer.get_size()),
                hints(buffer.get_stride()),
                _labelled(buffer.get_origin_node()),
                tuple(buffer.get_inputs_that_alias_output()),
                wrapper.make_buffer_allocation(buffer) if name in reusing else "",
                name in wrapper.reuses,
                isinstance(buffer, ir.ConcatKernel),
            ),
        )


def _labelled(node: fx.Node | None) -> fx.Node | None:
    """The node, or a reshape of it, that is a Dynamo node's result."""
    while node is not None and lineage.EQUALS not in node.meta:
        node = next((user for user in node.users if user.target in _RESHAPES), None)
    return node
