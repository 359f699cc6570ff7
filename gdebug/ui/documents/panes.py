"""The documents of the two panes. A training step folds into its forward and backward pass."""

from dataclasses import replace
from itertools import permutations
from typing import cast

from gdebug.backend.capabilities import Unavailable
from gdebug.engine.optimizer import Optimization
from gdebug.engine.snapshot import Snapshot
from gdebug.graph.diff import Diff
from gdebug.graph.model import Graph, Node, Training
from gdebug.graph.outline import Paths, inherit_outline, outline
from gdebug.graph.recompute import kept_for_backward
from gdebug.ui.documents.graph import graph_document
from gdebug.ui.protocol.graphs import DiffDoc, GraphDoc, TrainingDoc
from gdebug.ui.protocol.messages import Documents, PaneChoices
from gdebug.ui.protocol.names import Side

FIRST_PAIR = "exported", "optimized"


class Panes:
    """Which graph each pane shows. Two panes never show the same."""

    def __init__(self) -> None:
        self.chosen: dict[Side, str] = {"left": "exported", "right": "optimized"}
        self.shown = list(FIRST_PAIR)
        """Left and right. Where a chosen stage is off, that is another graph."""
        self._exported: tuple[Graph, GraphDoc, Paths] | None = None
        self._graphs: dict[str, Graph] = {}

    def choose(self, side: Side, graph: str) -> None:
        other: Side = "right" if side == "left" else "left"
        shown: dict[Side, str] = {"left": self.shown[0], "right": self.shown[1]}
        self.chosen = {side: graph, other: shown[side if shown[other] == graph else other]}

    def reveal(self, graph: str) -> bool:
        """Have a pane show this graph. Returns whether that changes one."""
        if graph in self.shown or graph in self.chosen.values():
            return False
        self.choose("left" if graph == "exported" else "right", graph)
        return True

    def node(self, graph: str, name: str) -> Node | None:
        """As it was last drawn, so without waiting."""
        return self._graphs[graph].by_name.get(name) if graph in self._graphs else None

    def _outlined(self, now: Snapshot) -> tuple[Graph, GraphDoc, Paths]:
        graph = now.exported.graph
        if self._exported is None or self._exported[0] is not graph:
            paths = outline(_by_phase(graph) if now.base.train else graph)
            self._exported = graph, _document("exported", graph, paths), paths
            self._graphs = {"exported": graph}
        return self._exported

    def exported(self, now: Snapshot) -> GraphDoc:
        return self._outlined(now)[1]

    def _graph(self, now: Snapshot, optimized: Optimization, name: str) -> GraphDoc:
        if name == "exported":
            return self.exported(now)
        graph, (exported, _, paths) = optimized.graphs[name], self._outlined(now)
        paths = (
            outline(_by_phase(graph)) if graph.training else inherit_outline(graph, exported, paths)
        )
        document, fallbacks = _document(name, graph, paths), now.can.fallbacks
        if now.base.device != "cpu" and not isinstance(fallbacks, Unavailable):
            document["offDevice"] = dict(fallbacks(graph))
        return document

    def documents(self, now: Snapshot, optimized: Optimization) -> Documents:
        left, right = self.chosen["left"], self.chosen["right"]
        if left not in optimized.graphs or right not in optimized.graphs:
            left, right = FIRST_PAIR
        documents = Documents(
            left=self._graph(now, optimized, left),
            right=self._graph(now, optimized, right),
            diff=_diff_document(optimized.diff_between(left, right)),
        )
        self.shown, self._graphs = [left, right], dict(optimized.graphs)
        return documents

    def choices(self, now: Snapshot, optimized: Optimization) -> PaneChoices:
        diffs: dict[str, dict[str, DiffDoc]] = {name: {} for name in optimized.graphs}
        for left, right in permutations(optimized.graphs, 2):
            diffs[left][right] = _diff_document(optimized.diff_between(left, right))
        graphs = [self._graph(now, optimized, name) for name in optimized.result.earlier]
        return {"graphs": graphs, "diffs": diffs}


def _diff_document(diff: Diff) -> DiffDoc:
    sides = {"left": diff.left, "right": diff.right}
    changed = {
        side: {n: s for n, s in states.items() if s != "kept"} for side, states in sides.items()
    }
    return cast(DiffDoc, changed)


def _by_phase(graph: Graph) -> Graph:
    nodes = (
        replace(node, scope=("forward" if node.phase == "forward" else "backward", *node.scope))
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _document(title: str, graph: Graph, paths: Paths) -> GraphDoc:
    """Edges from the forward to the backward pass, or from each gradient to the bottom, would
    bury a step under lines. Those values are shown inside the nodes that read them."""
    if graph.training is None:
        return graph_document(title, graph, paths)
    document = graph_document(title, replace(graph, outputs=(graph.training.loss,)), paths)
    values, copies = document["values"], dict[int, int]()
    for entry in document["nodes"]:
        if graph.by_name[entry["name"]].phase == "forward":
            continue
        for place, at in enumerate(entry["inputs"]):
            name = values[at]["name"]
            maker = graph.producers.get(name)
            is_forward = maker.phase == "forward" if maker else name in graph.inputs
            if is_forward and name != graph.training.loss:
                if at not in copies:
                    copies[at] = len(values)
                    values.append(values[at] | {"saved": True})
                entry["inputs"][place] = copies[at]
    document["training"] = _training(graph, graph.training)
    return document


def _training(graph: Graph, training: Training) -> TrainingDoc:
    kept: dict[str, int] = {}
    for name in kept_for_backward(graph):
        maker = graph.producers[name].name
        kept[maker] = kept.get(maker, 0) + (graph.values[name].nbytes or 0)
    frozen = {
        node.name: f"{name}: {reason}"
        for name, reason in training.without_gradient.items()
        for node in graph.consumers.get(name, [])
        if node.phase == "forward"
    }
    differentiates, repeats = (
        {node.name: node.forward for node in graph.nodes if node.phase == phase and node.forward}
        for phase in ("backward", "recompute")
    )
    return {
        "kept": kept,
        "stops": dict(training.stops),
        "frozen": frozen,
        "differentiates": differentiates,
        "repeats": repeats,
    }
