"""The states that a run went through: kept while they fit a budget, replayed when they do not."""

from collections.abc import Sequence

from gdebug.backend.executor import Handle
from gdebug.execution.machine import Machine, State
from gdebug.graph.model import Node, Trait
from gdebug.progress import check_cancelled

_MOST_STATES = 4096


class History:
    """Position p is the state after p nodes. What cannot be computed again is never dropped:
    the results of random nodes, and the states in which the user replaced a value."""

    def __init__(self, machine: Machine, budget: int) -> None:
        self.machine, self.budget = machine, budget
        self.nodes: list[Node] = []
        """nodes[p] led from position p to p + 1."""
        self.depths: list[int] = [0]
        self._entered: list[bool] = []
        self._drawn: dict[int, Sequence[Handle]] = {}
        self._fixed = {0: machine.start}
        self._kept: dict[int, State] = {}

    def at(self, position: int) -> State:
        start = position
        while start not in self._fixed and start not in self._kept:
            start -= 1
        state = self._fixed.get(start) or self._kept[start]
        for step in range(start, position):
            check_cancelled()
            state = self.machine.advance(state, self._entered[step], self._drawn.get(step))
            self._keep(step + 1, state)
        return state

    def after(self, position: int, state: State, enter: bool) -> State:
        """The next state: the recorded one, unless that passed over a body to be entered now."""
        if position < len(self.nodes):
            if not (enter and self.nodes[position].subgraphs and not self._entered[position]):
                return self._recorded(position, state)
            self._forget_after(position)
        state = self.machine.advance(state, enter)
        assert state.node is not None
        self.nodes.append(state.node)
        self.depths.append(len(state.frames) - 1)
        self._entered.append(enter)
        if Trait.RANDOM in state.node.traits:
            self._drawn[position] = [state.touched[name] for name in state.node.writes]
        self._keep(position + 1, state)
        return state

    def _recorded(self, position: int, state: State) -> State:
        if found := self._fixed.get(position + 1) or self._kept.get(position + 1):
            return found
        state = self.machine.advance(state, self._entered[position], self._drawn.get(position))
        self._keep(position + 1, state)
        return state

    def rewrite(self, position: int, state: State) -> None:
        self._forget_after(position)
        self._fixed[position] = state

    def _forget_after(self, position: int) -> None:
        del self.nodes[position:], self._entered[position:], self.depths[position + 1 :]
        self._drawn = {at: drawn for at, drawn in self._drawn.items() if at < position}
        self._fixed = {at: state for at, state in self._fixed.items() if at <= position}
        self._kept = {at: state for at, state in self._kept.items() if at <= position}

    def _keep(self, position: int, state: State) -> None:
        # Halving again and again leaves recent states dense and old ones as sparse checkpoints.
        executor = self.machine.executor
        while self._kept and (executor.held_bytes > self.budget or len(self._kept) > _MOST_STATES):
            for at in sorted(self._kept)[::2]:
                del self._kept[at]
        self._kept[position] = state
