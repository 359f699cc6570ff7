"""The states that a run went through: kept while they fit a budget, replayed when they do not."""

from collections.abc import Callable
from typing import NamedTuple

from gdebug.execution.batches import Batches
from gdebug.execution.live_values import table_bytes
from gdebug.execution.machine import Machine, Moment, State, moment_of
from gdebug.gc_pause import gc_paused
from gdebug.graph.model import Node
from gdebug.progress import check_cancelled

_MOST_STATES = 4096
_MOST_TABLE_BYTES = 32 << 20  # each state has its own table of the live values


class Step(NamedTuple):
    node: Node
    moment: Moment
    """Where it led."""
    enters: bool
    is_whole_body: bool
    """The node has a body, which was stepped over."""


class History:
    """Position p is the state after p nodes."""

    def __init__(self, machine: Machine, budget: int) -> None:
        self.machine, self.budget = machine, budget
        self._batches = Batches(machine, budget)
        self.steps: list[Step] = []
        """steps[p] led from position p to p + 1."""
        self._kept: dict[int, State] = {}
        self._table_bytes = 0

    def moment(self, position: int) -> Moment:
        return self.steps[position - 1].moment if position else (0,)

    def at(self, position: int) -> State:
        start = position
        while start and start not in self._kept:
            start -= 1
        state = self._kept[start] if start else self.machine.start
        for step in range(start, position):
            check_cancelled()
            self.read_ahead(step, state, position - step)
            state = self._recorded(step, state)
        return state

    def read_ahead(self, position: int, state: State, most: int) -> None:
        """Have up to `most` steps from here computed at once, unless the next one is."""
        if position + 1 not in self._kept and state.upcoming not in self.machine.ahead:
            self._batches.read_ahead(state, most)

    @gc_paused()
    def skip(
        self,
        position: int,
        state: State,
        most: int,
        stops: Callable[[Node], bool] | None,
        only_finite: bool,
    ) -> tuple[int, State]:
        """Past up to `most` nodes at once, or none: not one that `stops`, nor, with `only_finite`,
        one that gives a NaN or Inf. Large values on the way are computed again when wanted."""
        batches = self._batches
        if position + 1 in self._kept or not (count := batches.stretch(state, most, stops)):
            return position, state
        if batches.is_small(state, count):
            count = batches.read_ahead(state, count, only_finite)
            for at in range(position, position + count):
                state = self.after(at, state, enter=False)
            return position + count, state
        if (landed := batches.leap(state, count, only_finite)) is None:
            return position, state
        *path, start = moment_of(state.frames)
        nodes, end = landed.frames[-1].graph.nodes, landed.frames[-1].index
        unrecorded = range(start + len(self.steps) - position, end)
        self.steps += [Step(nodes[at], (*path, at + 1), False, False) for at in unrecorded]
        self.keep(position + end - start, landed)
        return position + end - start, landed

    def after(self, position: int, state: State, enter: bool) -> State:
        """The next state: the recorded one, unless that dealt with a body in the other way."""
        if position < len(self.steps):
            step = self.steps[position]
            went_in = step.enters and len(step.moment) > len(self.moment(position))
            if not (step.is_whole_body if enter else went_in):
                return self._recorded(position, state)
            self.forget_after(position)
        depth, state = len(state.frames), self.machine.advance(state, enter)
        assert state.node is not None
        is_whole = bool(state.node.subgraphs) and not enter and len(state.frames) == depth
        self.steps.append(Step(state.node, moment_of(state.frames), enter, is_whole))
        self.keep(position + 1, state)
        return state

    def _recorded(self, position: int, state: State) -> State:
        if position + 1 not in self._kept:
            self.keep(position + 1, self.machine.advance(state, self.steps[position].enters))
        return self._kept[position + 1]

    def forget_after(self, position: int) -> None:
        del self.steps[position:]
        self._thin([at for at in self._kept if at > position])

    def keep(self, position: int, state: State) -> None:
        # Halving again and again leaves recent states dense and old ones as sparse checkpoints.
        while self._kept and (
            self.machine.executor.held_bytes > self.budget
            or len(self._kept) > _MOST_STATES
            or self._table_bytes > _MOST_TABLE_BYTES
        ):
            self._thin(sorted(self._kept)[::2])
        if position in self._kept:
            self._thin([position])
        self._kept[position] = state
        self._table_bytes += table_bytes(state.frames[-1].values)

    def _thin(self, positions: list[int]) -> None:
        for at in positions:
            self._table_bytes -= table_bytes(self._kept.pop(at).frames[-1].values)


def is_other_iteration(then: Moment, now: Moment) -> bool:
    """Whether `then` is in another iteration of a loop that is running `now`."""
    for at in range(0, min(len(then), len(now)) - 1, 3):
        if then[at] != now[at]:
            return False
        if then[at + 1] != now[at + 1]:
            return True
    return False
