"""Which of the given nodes each node of a quantized or converted model came from.

The tools keep the names of nodes and values or add a suffix, so the names tell.
"""

import re
from collections.abc import Iterator

from gdebug.graph.lineage import Evidence
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import is_float

_SUFFIX = re.compile(r"(_MatMul)?(_quant\w*|_Q\d\w*)?(_Add|_Transpose)?$")
_ADAPTS = Trait.CASTS | Trait.QUANTIZES | Trait.DEQUANTIZES


def evidence(before: Graph, after: Graph) -> Evidence:
    origins: dict[str, tuple[str, ...]] = {}
    counterparts: dict[str, str] = {}
    for old, new in _bodies(before, after):
        origins |= _origins(old, new)
        counterparts |= _counterparts(old, new)
    return Evidence(counterparts, origins=origins)


def _bodies(before: Graph, after: Graph) -> Iterator[tuple[Graph, Graph]]:
    yield before, after
    for node in after.nodes:
        old = before.by_name.get(node.name)
        for key, body in node.subgraphs.items():
            if old and key in old.subgraphs:
                yield from _bodies(old.subgraphs[key], body)


def _origins(before: Graph, after: Graph) -> dict[str, tuple[str, ...]]:
    """A node without a name to go by belongs to the result that it rounds, or else to the first
    node that it serves."""
    own = {node.name for node in before.nodes}
    found: dict[str, str] = {}
    for node in after.nodes:
        stem = _SUFFIX.sub("", node.name, count=1)
        names = [node.name, f"{stem}_MatMul", stem, node.name.rpartition("_quant")[0]]
        names += [before.producers[n].name for n in node.writes if n in before.producers]
        if name := next((name for name in names if name in own), None):
            found[node.name] = name
        elif _rounds_a_result(node, after) and (maker := after.producers[node.inputs[0]].name):
            found |= {node.name: found[maker]} if maker in found else {}
    for node in reversed(after.nodes):
        users = (user.name for name in node.writes for user in after.consumers.get(name, []))
        if node.name not in found and (user := next(filter(found.__contains__, users), None)):
            found[node.name] = found[user]
    for node in after.nodes:
        makers = (after.producers[name].name for name in node.reads if name in after.producers)
        if node.name not in found and (maker := next(filter(found.__contains__, makers), "")):
            found[node.name] = found[maker]
    return {new: (old,) for new, old in found.items()}


def _rounds_a_result(node: Node, graph: Graph) -> bool:
    is_pair = node.op in ("QuantizeLinear", "DequantizeLinear")
    return is_pair and node.inputs[0] in graph.producers


def _counterparts(before: Graph, after: Graph) -> dict[str, str]:
    def are_alike(was: str, now: str) -> bool:
        dtypes = before.values[was].dtype, after.values[now].dtype
        return None in dtypes or dtypes[0] == dtypes[1] or all(map(is_float, dtypes))

    found = {n: n for n in after.values if n in before.values and are_alike(n, n)}
    pairs = [
        (old, new)
        for new in after.nodes
        if (old := before.by_name.get(new.name)) and old.op == new.op
    ]
    for old, new in pairs:
        results = zip(old.writes, new.writes, strict=False)
        found |= {now: was for was, now in results if are_alike(was, now)}
    for node in after.nodes:
        is_new_cast = Trait.CASTS in node.traits and node.name not in before.by_name
        if is_new_cast and node.inputs[0] in found and node.outputs[0] not in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    claimed = set(found.values())
    for old, new in pairs:  # such as the result of a Relu that a pair's range stands in for
        for was, now in zip(old.reads, new.reads, strict=False):
            is_adapted = now in after.producers and after.producers[now].traits & _ADAPTS
            if was not in claimed and is_adapted and are_alike(was, now):
                found.setdefault(now, was)
    return found


def lowered(before: Graph, after: Graph, has_pairs: bool) -> frozenset[str]:
    """The given nodes that a quantizer replaced or gave integers or, in QDQ, that read a pair."""

    def is_changed(old: Node, old_graph: Graph, graph: Graph) -> bool:
        if (new := after.by_name.get(old.name)) is None:
            return f"{old.name}_MatMul" not in after.by_name  # a Gemm that was only split
        for was, now in zip(old.reads, new.reads, strict=False):
            maker = graph.producers.get(now)
            if has_pairs and maker and maker.op == "DequantizeLinear":
                return maker.name not in before.by_name
            if old_graph.values[was].dtype == "float32" and "int" in str(graph.values[now].dtype):
                return True
        return False

    return frozenset(
        old.name
        for old_graph, graph in _bodies(before, after)
        for old in old_graph.nodes
        if Trait.CONSTANT not in old.traits and is_changed(old, old_graph, graph)
    )
