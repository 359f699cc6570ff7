"""The documents of the two panes. A training step folds into its forward and backward pass."""

from dataclasses import replace
from typing import Any

from gdebug.engine.optimizer import Specialization
from gdebug.graph.model import Graph, Training
from gdebug.graph.outline import Paths, inherit_outline, outline
from gdebug.graph.recompute import kept_for_backward
from gdebug.ui.documents.graph import graph_document


def exported_document(graph: Graph, is_forward_pass: bool = False) -> tuple[dict[str, Any], Paths]:
    """`is_forward_pass` says that a training step will stand beside it."""
    paths = outline(_by_phase(graph) if graph.training or is_forward_pass else graph)
    return _document(graph, paths), paths


def optimized_document(now: Specialization, exported_paths: Paths) -> dict[str, Any]:
    graph = now.result.graph
    if graph.training:
        paths = outline(_by_phase(graph))
    else:
        paths = inherit_outline(graph, now.exported, exported_paths)
    document = _document(graph, paths)
    for side, states in (("exported", now.diff.left), ("optimized", now.diff.right)):
        document[f"{side}States"] = {name: s for name, s in states.items() if s != "kept"}
    return document


def _by_phase(graph: Graph) -> Graph:
    nodes = (
        replace(node, scope=("forward" if node.phase == "forward" else "backward", *node.scope))
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _document(graph: Graph, paths: Paths) -> dict[str, Any]:
    """Edges from the forward to the backward pass, or from each gradient to the bottom, would
    bury a step under lines. Those values are shown inside the nodes that read them."""
    if graph.training is None:
        return graph_document(graph, paths)
    document = graph_document(replace(graph, outputs=(graph.training.loss,)), paths)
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
    return document | _training(graph, graph.training)


def _training(graph: Graph, training: Training) -> dict[str, Any]:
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
    facts = {"kept": kept, "stops": dict(training.stops), "frozen": frozen}
    return {"training": facts | {"differentiates": differentiates, "repeats": repeats}}
