"""Conditions that stop a run after a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import LIVE_ONLY, Graph, Node
from gdebug.graph.partitions import hiding_hint


@dataclass(frozen=True)
class Breakpoint:
    """It is hit when all of the conditions that it has hold."""

    node: str | None = None
    op: str | None = None
    scope: str | None = None
    nonfinite: bool = False
    when: Callable[[Any], object] | None = field(default=None, metadata=LIVE_ONLY)

    def __str__(self) -> str:
        parts = [
            f"{what} {getattr(self, what)}"
            for what in ("node", "op", "scope")
            if getattr(self, what)
        ]
        parts += ["first NaN or Inf"] * self.nonfinite + ["a Python condition"] * bool(self.when)
        return " and ".join(parts)

    def covers(self, node: Node) -> bool:
        return (
            self.node in (None, node.name)
            and self.op in (None, node.op)
            and (self.scope is None or in_scope(node, self.scope))
        )

    @property
    def is_scope_only(self) -> bool:
        """Such a breakpoint stops as the run enters the scope, not at each node in it."""
        return self == Breakpoint(scope=self.scope)


def in_scope(node: Node, scope: str) -> bool:
    return f".{scope}." in f".{'.'.join(node.scope)}."


def find_node(graph: Graph, node: Node | str) -> Node:
    """The node of that name, or else the one that an exported node of that name became."""
    name = node.name if isinstance(node, Node) else node
    heirs = (other for other in graph.walk() if name in other.origins)
    return graph.by_name.get(name) or next(heirs, None) or graph.node(name)


def find_scope(graph: Graph, scope: str | Sequence[str]) -> str:
    text = (scope if isinstance(scope, str) else ".".join(scope)).replace("/", ".").strip(".")
    if not any(in_scope(node, text) for node in graph.walk()):
        known = {
            ".".join(n.scope[:end]) for n in graph.walk() for end in range(1, len(n.scope) + 1)
        }
        raise UsageError(f'There is no scope "{text}".' + suggestion(text, sorted(known)))
    return text


def find_op(graph: Graph, op: str) -> str:
    ops = sorted({node.op for node in graph.walk()})
    if op not in ops:
        raise UsageError(
            f'This graph has no "{op}" node.' + (hiding_hint(graph) or suggestion(op, ops))
        )
    return op
