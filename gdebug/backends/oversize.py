"""Refusing a graph that has a value over the limit, before it is computed."""

from collections.abc import Iterable

from gdebug.errors import OptimizerError, RunError
from gdebug.graph.model import Graph
from gdebug.limits import Limits, how_to_raise, over


def check_values(graph: Graph, limits: Limits) -> None:
    """Before a run. A model that is too large to run still draws, and its memory is planned."""
    if refusal := _too_large(graph, graph.producers, limits):
        raise RunError(refusal)


def check_folding(graph: Graph, limits: Limits) -> None:
    """Before optimizing, which computes what depends only on constants."""
    if refusal := _too_large(graph, filter(graph.constants.__contains__, graph.producers), limits):
        raise OptimizerError(refusal)


def _too_large(graph: Graph, names: Iterable[str], limits: Limits) -> str | None:
    """Bodies are left out: a branch may never be taken."""
    for name in names:
        value = graph.values[name]
        if (nbytes := value.nbytes or 0) > limits.value_bytes and not value.alias_of:
            return (
                f'The node "{graph.producers[name].name}" would make "{name}" of shape '
                f"{list(value.sizes or ())}, which takes {over(nbytes, limits.value_bytes)}. "
                + how_to_raise("value_bytes")
            )
    return None
