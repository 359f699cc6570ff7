"""Giving the random nodes of two graphs the same draws, each on its own inputs."""

import zlib
from collections.abc import Iterable, Iterator

from gdebug.backend.executor import Executor, Seeding
from gdebug.graph.model import Graph, Node, Trait

_INCIDENTAL = ("seed", "dtype")


def _drawing(node: Node) -> Iterator[Node]:
    """The node, and the random nodes in its bodies."""
    if Trait.RANDOM in node.traits:
        yield node
        for body in node.subgraphs.values():
            for inner in body.nodes:
                yield from _drawing(inner)


def _seed(node: Node, twin: Node) -> int:
    """Seeds that both state are part of the models: two nodes with one seed draw alike."""
    if not isinstance(theirs := twin.attributes.get("seed"), int | float):
        return zlib.crc32(twin.name.encode())
    return int(own if isinstance(own := node.attributes.get("seed"), int | float) else theirs)


def fix_draws_as(executor: Executor, node: Node, twin: Node) -> bool:
    """Seed a node as its exported twin is. False if it draws in another way, or cannot be."""
    theirs = {each.name: each for each in _drawing(twin)}
    seeds, is_alike = {node.name: _seed(node, twin)}, node.op == twin.op
    for inner in list(_drawing(node))[1:]:
        origins = (theirs[name] for name in inner.origins if name in theirs)
        origin = next((each for each in origins if each.op == inner.op), None)
        seeds[inner.name] = _seed(inner, origin or inner)
        is_alike &= origin is not None
    return isinstance(executor, Seeding) and executor.fix_draws(node, seeds) and is_alike


def fix_draws_by_origin(executor: Executor, nodes: Iterable[Node], exported: Graph) -> bool:
    """Seed each random one as the exported node that it came from. False unless all draw alike."""
    are_alike = True
    for node in nodes:
        if Trait.RANDOM in node.traits:
            origins = (exported.by_name.get(name) for name in node.origins)
            twin = next((each for each in origins if each and Trait.RANDOM in each.traits), None)
            are_alike &= twin is not None and fix_draws_as(executor, node, twin)
    return are_alike


def has_same_settings(node: Node, twin: Node) -> bool:
    """Whether the two draw from one distribution, if their inputs are the same."""
    own, theirs = (
        {name: value for name, value in each.attributes.items() if name not in _INCIDENTAL}
        for each in (node, twin)
    )
    is_plain = not node.subgraphs and len(node.reads) == len(twin.reads)
    is_plain &= _seed(node, twin) == _seed(twin, twin)
    return is_plain and node.op == twin.op and (node.signature == twin.signature or own == theirs)
