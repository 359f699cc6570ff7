"""A position in a run's history, and the ways to move it."""

import secrets
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gdebug.backend.executor import Executor, ValuesLostError
from gdebug.execution.history import History, is_other_iteration
from gdebug.execution.machine import Machine, Moment, NodeError
from gdebug.graph.model import Graph, Node
from gdebug.progress import check_cancelled, report

Found = TypeVar("Found")
_PROGRAM_SECONDS = 0.01
"""Steps that follow one another sooner come from a program, which will likely go on."""
_FEWEST_AHEAD, _MOST_AHEAD = 8, 64


class Playhead:
    def __init__(self, graph: Graph, executor: Executor, budget: int) -> None:
        self.history = History(Machine(graph, executor, secrets.randbits(63)), budget)
        self.position, self.state = 0, self.history.at(0)
        self.replaced: dict[tuple[Moment, str], Any] = {}
        """The user's contents, which so outlive the executor's process."""
        self.has_drawn_anew = False
        self._streak, self._last_step = 0, 0.0

    @property
    def moment(self) -> Moment:
        return self.history.moment(self.position)

    def surely(self, action: Callable[[], Found]) -> Found:
        """If the executor has lost the values, they are computed again first."""
        try:
            return action()
        except ValuesLostError:
            self._rebuild()
            return action()

    def _rebuild(self) -> None:
        report("Computing the run's values again")
        old = self.history.machine
        new = Playhead(old.graph, old.executor, self.history.budget)
        for (moment, name), data in self.replaced.items():
            new._put(moment, name, data)
        new.jump(0)
        for step in self.history.steps[: self.position]:
            if not new.state.done:
                new._forward(step.enters)
        self.history, self.position, self.state = new.history, new.position, new.state
        self.has_drawn_anew |= bool(old.draws)

    def forward(self, enter: bool = False) -> None:
        self.surely(lambda: self._forward(enter))

    def _forward(self, enter: bool) -> None:
        check_cancelled()
        is_prompt = time.perf_counter() - self._last_step < _PROGRAM_SECONDS
        self._streak = self._streak + 1 if is_prompt else 0
        if self._streak >= _FEWEST_AHEAD:
            self.history.read_ahead(self.position, self.state, min(self._streak, _MOST_AHEAD))
        self.state = self.history.after(self.position, self.state, enter)
        self.position += 1
        self._last_step = time.perf_counter()

    def skip(
        self,
        stops: Callable[[Node], bool] | None = None,
        most: int = sys.maxsize,
        only_finite: bool = False,
    ) -> int:
        """Like `History.skip`. Returns how many nodes it passed."""
        check_cancelled()
        before = self.position
        self.position, self.state = self.surely(
            lambda: self.history.skip(self.position, self.state, most, stops, only_finite)
        )
        if self.position > before:
            self._streak = 0
        return self.position - before

    def jump(self, position: int) -> None:
        self._streak = 0
        self.state, self.position = self.surely(lambda: self.history.at(position)), position

    def would_enter(self, wanted: Callable[[Node], bool]) -> bool:
        upcoming = self.state.upcoming
        return upcoming is not None and any(map(wanted, _inner_nodes(upcoming)))

    def innermost(self, error: NodeError) -> NodeError:
        """A body that failed as a whole is entered, to stop at the node at fault."""
        depth = len(self.state.frames)
        try:
            if self.would_enter(lambda inner: inner is error.node) or (
                error.node.subgraphs and self.state.upcoming is error.node
            ):
                self.forward(enter=True)
                while len(self.state.frames) > depth:
                    self.forward(enter=True)
        except NodeError as inner:
            return inner
        return error

    def goto(self, target: Node) -> bool:
        """To just after a node: in this iteration if it runs there, else in the nearest later one,
        else in the nearest earlier one. False, with nothing changed, if it never runs."""
        machine, now = self.history.machine, self.moment
        before = self.position, self.state, list(self.history.steps), dict(machine.draws)
        behind = [
            (position, is_other_iteration(step.moment, now))
            for position, step in reversed(list(enumerate(before[2][: self.position], 1)))
            if step.node is target or (step.is_whole_body and target in _inner_nodes(step.node))
        ]

        def restore() -> None:
            self.position, self.state, steps, draws = before
            self.history = History(machine, self.history.budget)
            self.history.steps, machine.draws = list(steps), dict(draws)

        nearby = [at for at, is_other in behind if not is_other]
        if any(self._back_to(target, at) for at in nearby):
            return True
        if nearby:
            restore()
        if self._on_to(target):
            return True
        if any(self._back_to(target, at) for at, is_other in behind if is_other):
            return True
        restore()
        return False

    def _back_to(self, target: Node, position: int) -> bool:
        """The step that led to `position` was the target, or passed over a body that has it."""
        step = self.history.steps[position - 1]
        if step.node is target:
            self.jump(position)
            return True
        self.jump(position - 1)
        latest = None
        while self.moment < step.moment:
            self.forward(self.would_enter(lambda inner: inner is target))
            latest = self.position if self.state.node is target else latest
        if latest:
            self.jump(latest)
        return latest is not None

    def _on_to(self, target: Node) -> bool:
        nodes = self.history.machine.graph.nodes
        last = next(at for at, n in enumerate(nodes) if n is target or target in _inner_nodes(n))
        while self.state.frames[0].index <= last:
            if self.skip(lambda node: node is target):
                continue
            self.forward(self.would_enter(lambda inner: inner is target))
            if self.state.node is target:
                return True
        return False

    def replace(self, name: str, data: Any) -> None:
        """Later replacements stay, but for those of this very value."""
        machine, now = self.history.machine, self.moment
        self._put(now, name, data)
        for moment, other in list(self.replaced):
            if other == name and moment > now and moment[:-1] == now[:-1]:
                del self.replaced[moment, name], machine.replacements[moment][name]
        machine.forget_draws(now)
        self.state = machine.with_replacements(self.state)
        self.history.forget_after(self.position)
        self.history.keep(self.position, self.state)

    def _put(self, moment: Moment, name: str, data: Any) -> None:
        machine = self.history.machine
        new = machine.executor.put(data)
        machine.replacements.setdefault(moment, {})[name] = new
        machine.marks[new] = frozenset({name})
        self.replaced[moment, name] = data


def _inner_nodes(node: Node) -> list[Node]:
    return [inner for body in node.subgraphs.values() for inner in body.walk()]
