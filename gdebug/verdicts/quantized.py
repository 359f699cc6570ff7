"""What verdicts need to know of quantized graphs."""

from collections.abc import Callable

from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import is_float


def is_quantized(graph: Graph) -> bool:
    return any(node.traits & (Trait.QUANTIZES | Trait.DEQUANTIZES) for node in graph.walk())


def quantizes_activations(graph: Graph) -> bool:
    """Then a rounding can flip by one step. That of a weight is the same in every run."""
    return any(
        Trait.QUANTIZES in node.traits and not graph.constants.issuperset(node.reads)
        for node in graph.walk()
    )


def rounds_anew(exported: Graph, optimized: Callable[[], Graph]) -> bool:
    """Whether a pass made a product that quantizes activations which were floats before."""
    if not is_quantized(exported):
        return False
    graph = optimized()
    return any(
        Trait.QUANTIZES | Trait.MULTIPLIES in node.traits
        and is_float(graph.values[node.inputs[0]].dtype)
        and not any(Trait.QUANTIZES in exported.by_name[name].traits for name in node.origins)
        for node in graph.nodes
    )


def after_rounding(graph: Graph, name: str) -> str:
    """The value as its readers get it, where a converter put a Cast, or a Quantize and a
    Dequantize, behind it."""

    def only_user(value: str, trait: Trait) -> Node | None:
        users = graph.consumers.get(value, [])
        is_plain = len(users) == 1 and trait in users[0].traits and users[0].inputs[0] == value
        return users[0] if is_plain and value not in graph.outputs else None

    cast = only_user(name, Trait.CASTS)
    if cast and graph.values[cast.writes[0]].origin == graph.values[name].origin:
        return cast.writes[0]
    down = only_user(name, Trait.QUANTIZES)
    up = down and only_user(down.writes[0], Trait.DEQUANTIZES)
    return up.writes[0] if up else name
