"""Finding a value of a run by name: live, in the history, or not yet loaded."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gdebug.backend.executor import Handle
from gdebug.errors import UsageError, suggestion
from gdebug.execution.history import Step, is_other_iteration
from gdebug.execution.machine import Moment, State
from gdebug.execution.playhead import Playhead
from gdebug.execution.replacement import why_fixed
from gdebug.graph.model import Trait
from gdebug.graph.partitions import hiding_hint


class Sighting(NamedTuple):
    handle: Handle
    state: State
    """In which the value was seen."""


@dataclass(frozen=True)
class Standing:
    """How a value of a run came about."""

    bodies: tuple[tuple[str, str], ...]
    """The node and the name of each body that it belongs to, outermost first."""
    iterations: tuple[tuple[str, int], ...]
    """Each Loop or Scan that it was computed in, outermost first, with the iteration."""
    is_replaced: bool
    depends_on: tuple[str, ...]
    """The replaced values that it was computed from."""
    why_fixed: str | None
    """Why it cannot be replaced here."""


def standing_of(head: Playhead, name: str) -> Standing:
    (handle, then), machine = find_value(head, name), head.history.machine
    owns = [name in f.graph.producers or name in f.graph.inputs for f in then.frames]
    depth = max((at for at, is_owner in enumerate(owns) if is_owner), default=0)
    is_replaced = any(put.get(name) is handle for put in machine.replacements.values())
    return Standing(
        tuple((node.name, key) for node, key, _ in then.stack[:depth]),
        tuple((node.name, at) for node, _, at in then.stack[:depth] if at is not None),
        is_replaced,
        () if is_replaced else tuple(sorted(machine.marks.get(handle, ()))),
        why_fixed(head, name),
    )


def _touches(step: Step, name: str, replaced_at: Collection[Moment]) -> bool:
    return name in step.node.outputs or name in step.node.reads or step.moment in replaced_at


def find_value(head: Playhead, name: str) -> Sighting:
    """The latest value of that name. One that an earlier iteration made is no longer that."""
    history, state, now = head.history, head.state, head.moment
    machine, graph = history.machine, state.frames[0].graph
    if name in state.touched:
        return Sighting(state.touched[name], state)
    for frame in reversed(state.frames):
        if name in frame.values:
            return Sighting(frame.values[name], state)
    for frame in state.frames:
        maker = frame.graph.producers.get(name)
        if maker and maker in frame.graph.nodes[frame.index :]:
            if Trait.CONSTANT in maker.traits:
                return Sighting(machine.executor.run_node(maker, {})[0], state)
            raise UsageError(f'"{name}" is not computed yet: goto("{maker.name}") runs its node.')
    replaced_at = {moment for moment, other in head.replaced if other == name}
    earlier = (
        position
        for position in range(head.position, 0, -1)
        if _touches(step := history.steps[position - 1], name, replaced_at)
        and not is_other_iteration(step.moment, now)
    )
    last_touch = cache(lambda: next(earlier, None))
    for frame in state.frames:
        value = frame.graph.values.get(name)
        is_given = value and (value.is_constant or not frame.call)
        if is_given and name not in frame.graph.producers and not (replaced_at and last_touch()):
            return Sighting(machine.read(frame, name), state)
    if position := last_touch():
        then = history.at(position)
        return Sighting(then.touched[name], then)
    for value in graph.values.values():
        if value.origin == name and value.name != name:
            handle, then = find_value(head, value.name)
            if value.layout:
                marks = machine.marks.get(handle)
                handle = machine.executor.plain_layout(handle, value.layout, None)
                machine.marks[handle] = marks or frozenset()
            return Sighting(handle, then)
    known = [name for node in graph.walk() for name in node.reads + node.writes]
    if name in known:
        raise UsageError(f'"{name}" belongs to a body that this run has not stepped into.')
    if kernel := next((node for node in graph.nodes if node.code and name in node.origins), None):
        raise UsageError(
            f'"{name}" is never stored: the kernel {kernel.name} computes it on the way to '
            f'{", ".join(kernel.writes[-3:])}. run("exported") has its value in eager mode.'
        )
    raise UsageError(
        f'This graph has no value "{name}".' + suggestion(name, known) + hiding_hint(graph)
    )
