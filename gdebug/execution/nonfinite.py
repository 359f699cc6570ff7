"""Telling the NaN or Inf that is a fault from those that a model holds on purpose."""

from collections.abc import Callable

from gdebug.graph.model import Graph, Node, Trait
from gdebug.tensors.summary import Nonfinite


def fresh_nonfinite(graph: Graph, node: Node, count: Callable[[str], Nonfinite]) -> str | None:
    """Why this node is the origin of a NaN or Inf, or None if it is not.

    Each kind counts apart, so a mask's -inf among the inputs does not excuse a NaN.
    """
    if Trait.FILLS in node.traits:
        return None
    for name in node.writes:
        made = count(name)
        if not any(made):
            continue
        fed = {read: count(read) for read in node.reads}
        carriers = [read for read, found in fed.items() if found.nan]
        if made.nan and not _is_guarded(graph, name):
            if not carriers:
                return f'"{name}" has {made.nan:,} NaN, and no input has any'
            if all(read not in graph.producers for read in carriers):
                return f'"{name}" has {made.nan:,} NaN, from "{carriers[0]}"'
        signs = any(found.positive for found in fed.values()), any(map(any, fed.values()))
        if made.positive and not signs[0]:
            return f'"{name}" has {made.positive:,} +Inf, and no input has any'
        if made.negative and not signs[1] and not _is_mask(graph, name):
            return f'"{name}" has {made.negative:,} -Inf, and its inputs are finite'
    return None


def _is_guarded(graph: Graph, name: str) -> bool:
    """Attention over a fully masked row gives NaN, which the next nodes look for and replace."""
    users = graph.consumers.get(name, [])
    tested = any(Trait.TESTS_NAN in user.traits for user in users)
    return tested and len(users) == 2 and name not in graph.outputs


def _is_mask(graph: Graph, name: str) -> bool:
    """Whether every path from this value ends in a softmax, which turns -inf into 0."""
    stack, seen = [name], {name}
    while stack:
        value = stack.pop()
        if value in graph.outputs or value not in graph.consumers:
            return False
        for user in graph.consumers[value]:
            if not user.traits & (Trait.SOFTMAX | Trait.MASKS):
                return False
            fresh = (
                [] if Trait.SOFTMAX in user.traits else [v for v in user.writes if v not in seen]
            )
            seen.update(fresh)
            stack += fresh
    return True
