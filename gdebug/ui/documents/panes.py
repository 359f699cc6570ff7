"""The documents of the two panes. A training step folds into its forward and backward pass."""

from dataclasses import replace
from itertools import permutations
from typing import cast

from gdebug.backend.capabilities import Unavailable
from gdebug.engine.optimizer import Optimization
from gdebug.engine.snapshot import Snapshot
from gdebug.graph.model import Graph, Node, Training
from gdebug.graph.outline import Paths, inherit_outline, outline
from gdebug.graph.partitions import NO_REASON, Partitions, is_folded
from gdebug.graph.recompute import kept_for_backward
from gdebug.ui.documents.graph import graph_document
from gdebug.ui.documents.partitions import partition_outline, partitions_document
from gdebug.ui.protocol.graphs import DiffDoc, GraphDoc, TrainingDoc
from gdebug.ui.protocol.messages import Documents, PaneChoices
from gdebug.ui.protocol.names import Side

FIRST_PAIR = "exported", "optimized"
_MOST_UNSCOPED = 48
"""So few partitions and fallbacks are drawn side by side, where no scope can hide one."""


class Panes:
    """Which graph each pane shows. Two panes never show the same."""

    def __init__(self) -> None:
        self.chosen: dict[Side, str] = {"left": "exported", "right": "optimized"}
        self.shown = list(FIRST_PAIR)
        """Left and right. Where a chosen stage is off, that is another graph."""
        self._exported: tuple[Graph, GraphDoc, Paths] | None = None
        self._boxed: Partitions | None = None
        """Those whose boxes `_exported` has. They stay until the next setting's are known."""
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
            self._graphs, self._boxed = {"exported": graph}, None
        return self._exported

    def _box(self, now: Snapshot, optimized: Optimization) -> None:
        graph, result = self._outlined(now)[0], optimized.result
        partitions = result.partitions if result.handed is not result.graph else None
        if partitions is self._boxed:
            return
        paths = outline(graph) if partitions is None else partition_outline(graph, partitions)
        document = _document("exported", graph, paths)
        if partitions:
            fallen = (part for part in partitions if part.is_fallback)
            document["offDevice"] = {n: p.reason or NO_REASON for p in fallen for n in p.nodes}
        self._exported, self._boxed = (graph, document, paths), partitions

    def exported(self, now: Snapshot) -> GraphDoc:
        return self._outlined(now)[1]

    def _graph(self, now: Snapshot, optimized: Optimization, name: str) -> GraphDoc:
        if name == "exported":
            return self.exported(now)
        graph, (exported, _, paths) = optimized.graphs[name], self._outlined(now)
        if graph.training:
            paths = outline(_by_phase(graph))
        elif self._boxed and name == "optimized":
            paths = outline(graph) if len(graph.nodes) > _MOST_UNSCOPED else {}
        else:
            paths = inherit_outline(graph, exported, paths)
        document, fallbacks = _document(name, graph, paths), now.can.fallbacks
        if (partitions := optimized.result.partitions) is not None:
            if name == "optimized":
                document["offDevice"] = partitions.fallbacks
        elif now.base.device != "cpu" and not isinstance(fallbacks, Unavailable):
            document["offDevice"] = dict(fallbacks(graph))
        return document

    def documents(self, now: Snapshot, optimized: Optimization) -> Documents:
        left, right = self.chosen["left"], self.chosen["right"]
        if left not in optimized.graphs or right not in optimized.graphs:
            left, right = FIRST_PAIR
        self._box(now, optimized)
        documents = Documents(
            partitions=partitions_document(now),
            left=self._graph(now, optimized, left),
            right=self._graph(now, optimized, right),
            diff=_diff_document(optimized, left, right),
        )
        self.shown, self._graphs = [left, right], dict(optimized.graphs)
        return documents

    def choices(self, now: Snapshot, optimized: Optimization) -> PaneChoices:
        diffs: dict[str, dict[str, DiffDoc]] = {name: {} for name in optimized.graphs}
        for left, right in permutations(optimized.graphs, 2):
            diffs[left][right] = _diff_document(optimized, left, right)
        graphs = [self._graph(now, optimized, name) for name in optimized.result.earlier]
        return {"graphs": graphs, "diffs": diffs}


def _diff_document(optimized: Optimization, left: str, right: str) -> DiffDoc:
    diff = optimized.diff_between(left, right)
    sides = {"left": diff.left, "right": diff.right}
    compiled = {name for n in optimized.result.graph.nodes if is_folded(n) for name in n.origins}
    if compiled and "optimized" in (left, right):  # what a provider compiles is not removed
        side, other = ("left", left) if right == "optimized" else ("right", right)
        nodes = optimized.graphs[other].by_name
        sides[side] = {
            n: state for n, state in sides[side].items() if compiled.isdisjoint(nodes[n].origins)
        }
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
