"""Watching and switching lowerings and fusions, and which nodes each call of the wrapper runs."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._inductor import graph as lowering_graph
from torch._inductor import lowering, scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V

from gdebug.backends.compile.private import lineage
from gdebug.backends.compile.private.hooks import hook
from gdebug.backends.compile.private.watch import current
from gdebug.backends.compile.switches import DECOMPOSE, FUSE, FUSIONS, LOWER

BEGINS, ENDS = "# gdebug: call begins", "# gdebug: call ends"
SWITCHED_OFF = "that fusion is switched off"


@dataclass
class Scheduling:
    """Of the graph that is being lowered. The bodies of its control flow are not followed."""

    labels: dict[str, str] = field(default_factory=dict)
    """Inductor's opN → a name that stays the same under other switches"""
    refusals: dict[tuple[str, str], str] = field(default_factory=dict)
    calls: list[list[Any]] = field(default_factory=list)
    """For each marked call of the wrapper, its scheduler nodes."""
    waiting: dict[Any, None] = field(default_factory=dict)
    is_in_call: bool = False


def _scheduling() -> Scheduling | None:
    watch = current()
    if watch.root is None or getattr(V.graph, "module", None) is not watch.root:
        return None
    watch.scheduling = watch.scheduling or Scheduling()
    found: Scheduling = watch.scheduling
    return found


def aten_nodes(node: Any) -> list[fx.Node]:
    """Of a single scheduler node, in order."""
    return sorted(n for n in node.node.get_origins() if n.op == "call_function")


def _last_origins(node: Any) -> tuple[str, ...]:
    return lineage.origins_of(aten_nodes(node))[-1:]


def label_of(state: Scheduling, node: Any) -> str:
    """After the Dynamo nodes that it finishes."""
    if not state.labels:
        counts = Counter[str]()
        for name, each in node.scheduler.name_to_node.items():
            for single in each.get_nodes() if each.get_name() == name else ():
                label = next(iter(_last_origins(single)), "copy")
                counts[label] += 1
                number = f".{counts[label]}" if counts[label] > 1 else ""
                state.labels.setdefault(single.get_name(), label + number)
    return "+".join(state.labels.get(n.get_name(), n.get_name()) for n in node.get_nodes())


def _pair(state: Scheduling, first: Any, second: Any) -> str:
    return f"{FUSE}{current().prefix}{label_of(state, first)}+{label_of(state, second)}"


@hook(lowering_graph, "fallback_node_due_to_unsupported_type")
def _lowering(original: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
    if original(node, *args, **kwargs):
        return True
    watch, name = current(), f"{LOWER}{node.target}"
    is_lowered = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    if not is_lowered or getattr(V.graph, "current_node", None) is not node:
        return False
    changes = watch.changes(name, "lowering")
    if name not in watch.disabled:
        changes.places.append(lineage.origins_of([node]))
    return name in watch.disabled


@hook(lowering_graph, "make_fallback")
def _fallback(original: Any, op: Any, *args: Any, **kwargs: Any) -> None:
    """Where the variable CI is set, Inductor refuses to call an op that it could decompose."""
    if f"{DECOMPOSE}{op}" in current().disabled:
        kwargs["warn"] = False
    original(op, *args, **kwargs)


@hook(scheduler.Scheduler, "can_fuse")
def _can_fuse(original: Any, self: Any, one: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    disabled = current().disabled
    if disabled and (state := _scheduling()):
        pairs = ((a, b) for a in one.get_nodes() for b in other.get_nodes())
        if any(_pair(state, *two) in disabled for a, b in pairs for two in ((a, b), (b, a))):
            state.refusals[one.get_name(), other.get_name()] = SWITCHED_OFF
            return False
    return original(self, one, other, *args, **kwargs)


@hook(scheduler.WhyNoFuse, "__call__")
def _refusal(original: Any, self: Any, reason: str, *args: Any) -> None:
    if state := _scheduling():
        state.refusals[self.name1, self.name2] = reason % args if args else reason
    original(self, reason, *args)


@hook(scheduler.Scheduler, "fuse_two_nodes")
def _fusion(original: Any, self: Any, one: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    if state := _scheduling():
        pairs = [(a, b) for b in other.get_nodes() for a in reversed(one.get_nodes())]
        a, b = next((p for p in pairs if p[0].get_name() in p[1].ancestors), pairs[0])
        place = _last_origins(a) + _last_origins(b)
        current().changes(FUSIONS, "option").places.append(place)
        current().changes(_pair(state, a, b), "fusion").places.append(place)
    return original(self, one, other, *args, **kwargs)


@hook(scheduler.BaseSchedulerNode, "mark_run")
def _scheduled(original: Any, self: Any) -> None:
    if not self.is_extern() and (state := _scheduling()):
        state.waiting[self] = None
    original(self)


@contextlib.contextmanager
def _marked(wrapper: Any, extern: Any) -> Iterator[None]:
    """Comments around a call, which is all that watching adds to the generated code."""
    state = _scheduling()
    if state is None or state.is_in_call:
        yield
        return
    state.calls.append([extern] if extern else list(state.waiting))
    state.waiting, state.is_in_call = state.waiting if extern else {}, True
    wrapper.writeline(BEGINS)
    yield
    wrapper.writeline(ENDS)
    state.is_in_call = False


@hook(PythonWrapperCodegen, "generate_kernel_call")
def _kernel_call(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    with _marked(self, None):
        return original(self, *args, **kwargs)


@hook(scheduler.ExternKernelSchedulerNode, "codegen")
def _extern_call(original: Any, self: Any, wrapper: Any) -> Any:
    with _marked(wrapper, self):
        return original(self, wrapper)
