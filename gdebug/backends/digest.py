"""A hash by which a saved session knows its model again."""

import hashlib
from collections.abc import Iterable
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
