"""A training step that computes some activations again in its backward pass."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gdebug.graph.model import Graph, Node

SUFFIX = "_recompute"
Renames = Mapping[str, Mapping[str, str]]
"""node → value → the copy that the node reads or writes in its place"""


def recomputed(graph: Graph, plan: Collection[str]) -> tuple[Graph, Renames]:
    """`plan` names the storage that is dropped after its last forward use.

    Each node is repeated at most once, just before the first backward node that needs it. The
    repeats before one backward node keep their forward order.
    """
    plan = set(plan) - (graph.training.pinned if graph.training else set())
    order = {node.name: at for at, node in enumerate(graph.nodes)}
    dropped = {
        name
        for name, base in graph.bases.items()
        if base in plan and graph.producers[name].phase == "forward"
    }
    values, nodes = dict(graph.values), []
    renames: dict[str, Mapping[str, str]] = {}

    def rewired(node: Node, name: str, writes: Collection[str] = ()) -> Node:
        names = {n: n + SUFFIX for n in (*dropped.intersection(node.reads + node.holds), *writes)}
        renames[name] = names
        groups: dict[str, Any] = {
            group: tuple(names.get(n, n) for n in getattr(node, group))
            for group in ("inputs", "captures", "holds", "outputs")
        }
        return replace(node, name=name, **groups)

    for node in graph.nodes:
        if node.phase == "forward" or dropped.isdisjoint(node.reads + node.holds):
            nodes.append(node)
            continue
        missing, queue = {}, list(node.reads + node.holds)
        for name in queue:
            maker = graph.producers[name] if name in dropped else None
            if maker and name + SUFFIX not in values and maker.name not in missing:
                missing[maker.name] = maker
                queue += maker.reads
        for maker in sorted(missing.values(), key=lambda maker: order[maker.name]):
            repeat = rewired(replace(maker, holds=()), maker.name + SUFFIX, maker.writes)
            nodes.append(replace(repeat, phase="recompute", forward=maker.name))
            for value in (graph.values[name] for name in maker.writes):
                alias = value.alias_of and renames[repeat.name].get(value.alias_of, value.alias_of)
                name = value.name + SUFFIX
                values[name] = replace(value, name=name, alias_of=alias, kind="activation")
        nodes.append(rewired(node, node.name))
    for node in (node for node in nodes if node.phase == "backward" and node.name in renames):
        for value in (values[name] for name in node.writes):
            if value.alias_of in renames[node.name]:
                values[value.name] = replace(value, alias_of=f"{value.alias_of}{SUFFIX}")
    return replace(graph, nodes=tuple(nodes), values=values), renames


def kept_for_backward(graph: Graph) -> list[str]:
    """The storage that the forward pass makes and the backward pass reads."""
    read = {graph.bases.get(name) for n in graph.nodes if n.phase != "forward" for name in n.reads}
    return [
        name
        for name, maker in graph.producers.items()
        if name in read and maker.phase == "forward" and not graph.values[name].is_constant
    ]
