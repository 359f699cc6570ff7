"""Which nodes the search moves together, and which float16 cannot have at all."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from gdebug.backend.tuner import Lowered
from gdebug.graph.model import Graph, Trait
from gdebug.tuning.choices import LayerGroup
from gdebug.verdicts.float16.ranges import LARGEST_HALF, ValueRange

_MOST_GROUPS, _FEWEST_SCOPES = 96, 12
_NEAR, _LARGE = LARGEST_HALF / 2, LARGEST_HALF / 64
"""Other inputs reach further than the samples did, and most of all behind a value that is near
float16's end already, as a mean of squares is."""
_MASK = -1e8
_SIDE_GAIN = 0.03
"""Of a smaller file and of fewer casts, beside quicker products."""


def grouped(nodes: Sequence[Lowered], whole: Sequence[Lowered]) -> list[LayerGroup]:
    """Gains are shares of `whole`."""
    products = sum(node.products for node in whole) or 1
    nbytes = sum(node.weight_bytes for node in whole) or 1

    def alone(node: Lowered) -> LayerGroup:
        side = _SIDE_GAIN * (node.weight_bytes / nbytes + 1 / len(whole))
        kind = node.op + " of activations" * (bool(node.products) and not node.weight_bytes)
        return LayerGroup(node.name, kind, node.products / products + side, bool(node.products))

    def together(name: str, parts: list[LayerGroup]) -> LayerGroup:
        main, gain = max(parts, key=lambda part: part.gain), sum(part.gain for part in parts)
        is_product = any(part.is_product for part in parts)
        return LayerGroup(name, main.kind, gain, is_product, tuple(parts))

    pieces = _pieces(nodes).items()
    return [
        together(name, list(map(alone, members))) if members[1:] else alone(members[0])
        for name, members in pieces
    ]


def _pieces(nodes: Sequence[Lowered]) -> dict[str, list[Lowered]]:
    """Single nodes if they are few. Else the deepest scopes that are few enough, or equal runs."""
    if len(nodes) <= _MOST_GROUPS:
        return {node.name: [node] for node in nodes}
    for depth in range(max(len(node.scope) for node in nodes), 0, -1):
        scopes: dict[str, list[Lowered]] = {}
        for node in nodes:
            scopes.setdefault(".".join(node.scope[:depth]) or "the top level", []).append(node)
        is_even = max(Counter(n.scope[:depth] for n in nodes).values()) <= len(nodes) / 3
        if _FEWEST_SCOPES <= len(scopes) <= _MOST_GROUPS and is_even:
            return scopes
    size = math.ceil(len(nodes) / _MOST_GROUPS)
    runs = (list(nodes[at : at + size]) for at in range(0, len(nodes), size))
    return {" … ".join(dict.fromkeys((run[0].name, run[-1].name))): run for run in runs}


def out_of_reach(graph: Graph, found: Mapping[str, ValueRange]) -> list[frozenset[str]]:
    """The exported nodes that write or read a value which float16 cannot hold, or that
    compute indices. First without the masks, which the converter clamps, mostly to no harm, and
    then with them."""

    def touching(names: list[str]) -> frozenset[str]:
        makers = [graph.producers[name] for name in names if name in graph.producers]
        users = [user for name in names for user in graph.consumers.get(name, [])]
        return frozenset(name for node in (*makers, *users) for name in node.origins)

    def beyond(with_masks: bool) -> list[str]:
        def reach(name: str) -> float:
            own = found[name]
            return own.largest if with_masks or own.low > _MASK else own.high

        vanishing = (n for n, own in found.items() if not own.fits and own.largest < _LARGE)
        names = {*vanishing, *(name for name in found if reach(name) > _NEAR)}
        for node in graph.nodes:
            if not names.isdisjoint(node.reads):
                names.update(n for n in node.writes if n in found and reach(n) > _LARGE)
        return list(names)

    plain, unfit = beyond(with_masks=False), beyond(with_masks=True)
    is_shown = not graph.output_set.isdisjoint(unfit)  # what reaches an output is no mere mask
    exact = _index_arithmetic(graph)
    return [touching(names) | exact for names in ([unfit] if is_shown else [plain, unfit])]


def _index_arithmetic(graph: Graph) -> frozenset[str]:
    """The nodes that compute whole numbers from whole numbers by way of floats, as position buckets
    do. One rounding moves the result by a whole step, at sizes that no sample need have."""

    def is_wide(name: str) -> bool:
        return graph.values[name].dtype == "float32"

    chains: dict[str, frozenset[str]] = {}
    found: set[str] = set()
    for node in graph.nodes:
        reads = [name for name in node.reads if is_wide(name)]
        if all(name in chains or graph.values[name].literal for name in reads):
            chain = frozenset(node.origins).union(*(chains.get(name, ()) for name in reads))
            chains |= {name: chain for name in node.writes if is_wide(name)}
            dtypes = (str(graph.values[name].dtype) for name in node.writes)
            if reads and Trait.CASTS in node.traits and all("int" in dtype for dtype in dtypes):
                found |= chain
    return frozenset(found)
