"""Giving the random nodes of two graphs the same draws, each on its own inputs."""

import zlib
from collections.abc import Iterator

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


def _seed(node: Node) -> int:
    return zlib.crc32(node.name.encode())


def fix_draws(executor: Executor, graph: Graph) -> set[Node]:
    """Seed the random nodes of an exported graph. Returns those that could be."""
    return {
        node
        for node in graph.nodes
        if Trait.RANDOM in node.traits
        and isinstance(executor, Seeding)
        and executor.fix_draws(node, {each.name: _seed(each) for each in _drawing(node)})
    }


def fix_draws_as(executor: Executor, node: Node, twin: Node) -> bool:
    """Seed a node as its exported twin is. False if it draws in another way, or cannot be."""
    theirs = {each.name: each for each in _drawing(twin)}
    seeds, is_alike = {node.name: _seed(twin)}, node.op == twin.op
    for inner in list(_drawing(node))[1:]:
        origins = (theirs[name] for name in inner.origins if name in theirs)
        origin = next((each for each in origins if each.op == inner.op), None)
        seeds[inner.name], is_alike = _seed(origin or inner), is_alike and origin is not None
    return isinstance(executor, Seeding) and executor.fix_draws(node, seeds) and is_alike


def has_same_settings(node: Node, twin: Node) -> bool:
    """Whether the two draw from one distribution, if their inputs are the same."""
    own, theirs = (
        {name: value for name, value in each.attributes.items() if name not in _INCIDENTAL}
        for each in (node, twin)
    )
    is_plain = not node.subgraphs and len(node.reads) == len(twin.reads)
    return is_plain and node.op == twin.op and (node.signature == twin.signature or own == theirs)
