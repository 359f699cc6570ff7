"""One step of a graph, as a function from one immutable state to the next."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from random import Random
from typing import Any
from weakref import WeakKeyDictionary

from gdebug.backend.executor import Batching, BodyCall, Executor, Handle, Seeding
from gdebug.errors import RunError
from gdebug.execution.live_values import updated
from gdebug.execution.schedule import Schedule, schedule_of
from gdebug.graph.model import Graph, Node, Trait
from gdebug.progress import check_cancelled

Moment = tuple[Any, ...]
"""A place in a run, whichever bodies were entered on the way. Earlier ones sort first.

It has (node index, iteration, body) for each body that it is in, and then the next node's index.
"""


class NodeError(RunError):
    """A node's kernel failed. `node` is the node, and `inputs` describes what it was given."""

    def __init__(self, node: Node, values: Mapping[str, Handle], cause: Exception) -> None:
        self.node = node
        self.inputs = {
            name: f"{handle.dtype}{'' if handle.shape is None else list(handle.shape)}"
            for name, handle in values.items()
        }
        given = ", ".join(f"{name} {kind}" for name, kind in self.inputs.items()) or "nothing"
        frames = (*node.source.callers, node.source) if node.source else ()
        where = "".join(f"\n  at {frame}: {frame.code}" for frame in frames)
        super().__init__(f'The {node.op} node "{node.name}" failed on {given}: {cause}{where}')


@dataclass(frozen=True, slots=True)
class Frame:
    graph: Graph
    index: int
    """Of the next node; in an outer frame, of the node whose body is running."""
    values: Mapping[str, Handle]
    """Only those that a later node or the graph's outputs need."""
    call: BodyCall | None = None


def moment_of(frames: Sequence[Frame]) -> Moment:
    path: Moment = ()
    for outer, inner in pairwise(frames):
        assert inner.call is not None
        path += outer.index, inner.call.iteration or 0, inner.call.key
    return (*path, frames[-1].index)


def _next(frames: Sequence[Frame]) -> Moment:
    *path, index = moment_of(frames)
    return (*path, index + 1)


def _is_inside(moment: Moment, before_node: Moment) -> bool:
    return len(moment) > len(before_node) and moment[: len(before_node)] == before_node


@dataclass(frozen=True, slots=True)
class State:
    frames: tuple[Frame, ...]
    node: Node | None = None
    """The node that ran last. It is in the innermost frame."""
    touched: Mapping[str, Handle] = field(default_factory=dict)
    """What that node read and wrote."""

    @property
    def done(self) -> bool:
        return len(self.frames) == 1 and self.frames[0].index == len(self.frames[0].graph.nodes)

    @property
    def stack(self) -> list[tuple[Node, str, int | None]]:
        return [
            (outer.graph.nodes[outer.index], inner.call.key, inner.call.iteration)
            for outer, inner in pairwise(self.frames)
            if inner.call
        ]

    @property
    def upcoming(self) -> Node | None:
        """The next node; at the end of a body, the node that owns the body."""
        for frame in reversed(self.frames):
            if frame.index < len(frame.graph.nodes):
                return frame.graph.nodes[frame.index]
        return None


class Machine:
    """It repeats what cannot be computed again: random draws, and values that the user replaced."""

    def __init__(self, graph: Graph, executor: Executor, seed: int | None = None) -> None:
        """With a `seed`, draws are the same inside a body, and for a replaced input."""
        self.graph, self.executor, self._seed = graph, executor, seed
        self._drawn_at: dict[Node, list[Moment]] = {}
        self.draws: dict[Moment, Sequence[Handle]] = {}
        """By the moment after the node, earliest first."""
        self.replacements: dict[Moment, dict[str, Handle]] = {}
        self.marks: WeakKeyDictionary[Handle, frozenset[str]] = WeakKeyDictionary()
        """value → the replaced values that it was computed from"""
        self._given: dict[tuple[Graph, str], Handle] = {}
        self._given_as: dict[int, tuple[Graph, str]] = {}
        self.ahead: dict[Node, tuple[Mapping[str, Handle], Sequence[Handle]]] = {}
        """What nodes that ran ahead of their step read and gave."""
        self.schedule: Callable[[Graph], Schedule] = cache(schedule_of)
        if isinstance(executor, Batching):
            executor.expect_repeats()

    @property
    def start(self) -> State:
        return self.with_replacements(State((Frame(self.graph, 0, {}),)))

    def given_as(self, handle: Handle) -> tuple[Graph, str] | None:
        """The input or weight that this is."""
        return self._given_as.get(id(handle))

    def read(self, frame: Frame, name: str) -> Handle:
        if name in frame.values:
            return frame.values[name]
        if (frame.graph, name) not in self._given:
            handle = self._given[frame.graph, name] = self.executor.given(frame.graph, name)
            self._given_as.setdefault(id(handle), (frame.graph, name))
        return self._given[frame.graph, name]

    def is_needed(self, frame: Frame, name: str) -> bool:
        """Whether a node that has yet to run, or the graph's outputs, read this value."""
        return self.schedule(frame.graph).last_uses.get(name, -1) >= frame.index

    def readers(self, frames: Sequence[Frame], name: str) -> list[bool]:
        """For each frame, whether another content for this value would change what follows."""
        found = []
        for outer, inner in pairwise(frames):
            repeats = inner.call is not None and inner.call.iteration is not None
            is_captured = repeats and name in outer.graph.nodes[outer.index].captures
            found.append(is_captured or self.is_needed(replace(outer, index=outer.index + 1), name))
        return [*found, self.is_needed(frames[-1], name)]

    def with_replacements(self, state: State) -> State:
        for name, new in self.replacements.get(moment_of(state.frames), {}).items():
            frames = tuple(
                replace(frame, values=updated(frame.values, {name: new})) if reads else frame
                for frame, reads in zip(state.frames, self.readers(state.frames, name), strict=True)
            )
            state = State(frames, state.node, {**state.touched, name: new})
        return state

    def forget_draws(self, after: Moment) -> None:
        while self.draws and next(reversed(self.draws)) > after:
            self.draws.popitem()

    def advance(self, state: State, enter: bool) -> State:
        """Run one node. `enter` goes into a body."""
        frames = state.frames
        while True:
            *outer, frame = frames
            last, results = None, []
            if frame.index == len(frame.graph.nodes):
                last, results = frame.call, [self.read(frame, name) for name in frame.graph.outputs]
                frame = outer.pop()
            node = frame.graph.nodes[frame.index]
            if node.subgraphs and not (last or enter) and self._has_events_inside(node, frames):
                return self._through(frames)
            schedule = self.schedule(frame.graph)
            values = {name: self.read(frame, name) for name in schedule.reads[frame.index]}
            outcome: BodyCall | Sequence[Handle]
            try:
                if last or (enter and node.subgraphs):
                    outcome = self.executor.next_body(node, values, last, results)
                elif Trait.RANDOM in node.traits and (drawn := self.draws.get(_next(frames))):
                    outcome = drawn
                elif (early := self.ahead.pop(node, None)) and early[0] == values:
                    outcome = early[1]
                else:
                    self.ahead.clear()
                    if Trait.RANDOM in node.traits:
                        self._aim(node, _next(frames))
                    outcome = self.executor.run_node(node, values)
            except RunError as error:
                raise NodeError(node, values, error) from None
            if not isinstance(outcome, BodyCall):
                if Trait.RANDOM in node.traits and not last:
                    outcome = self._first_draw((*outer, frame), outcome)
                made = dict(zip(schedule.writes[frame.index], outcome, strict=True))
                state = State((*outer, _after(frame, made, schedule)), node, values | made)
                if not self.replacements:
                    return state
                self._mark(outcome, [*values.values(), *results], moment_of((*outer, frame)))
                return self.with_replacements(state)
            if self.replacements:
                for part, whole in outcome.cut_from:
                    self._mark([part], [whole])
            body = node.subgraphs[outcome.key]
            bound = {name: values[name] for name in node.captures}
            bound.update(zip(body.inputs, outcome.arguments, strict=False))
            frames = (*outer, frame, Frame(body, 0, bound, outcome))

    def _aim(self, node: Node, moment: Moment) -> None:
        if self._seed is not None and isinstance(self.executor, Seeding):
            earlier = self._drawn_at.setdefault(node, [])
            del earlier[bisect_left(earlier, moment) :]
            seed = Random(f"{self._seed} {moment}").getrandbits(63)
            self.executor.next_draw(node, seed, len(earlier))
            earlier.append(moment)

    def _has_events_inside(self, node: Node, frames: Sequence[Frame]) -> bool:
        """A body that ran as a whole would leave no record of its draws to step into."""
        now = moment_of(frames)
        draws = self._seed is not None and Trait.RANDOM in node.traits
        return draws or any(_is_inside(it, now) for it in self.replacements)

    def _through(self, frames: tuple[Frame, ...]) -> State:
        """Over the next node, but by way of its body."""
        state = self.advance(State(frames), enter=True)
        while len(state.frames) > len(frames):
            check_cancelled()
            state = self.advance(state, enter=False)
        return state

    def _first_draw(self, frames: Sequence[Frame], drawn: Sequence[Handle]) -> Sequence[Handle]:
        after = _next(frames)
        if after not in self.draws:
            self.forget_draws(after)  # their inputs may differ now
            self.draws[after] = drawn
        return self.draws[after]

    def _mark(self, made: Iterable[Handle], read: list[Handle], node: Moment | None = None) -> None:
        names = {name for handle in read for name in self.marks.get(handle, ())}
        for moment, replaced in self.replacements.items():
            if node and _is_inside(moment, node):
                names.update(replaced)
        for handle in made if names else ():
            if not self.given_as(handle):
                self.marks.setdefault(handle, frozenset(names))


def _after(frame: Frame, made: Mapping[str, Handle], schedule: Schedule) -> Frame:
    values = updated(frame.values, made, schedule.drops[frame.index])
    return Frame(frame.graph, frame.index + 1, values, frame.call)
