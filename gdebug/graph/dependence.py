"""Which values depend on which."""

from collections.abc import Iterable

from gdebug.graph.model import Graph, Trait


def descendants(graph: Graph, values: Iterable[str]) -> set[str]:
    """These values, and all that are computed from any of them."""
    found = set(values)
    for node in graph.nodes:
        if not found.isdisjoint(node.reads):
            found.update(node.writes)
    return found


def random_values(graph: Graph) -> set[str]:
    """The values that depend on a random node."""
    drawing = (node for node in graph.nodes if Trait.RANDOM in node.traits)
    return descendants(graph, (name for node in drawing for name in node.writes))
