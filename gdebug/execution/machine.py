"""One step of a graph, as a function from one immutable state to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gdebug.backend.executor import BodyCall, Executor, Handle
from gdebug.errors import RunError
from gdebug.graph.model import Graph, Node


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
    def upcoming(self) -> Node | None:
        """The next node; at the end of a body, the node that owns the body."""
        for frame in reversed(self.frames):
            if frame.index < len(frame.graph.nodes):
                return frame.graph.nodes[frame.index]
        return None


class Machine:
    def __init__(self, graph: Graph, executor: Executor) -> None:
        self.executor = executor
        self.start = State((Frame(graph, 0, {}),))
        self._given: dict[tuple[Graph, str], Handle] = {}
        self._last_uses: dict[Graph, dict[str, int]] = {}

    def read(self, frame: Frame, name: str) -> Handle:
        if name in frame.values:
            return frame.values[name]
        if (frame.graph, name) not in self._given:
            self._given[frame.graph, name] = self.executor.given(frame.graph, name)
        return self._given[frame.graph, name]

    def is_needed(self, frame: Frame, name: str) -> bool:
        """Whether a node that has yet to run, or the graph's outputs, read this value."""
        graph = frame.graph
        if graph not in self._last_uses:
            uses = {name: at for at, node in enumerate(graph.nodes) for name in node.reads}
            self._last_uses[graph] = uses | dict.fromkeys(graph.outputs, len(graph.nodes))
        return self._last_uses[graph].get(name, -1) >= frame.index

    def advance(self, state: State, enter: bool, known: Sequence[Handle] | None = None) -> State:
        """Run one node. `enter` goes into a body; `known` stands in for the node's results."""
        frames = state.frames
        while True:
            *outer, frame = frames
            last, results = None, []
            if frame.index == len(frame.graph.nodes):
                last, results = frame.call, [self.read(frame, name) for name in frame.graph.outputs]
                frame = outer.pop()
            node = frame.graph.nodes[frame.index]
            values = {name: self.read(frame, name) for name in node.reads}
            outcome: BodyCall | Sequence[Handle]
            try:
                if last or (enter and node.subgraphs):
                    outcome = self.executor.next_body(node, values, last, results)
                else:
                    outcome = self.executor.run_node(node, values) if known is None else known
            except RunError as error:
                raise NodeError(node, values, error) from None
            if not isinstance(outcome, BodyCall):
                touched = values | dict(zip(node.writes, outcome, strict=True))
                return State((*outer, self._after(frame, node, touched)), node, touched)
            body = node.subgraphs[outcome.key]
            bound = {name: values[name] for name in node.captures}
            bound.update(zip(body.inputs, outcome.arguments, strict=False))
            frames = (*outer, frame, Frame(body, 0, bound, outcome))

    def _after(self, frame: Frame, node: Node, touched: Mapping[str, Handle]) -> Frame:
        values = {**frame.values, **{name: touched[name] for name in node.writes}}
        moved = replace(frame, index=frame.index + 1, values=values)
        for name in touched:
            if not self.is_needed(moved, name):
                values.pop(name, None)
        return moved
