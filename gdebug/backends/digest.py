"""A hash by which a saved session knows its model again."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gdebug.graph.model import Graph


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
