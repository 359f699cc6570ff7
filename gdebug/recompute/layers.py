"""The layers of a model, as one would pick them for checkpointing: its numbered blocks."""

from collections import Counter
from collections.abc import Sequence

from gdebug.graph.model import Graph, Node

Layers = dict[str, list[Node]]


def find_layers(graph: Graph) -> Layers:
    """scope → its forward nodes. Where nothing is numbered, the model's own children."""
    nodes = [node for node in graph.nodes if node.phase == "forward"]
    layers = _grouped(graph, nodes, 0, numbered=True) or _grouped(graph, nodes, 0, numbered=False)
    while True:
        inner = {name: _blocks_within(graph, name, members) for name, members in layers.items()}
        if not any(_are_alike(graph, blocks) for blocks in inner.values()):
            return layers
        layers = {
            name: members
            for outer, blocks in inner.items()
            for name, members in (blocks or {outer: layers[outer]}).items()
        }


def _working(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if any(graph.bases[name] == name for name in node.writes)]


def _grouped(graph: Graph, nodes: Sequence[Node], start: int, numbered: bool) -> Layers:
    found: Layers = {}
    for node in nodes:
        depths = range(start, len(node.scope))
        at = next(
            (d for d in depths if not numbered or node.scope[d].rpartition(".")[2].isdigit()), None
        )
        if at is not None:
            found.setdefault(".".join(node.scope[: at + 1]), []).append(node)
    return {name: members for name, members in found.items() if len(_working(graph, members)) > 1}


def _blocks_within(graph: Graph, name: str, nodes: Sequence[Node]) -> Layers:
    """The residual blocks of a stage."""
    scope = nodes[0].scope
    depth = next(d for d in range(len(scope) + 1) if ".".join(scope[:d]) == name)

    def joins(node: Node) -> bool:
        return (
            node.op.lower().rstrip("_") == "add"
            and sum(read in graph.producers and read not in graph.constants for read in node.reads)
            > 1
        )

    blocks = _grouped(graph, nodes, depth, numbered=True)
    return {inner: members for inner, members in blocks.items() if any(map(joins, members))}


def _are_alike(graph: Graph, blocks: Layers) -> bool:
    kinds = Counter(frozenset(n.op for n in _working(graph, nodes)) for nodes in blocks.values())
    return max(kinds.values(), default=0) > 1


def interior(graph: Graph, nodes: Sequence[Node]) -> list[str]:
    """The storage that a layer makes, and that no forward node outside it reads."""
    inside = {node.name for node in nodes}
    made = [name for node in nodes for name in node.writes]
    leaving = {
        graph.bases[name]
        for name in made
        for user in graph.consumers.get(name, [])
        if user.phase == "forward" and user.name not in inside and user.op != "model_outputs"
    }
    return [name for name in made if graph.bases[name] == name and name not in leaving]
