"""`session.run()`: a graph paused between two nodes."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gdebug.backend.executor import Executor, Handle, Placement
from gdebug.errors import UsageError
from gdebug.execution.breakpoints import Breakpoint, find_node, find_op, find_scope, in_scope
from gdebug.execution.history import History
from gdebug.execution.lookup import find_value
from gdebug.execution.machine import Machine, NodeError, State
from gdebug.execution.nonfinite import fresh_nonfinite
from gdebug.graph.model import Graph, Node
from gdebug.progress import check_cancelled, holding
from gdebug.tables import Result, Row, Table
from gdebug.tensors.arrays import numpy_dtype
from gdebug.tensors.summary import Summary
from gdebug.tensors.window import Window

HISTORY_BYTES = 256 << 20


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
        self._history = History(Machine(self.graph, self._executor), self._budget)
        self._position, self._state = 0, self._history.at(0)

    @property
    def position(self) -> int:
        """How many nodes have run. Those of a body count if it was entered."""
        return self._position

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
        frames = self._state.frames
        return [
            (outer.graph.nodes[outer.index], inner.call.key, inner.call.iteration)
            for outer, inner in pairwise(frames)
            if inner.call
        ]

    @property
    def iteration(self) -> int | None:
        """The iteration of the innermost Loop or Scan that the run is in, from 0."""
        return next((at for _, _, at in reversed(self.stack) if at is not None), None)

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
            except NodeError as error:
                self.error = self._innermost(error)
                raise self.error from None
            finally:
                self._on_move(self)

    def _innermost(self, error: NodeError) -> NodeError:
        """A body that failed as a whole is entered, to stop at the node at fault."""
        depth = len(self._state.frames)
        try:
            if error.node.subgraphs and self.next_node is error.node:
                self._forward(enter=True)
                while len(self._state.frames) > depth:
                    self._forward(enter=True)
        except NodeError as inner:
            return inner
        return error

    def _forward(self, enter: bool = False) -> None:
        check_cancelled()
        self._state = self._history.after(self._position, self._state, enter)
        self._position += 1

    def _jump(self, position: int) -> None:
        self._state, self._position = self._history.at(position), position

    def step(self, n: int = 1) -> "Run":
        """Run the next `n` nodes. An If, Loop or Scan counts as one."""
        with self._moving():
            for _ in range(_count(n)):
                if self.done:
                    break
                self._forward()
        return self

    def back(self, n: int = 1) -> "Run":
        """Undo `n` nodes. Every value is as it was then, random ones too."""
        with self._moving():
            self._jump(max(0, self._position - _count(n)))
        return self

    def step_into(self) -> "Run":
        """Like `step`, but into the body of an If, Loop or Scan."""
        with self._moving():
            if not self.done:
                self._forward(enter=True)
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
        return self._until(lambda: self.node is ahead[-1]) if ahead else self.step()

    def goto(self, node: Node | str) -> "Run":
        """Go forwards or backwards until that node is the one that ran last, past breakpoints."""
        target = find_node(self.graph, node)
        with self._moving():
            ran = self._history.nodes[: self._position]
            if target in ran:
                self._jump(len(ran) - ran[::-1].index(target))
                return self
            start = self._position
            while not self.done and self.node is not target:
                self._forward(self._would_enter(lambda inner: inner is target))
            if self.node is not target:
                self._jump(start)
                raise UsageError(
                    f'The run never stops at "{target.name}": it is in a branch that is not '
                    "taken, in a body that is already behind, or inside a function."
                )
        return self

    def resume(self) -> "Run":
        """Run until a breakpoint or the end."""
        return self._until(lambda: False)

    def restart(self) -> "Run":
        """Go back to the start, and forget replaced values and random draws."""
        with self._moving():
            self._begin()
        return self

    def _until(self, arrived: Callable[[], bool]) -> "Run":
        def watched(inner: Node) -> bool:
            return any(point.covers(inner) for point in self.breakpoints)

        with self._moving():
            while not self.done:
                previous = self.node
                self._forward(bool(self.breakpoints) and self._would_enter(watched))
                self.reason = next(
                    filter(None, (self._hit(p, previous) for p in self.breakpoints)), None
                )
                if self.reason or arrived():
                    break
        return self

    def _would_enter(self, wanted: Callable[[Node], bool]) -> bool:
        bodies = self.next_node.subgraphs.values() if self.next_node else ()
        return any(wanted(inner) for body in bodies for inner in body.walk())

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

    def _hit(self, point: Breakpoint, previous: Node | None) -> str | None:
        state, reason = self._state, str(point)
        assert state.node is not None
        if not point.covers(state.node):
            return None
        if point.is_scope_only and previous and point.covers(previous):
            return None
        if point.nonfinite:
            depths = self._history.depths
            if depths[self._position - 1] > depths[self._position]:
                return None  # its body was watched node by node
            reason = (
                fresh_nonfinite(
                    state.frames[-1].graph,
                    state.node,
                    lambda name: self._executor.nonfinite(state.touched[name]),
                )
                or ""
            )
        return reason if reason and (point.when is None or point.when(self)) else None

    def _handle(self, name: str) -> Handle:
        return find_value(self._history, self._position, self._state, name)

    def value(self, name: str) -> Any:
        """A copy of an input, a weight or a result so far: an array, or a list for a sequence."""
        with holding(self._lock):
            return self._executor.fetch(self._handle(name))

    def summary(self, name: str) -> Summary:
        """A value's statistics, without bringing the value into this process."""
        with holding(self._lock):
            return self._executor.summary(self._handle(name))

    def window(self, name: str, **request: Any) -> Window:
        """Up to 64 × 64 elements of a value: `axes` (down, across) from the index `start`."""
        with holding(self._lock):
            return self._executor.slice(self._handle(name), request)

    def device_of(self, name: str) -> str:
        """Where a value is held."""
        with holding(self._lock):
            return self._handle(name).device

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
        """Give a value another content from here on. A scalar fills the whole tensor."""
        with self._moving():
            old, machine = self._handle(name), self._history.machine
            frames = [machine.is_needed(frame, name) for frame in self._state.frames]
            if not any(frames):
                raise UsageError(f'No later node reads "{name}". Go back to before its last use.')
            new = self._executor.put(_fitted(name, data, old))
            state = self._state
            self._state = State(
                tuple(
                    replace(frame, values={**frame.values, name: new}) if needed else frame
                    for frame, needed in zip(state.frames, frames, strict=True)
                ),
                state.node,
                {**state.touched, name: new},
            )
            self._history.rewrite(self._position, self._state)
            self._edits += 1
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
            "reason": self.reason,
            "error": self.error and str(self.error),
        }

    def table(self) -> Table:
        node, touched = self.node, self._state.touched
        rows = [
            Row(
                (
                    name,
                    "result" if name in node.outputs else "input",
                    h.dtype,
                    str(list(h.shape or ())),
                    h.device,
                )
            )
            for name, h in touched.items()
            if node
        ]
        where = f'after {node.op} "{node.name}"' if node else "before the first node"
        inside = [
            f"in {n.name}, {key}" + ("" if at is None else f", iteration {at}")
            for n, key, at in self.stack
        ]
        notes = (
            *inside,
            node and node.source and f"{node.source}: {node.source.code}",
            self.reason,
            self.error,
        )
        return Table(
            f"{'Done' if self.done else 'Paused'} at {self.progress:,} "
            f"of {len(self.graph.nodes):,}, {where}",
            ("value", "role", "dtype", "shape", "device"),
            rows,
            notes=[str(note) for note in notes if note],
        )


def _count(n: int) -> int:
    if not isinstance(n, int | np.integer) or n < 0:
        raise UsageError(f"The number of steps must be a whole number from 0 up, not {n!r}.")
    return n


def _fitted(name: str, data: Any, old: Handle) -> Any:
    if old.shape is None:
        return data
    try:
        array = np.asarray(data.detach().cpu() if hasattr(data, "detach") else data)
        array = np.broadcast_to(array, old.shape) if array.ndim == 0 else array
        return np.array(array, numpy_dtype(old.dtype), order="C")
    except (ValueError, TypeError) as error:
        raise UsageError(f'"{name}" is {old.dtype}, and the new value cannot be: {error}') from None
