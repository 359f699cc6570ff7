"""A hash by which a saved session knows its model again."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gdebug.graph.model import Graph, Node
from gdebug.graph.tracing import BREAK, PYTHON
from gdebug.tables import plain

_OF_THE_RUN = re.compile(r"0x[0-9a-f]+|\b(cpu|cuda|meta)(:\d+)?")
"""Addresses and devices."""
_FACTS = "runs as", "requires_grad", "schema"
"""Attributes that tell of a node, and are no arguments of it."""


def model_digest(ops: Iterable[Any], weights: Iterable[Iterable[Any]]) -> str:
    """Of what the nodes do, and of each weight, given as pieces of its bytes."""
    digest = hashlib.sha256(repr(list(ops)).encode())
    for pieces in weights:
        own = hashlib.sha256()
        for piece in pieces:
            own.update(piece)
        digest.update(own.digest())
    return digest.hexdigest()


def wiring(graph: Graph) -> list[Any]:
    """The same for other names of nodes, and for other sizes of the inputs."""
    numbers = {name: at for at, name in enumerate(graph.producers)}
    return [(node.op, [numbers.get(name) for name in node.inputs]) for node in graph.walk()]


def ends_digest(graph: Graph) -> str:
    """To append: which input or weight each node reads, and which values the graph gives."""
    return f"({hashlib.sha256(repr(_edges(graph, {})).encode()).hexdigest()[:16]})"


def _edges(graph: Graph, outer: Mapping[str, int]) -> list[Any]:
    weights = (name for name, value in graph.values.items() if value.kind == "weight")
    own = dict.fromkeys((*graph.inputs, *weights, *graph.producers))
    first = max(outer.values(), default=-1) + 1
    numbers = {**outer, **{name: at for at, name in enumerate(own, first)}}
    bodies = [
        _edges(body, {name: numbers[name] for name in node.captures if name in numbers})
        for node in graph.nodes
        for body in node.subgraphs.values()
    ]
    reads = (*(node.inputs for node in graph.nodes), graph.outputs)
    return [[[numbers.get(name) for name in names] for names in reads], bodies]


def is_same_model(saved: str, live: str) -> bool:
    """An older file may have no `ends_digest`."""
    return saved in (live, re.sub(r"\(\w+\)", "", live))


def first_with_other_constants(saved: Graph, live: Graph) -> str | None:
    """Of two graphs for the same inputs."""

    def constants(node: Node, graph: Graph) -> dict[int | str, str]:
        values = (graph.values.get(name) for name in node.inputs)
        small = {at: it.literal for at, it in enumerate(values) if it and it.kind == "constant"}
        stated = {**small, **plain(node.attributes)}.items()
        return {key: _OF_THE_RUN.sub("", str(item)) for key, item in stated if key not in _FACTS}

    is_wired_alike = wiring(saved) == wiring(live)
    for old, new in zip(saved.walk(), live.walk(), strict=True) if is_wired_alike else ():
        if new.op not in (BREAK, PYTHON) and constants(old, saved) != constants(new, live):
            return new.name
    return None
