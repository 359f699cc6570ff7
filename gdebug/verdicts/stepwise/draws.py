"""Giving the random nodes of two graphs the same draws, each on its own inputs."""

import zlib
from collections.abc import Callable, Iterable, Iterator

from gdebug.backend.executor import Executor, Handle, Seeding
from gdebug.execution.evaluation import Evaluation, converted
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.partitions import is_folded
from gdebug.graph.sizes import is_float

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


def _has_same_settings(node: Node, twin: Node) -> bool:
    """Whether the two draw from one distribution, if their inputs are the same."""
    own, theirs = (
        {name: value for name, value in each.attributes.items() if name not in _INCIDENTAL}
        for each in (node, twin)
    )
    is_plain = not node.subgraphs and len(node.reads) == len(twin.reads)
    is_plain &= _seed(node, twin) == _seed(twin, twin)
    return is_plain and node.op == twin.op and (node.signature == twin.signature or own == theirs)


def random_twins(left: Graph, nodes: list[Node], counterparts: dict[str, str]) -> dict[Node, Node]:
    """A random node of the right graph → the random node that gives the same values on the left.

    A partition has none: no seed reaches into it."""
    twins = {}
    for node in nodes:
        if Trait.RANDOM in node.traits and not is_folded(node):
            makers = [left.producers.get(counterparts.get(name, "")) for name in node.writes]
            if all(makers) and makers[0] and Trait.RANDOM in makers[0].traits:
                twins[node] = makers[0]
    return twins


class TwinDraws:
    """Runs the right graph's random nodes with the seeds that it gives the left one's."""

    def __init__(
        self, left: Evaluation, right: Evaluation, is_close: Callable[[Handle, Handle, str], bool]
    ) -> None:
        self._left, self._right, self._is_close = left, right, is_close
        drawing = (node for node in left.graph.nodes if Trait.RANDOM in node.traits)
        self._fixed = {node for node in drawing if fix_draws_as(left.executor, node, node)}

    def run(self, node: Node, twin: Node, theirs: dict[str, Handle], is_fed_alike: bool) -> bool:
        """`theirs` are the twin's results. Returns whether the node's come from the same draws."""
        right = self._right
        is_seeded = fix_draws_as(right.executor, node, twin) and twin in self._fixed
        right.run(node)
        fed = [self._left.take(name) for name in twin.reads]
        own = [right.take(name) for name in node.reads]
        if all(self._is_close(theirs[name], right.peek(name), name) for name in node.writes):
            return True
        has_same_odds = is_fed_alike and _has_same_settings(node, twin)
        if has_same_odds and all(map(self._is_close, fed, own, node.reads)):
            # Rounding has tipped a sample, or the same seed draws otherwise in this type or layout.
            for name, handle in theirs.items():
                dtype = right.peek(name).dtype
                is_lowered = is_float(dtype) and is_float(handle.dtype)
                right.replace(
                    name, converted(right.executor, handle, dtype) if is_lowered else handle
                )
            return True
        return is_fed_alike and is_seeded
