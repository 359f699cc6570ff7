"""Running several nodes in one call to the executor, with the results that single steps give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gdebug.backend.executor import Batch, Batching, BatchResult, Handle
from gdebug.errors import RunError
from gdebug.execution.live_values import updated
from gdebug.execution.machine import Frame, Machine, State, moment_of
from gdebug.graph.model import Node

_LEAP_SECONDS = 0.2
"""So far apart are the checkpoints of a resumed run, and the chances to cancel it."""
_AHEAD_SECONDS = 0.05
_SMALL_BYTES = 1 << 20
"""Keeping results of this size costs nothing, and saves computing them again."""
_LONGEST, _SHORTEST = 1024, 16


class Batches:
    def __init__(self, machine: Machine, budget: int) -> None:
        self._machine, self._room = machine, budget // 8
        self._executor = machine.executor if isinstance(machine.executor, Batching) else None
        self._reach = _LONGEST
        """Preparing a batch costs by its length, so it is about twice what the last one ran."""
        self._stuck_at: Node | None = None

    def stretch(self, state: State, most: int, stops: Callable[[Node], bool] | None = None) -> int:
        """How many of the next nodes can go into a batch: up to one that `stops`, or none."""
        frame, executor = state.frames[-1], self._executor
        nodes, start = frame.graph.nodes, frame.index
        end = min(len(nodes), start + min(most, self._reach))
        if executor is None or end - start < 2 or nodes[start] is self._stuck_at:
            return 0
        if self._machine.replacements:
            path = moment_of(state.frames)[:-1]
            here = (moment[-1] for moment in self._machine.replacements if moment[:-1] == path)
            end = min([end, *(after - 1 for after in here if after > start)])
        runs_alone = self._machine.schedule(frame.graph).runs_alone
        for at in range(start, end):
            if runs_alone[at] or not executor.can_batch(nodes[at]) or (stops and stops(nodes[at])):
                end = at
                break
        return end - start if end - start > 1 else 0

    def is_small(self, state: State, count: int) -> bool:
        frame = state.frames[-1]
        before = self._machine.schedule(frame.graph).bytes_before
        return before[frame.index + count] - before[frame.index] <= min(self._room, _SMALL_BYTES)

    def read_ahead(self, state: State, most: int, only_finite: bool = False) -> int:
        """Compute the next nodes' results for the machine to take. Returns how many it has."""
        machine, frame = self._machine, state.frames[-1]
        if not self._room or not (count := self.stretch(state, most)):
            return 0
        machine.ahead.clear()
        nodes = frame.graph.nodes[frame.index : frame.index + count]
        batch = Batch(nodes, {}, _AHEAD_SECONDS, (), self._room, only_finite)
        count, values = self._run(frame, batch)
        schedule = machine.schedule(frame.graph)
        for at, node in enumerate(nodes[:count], frame.index):
            machine.ahead[node] = (
                {name: values[name] for name in schedule.reads[at]},
                [values[name] for name in schedule.writes[at]],
            )
        return count

    def leap(self, state: State, count: int, only_finite: bool) -> State | None:
        """The state after up to `count` nodes. What died on the way was never kept."""
        machine, (*outer, frame) = self._machine, state.frames
        machine.ahead.clear()
        schedule, start = machine.schedule(frame.graph), frame.index
        nodes, drops = (of[start : start + count] for of in (frame.graph.nodes, schedule.drops))
        batch = Batch(nodes, {}, _LEAP_SECONDS, drops, only_finite=only_finite)  # type: ignore[arg-type]
        count, found = self._run(frame, batch)
        if not count:
            return None
        end, made_at = start + count, schedule.made_at
        made = {name: it for name, it in found.items() if start <= made_at.get(name, -1) < end}
        if machine.replacements:
            self._mark(frame.graph.nodes[start:end], found, made)
        dead = [name for names in schedule.drops[start:end] for name in names]
        values = updated(frame.values, made, dead)
        touched = {name: found[name] for name in schedule.reads[end - 1] + schedule.writes[end - 1]}
        after = Frame(frame.graph, end, values, frame.call)
        return State((*outer, after), frame.graph.nodes[end - 1], touched)

    def _run(self, frame: Frame, batch: Batch) -> tuple[int, Mapping[str, Handle]]:
        """How many nodes ran, and what they were given together with what they left."""
        assert self._executor is not None
        machine, start = self._machine, frame.index
        schedule = machine.schedule(frame.graph)
        try:
            values = {
                name: machine.read(frame, name)
                for reads in schedule.reads[start : start + len(batch.nodes)]
                for name in reads
                if schedule.made_at.get(name, -1) < start
            }
            done = self._executor.run_batch(replace(batch, values=values))
        except RunError:  # a weight that cannot be loaded, which its own node will report
            values, done = {}, BatchResult(0, {}, is_stuck=True)
        self._stuck_at = batch.nodes[done.count] if done.is_stuck else None
        if done.count < len(batch.nodes) or done.count == self._reach:
            self._reach = min(_LONGEST, max(_SHORTEST, 2 * done.count))
        return done.count, {**values, **done.values}

    def _mark(
        self, nodes: Sequence[Node], found: Mapping[str, Handle], made: Mapping[str, Handle]
    ) -> None:
        marks = self._machine.marks
        names = {name: marks[handle] for name, handle in found.items() if handle in marks}
        for node in nodes:
            if behind := [names[name] for name in node.reads if name in names]:
                names.update(dict.fromkeys(node.writes, frozenset().union(*behind)))
        marks.update({handle: names[name] for name, handle in made.items() if name in names})
