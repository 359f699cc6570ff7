"""`session.run()`: a graph paused between two nodes."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from gdebug.backend.executor import Borrowing, Executor, Handle, Placement
from gdebug.errors import UsageError
from gdebug.execution.breakpoints import Breakpoint, find_node, find_op, find_scope, in_scope
from gdebug.execution.lookup import Standing, find_value, standing_of
from gdebug.execution.machine import NodeError, State
from gdebug.execution.playhead import Playhead
from gdebug.execution.replacement import fitted, why_fixed
from gdebug.execution.run_table import table_of, warnings_of
from gdebug.execution.watch import BreakpointWatch
from gdebug.graph.model import Graph, Node
from gdebug.progress import holding
from gdebug.tables import Result, Table
from gdebug.tensors.summary import Summary
from gdebug.tensors.window import Window

HISTORY_BYTES = 256 << 20
Found = TypeVar("Found")


class Run(Result):
    """A run of one graph on real kernels. Each move returns the run.

    It stays bound to the setting that it began with. A node that fails raises `RunError` and
    leaves the run just before that node, where its inputs can be read or replaced.
    """

    def __init__(
        self, graph: Graph, executor: Executor, history_bytes: int, on_move: Callable[["Run"], None]
    ) -> None:
        self.graph = graph
        self.breakpoints: list[Breakpoint] = []
        self.reason: str | None = None
        """Why the last move stopped early, if a breakpoint stopped it."""
        self.error: NodeError | None = None
        """The failure of the next node, if it was tried and failed."""
        self._executor, self._budget, self._on_move = executor, history_bytes, on_move
        self._lock = threading.RLock()
        self._edits = 0
        self._begin()

    def _begin(self) -> None:
        self._head = Playhead(self.graph, self._executor, self._budget)
        self.finding: str | None = None
        """At the end: where an output's NaN or Inf came from, or that there is none."""
        self._watch = BreakpointWatch(self._head)

    @property
    def _state(self) -> State:
        return self._head.state

    @property
    def position(self) -> int:
        """How many nodes have run. Those of a body count if it was entered."""
        return self._head.position

    @property
    def progress(self) -> int:
        """How many of the graph's own nodes have finished."""
        return self._state.frames[0].index

    @property
    def node(self) -> Node | None:
        """The node that ran last."""
        return self._state.node

    @property
    def next_node(self) -> Node | None:
        """The node that runs next; at the end of a body, the node that owns the body."""
        return self._state.upcoming

    @property
    def done(self) -> bool:
        """Whether the last node has run."""
        return self._state.done

    @property
    def stack(self) -> list[tuple[Node, str, int | None]]:
        """The bodies that the run is in, outermost first: their node, name and iteration."""
        return self._state.stack

    @property
    def iteration(self) -> int | None:
        """The iteration of the innermost Loop or Scan that the run is in, from 0."""
        return next((at for _, _, at in reversed(self.stack) if at is not None), None)

    @property
    def replaced(self) -> list[str]:
        """The values that were given another content. Only `restart` forgets them."""
        return list(dict.fromkeys(name for _, name in list(self._head.replaced)))

    @property
    def held_bytes(self) -> int:
        """Bytes in the live values and the history, without weights and inputs."""
        return self._executor.held_bytes

    @contextmanager
    def _moving(self) -> Iterator[None]:
        with holding(self._lock):
            self.reason = self.error = None
            try:
                yield
                if self.done:
                    self.finding = None
                    self.finding, missed = self._watch.conclude(self.breakpoints)
                    self.reason = self.reason or missed
            except NodeError as error:
                self.error = self._head.innermost(error)
                raise self.error from None
            finally:
                self.finding = self.finding if self.done else None
                self._on_move(self)

    def step(self, n: int = 1) -> "Run":
        """Run the next `n` nodes. An If, Loop or Scan counts as one."""
        with self._moving():
            left = _count(n)
            while left and not self.done:
                if left == 1 or not (passed := self._head.skip(most=left)):
                    self._head.forward()
                    passed = 1
                left -= passed
        return self

    def back(self, n: int = 1) -> "Run":
        """Undo `n` nodes. Every value is as it was then, random ones too."""
        with self._moving():
            self._head.jump(max(0, self._head.position - _count(n)))
        return self

    def step_into(self) -> "Run":
        """Like `step`, but into the body of an If, Loop or Scan."""
        with self._moving():
            if not self.done:
                self._head.forward(enter=True)
        return self

    def step_out(self) -> "Run":
        """Finish the If, Loop or Scan that the run is in; outside one, the current scope."""
        depth = len(self._state.frames)
        if depth == 1:
            return self.step_over(self.node.scope if self.node and self.node.scope else None)
        return self._until(lambda: len(self._state.frames) < depth)

    def step_over(self, scope: str | Sequence[str] | None = None) -> "Run":
        """Run to the last node of a scope. The default is the next node's own."""
        frame, upcoming = self._state.frames[-1], self.next_node
        if scope is None and (upcoming is None or not upcoming.scope):
            return self.step()
        path = find_scope(self.graph, scope or upcoming.scope)  # type: ignore[union-attr]
        ahead = [node for node in frame.graph.nodes[frame.index :] if in_scope(node, path)]
        return self._until(lambda: self.node is ahead[-1], ahead[-1]) if ahead else self.step()

    def goto(self, node: Node | str) -> "Run":
        """Go forwards or backwards until that node is the one that ran last, past breakpoints.

        In a loop that is running, this is the node of the same iteration. In one that is behind,
        it is that of the last.
        """
        target = find_node(self.graph, node)
        with self._moving():
            if not self._head.goto(target):
                raise UsageError(
                    f'The run never stops at "{target.name}": it is in a branch that is not '
                    "taken, in a loop of no iterations, or inside a function."
                )
        return self

    def resume(self) -> "Run":
        """Run until a breakpoint or the end."""
        return self._until(lambda: False)

    def restart(self) -> "Run":
        """Go back to the start, and forget replaced values and random draws."""
        with self._moving():
            if isinstance(self._executor, Borrowing):
                self._executor.take_weights()
            self._begin()
        return self

    def _until(self, arrived: Callable[[], bool], last: Node | None = None) -> "Run":
        with self._moving():
            self.reason = self._watch.advance(self.breakpoints, self, arrived, last)
        return self

    def break_on(
        self,
        node: Node | str | None = None,
        op: str | None = None,
        scope: str | Sequence[str] | None = None,
        nonfinite: bool = False,
        when: Callable[["Run"], object] | None = None,
    ) -> "Run":
        """Make `resume` stop after a node for which all of the given conditions hold.

        `nonfinite` is the node where a NaN or Inf begins. `when` is called with the run.
        """
        if when is not None and not callable(when):
            raise UsageError("when= takes a function, which is called with the run.")
        point = Breakpoint(
            None if node is None else find_node(self.graph, node).name,
            None if op is None else find_op(self.graph, op),
            None if scope is None else find_scope(self.graph, scope),
            bool(nonfinite),
            when,
        )
        if point == Breakpoint():
            raise UsageError("break_on needs a node, an op, a scope, nonfinite=True or when=.")
        if point not in self.breakpoints:
            self.breakpoints.append(point)
        self._on_move(self)
        return self

    def _read(self, name: str, read: Callable[[Handle], Found]) -> Found:
        with holding(self._lock):
            return self._head.surely(lambda: read(find_value(self._head, name).handle))

    def value(self, name: str) -> Any:
        """A copy of an input, a weight or a result so far: an array, or a list for a sequence."""
        return self._read(name, self._executor.fetch)

    def summary(self, name: str) -> Summary:
        """A value's statistics, without bringing the value into this process."""
        return self._read(name, self._executor.summary)

    def window(self, name: str, **request: Any) -> Window:
        """Up to 64 × 64 elements of a value: `axes` (down, across) from the index `start`."""
        return self._read(name, lambda handle: self._executor.slice(handle, request))

    def device_of(self, name: str) -> str:
        """Where a value is held."""
        return self._read(name, lambda handle: handle.device)

    def standing(self, name: str) -> Standing:
        """What to know before trusting a value: its iteration, and any replacement behind it."""
        with holding(self._lock):
            return self._head.surely(lambda: standing_of(self._head, name))

    def placement(self, node: Node | str) -> Placement:
        """Where a node runs and, if that is not the device that was asked for, why."""
        return self._executor.placement(find_node(self.graph, node))

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The graph's outputs that exist so far."""
        live = self._state.frames[0].values
        ready = (n for n in self.graph.outputs if n in live or n not in self.graph.producers)
        return {name: self.value(name) for name in ready}

    @property
    def gradients(self) -> Mapping[str, Any]:
        """In a training step: the gradients that exist so far, by parameter name."""
        if self.graph.training is None:
            raise UsageError(
                "This graph has no backward pass. Open the model with train=True, and run the "
                "optimized graph."
            )
        live = self._state.frames[0].values
        return {
            parameter: self.value(name)
            for parameter, name in self.graph.training.gradients.items()
            if name in live or name not in self.graph.producers
        }

    def replace(self, name: str, data: Any) -> "Run":
        """Give a value another content from here on. A scalar fills the whole tensor.

        What the value's type cannot hold is refused. Floats are rounded to it.
        """
        with holding(self._lock):
            old = self._read(name, lambda handle: handle)
            if why := why_fixed(self._head, name):
                raise UsageError(why)
            content = fitted(name, data, old)
            with self._moving():
                self._head.replace(name, content)
                self._edits += 1
                self._watch.harmless.clear()
        return self

    def to_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "progress": self.progress,
            "nodes": len(self.graph.nodes),
            "done": self.done,
            "node": self.node and self.node.name,
            "next_node": self.next_node and self.next_node.name,
            "stack": [{"node": n.name, "body": key, "iteration": at} for n, key, at in self.stack],
            "breakpoints": list(map(str, self.breakpoints)),
            "edits": self._edits,
            "replaced": self.replaced,
            "warnings": warnings_of(self._head),
            "reason": self.reason,
            "finding": self.finding,
            "error": self.error and str(self.error),
        }

    def table(self) -> Table:
        reason = None if f"{self.reason}." == self.finding else self.reason
        return table_of(self._head, reason, self.finding, self.error)


def _count(n: int) -> int:
    if not isinstance(n, int | np.integer) or n < 0:
        raise UsageError(f"The number of steps must be a whole number from 0 up, not {n!r}.")
    return n
