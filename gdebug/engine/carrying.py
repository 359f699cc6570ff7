"""Taking a breakpoint from one graph to another."""

from dataclasses import dataclass, replace

from gdebug.execution.breakpoints import Breakpoint, in_scope
from gdebug.graph.model import Graph


@dataclass(frozen=True)
class Carried:
    asked: Breakpoint
    """As it was set, so that switching back restores it."""
    origins: tuple[str, ...] = ()
    """Those of its node, in the graph that it was set in."""
    placed: Breakpoint | None = None
    """What it is in the present graph. None if that has no such node, op or scope."""

    @staticmethod
    def of(point: Breakpoint, graph: Graph) -> "Carried":
        node = graph.by_name.get(point.node or "")
        return Carried(point, node.origins if node else (), point)

    def __str__(self) -> str:
        return str(self.placed or self.asked)

    def into(self, graph: Graph) -> "Carried":
        point = self.asked
        node = point.node and self._heir(point.node, graph)
        has_place = (
            (point.node is None or node is not None)
            and (point.op is None or any(it.op == point.op for it in graph.walk()))
            and (point.scope is None or any(in_scope(it, point.scope) for it in graph.walk()))
        )
        return replace(self, placed=replace(point, node=node) if has_place else None)

    def _heir(self, name: str, graph: Graph) -> str | None:
        """A name that an optimizer made up may be another node's under other switches."""
        if (same := graph.by_name.get(name)) and not (
            self.origins and same.origins and set(self.origins).isdisjoint(same.origins)
        ):
            return name
        heirs = (
            node.name
            for origin in reversed(self.origins or (name,))
            for node in graph.walk()
            if origin in node.origins
        )
        return next(heirs, None)
