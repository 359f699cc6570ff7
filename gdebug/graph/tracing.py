"""`session.breaks`, `session.guards`, and why two kernels were not fused."""

from typing import Any

from gdebug.errors import UsageError
from gdebug.graph.model import Break, Graph, GuardGroup, Node, Tracing
from gdebug.tables import Result, Row, Table, counted

BREAK, PYTHON = "graph break", "Python"
"""The ops of a break's own node, and of any other place where Python runs between two graphs."""
GRADIENT = "gradient of "
"""Before a tensor's name, it names a result of a compiled training step."""
NOT_FUSED = "not fused with "
"""It begins the name of an attribute, and an earlier node's name ends it."""
OWN_LOOPS = "loops not fused"
"""The attribute for those within one C++ function."""


def tracing_of(graph: Graph) -> Tracing:
    if graph.tracing is None:
        raise UsageError('Breaks, guards and kernels are torch.compile\'s: use target="compile".')
    return graph.tracing


class Breaks(Result, list[Break]):
    """A list, in the order in which they are met."""

    def table(self) -> Table:
        def row(found: Break) -> Row:
            skips = " The whole function runs uncompiled." * found.skips_frame
            source = found.source
            return Row((source and str(source), source and source.code, found.reason + skips))

        title = counted(len(self), "graph break")
        return Table(title, ("where", "line", "reason"), list(map(row, self)))

    def to_dict(self) -> dict[str, Any]:
        return {"breaks": list(map(_plain, self))}


class Guards(Result, list[GuardGroup]):
    """A list of groups. Those on the arguments are first."""

    def table(self) -> Table:
        rows = [Row((it.kind, it.count, it.text, it.source and str(it.source))) for it in self]
        total = counted(sum(group.count for group in self), "guard")
        title = f"{total} in {counted(len(self), 'group')}"
        return Table(title, ("kind", "count", "condition", "first from"), rows)

    def to_dict(self) -> dict[str, Any]:
        return {"guards": list(map(_plain, self))}


def _plain(item: Break | GuardGroup) -> dict[str, Any]:
    fields = {name: list(it) if isinstance(it, tuple) else it for name, it in vars(item).items()}
    return fields | {"source": item.source and item.source.to_dict()}


def why_not_fused(graph: Graph, first: Node | str, second: Node | str) -> str:
    pair = (graph.node(getattr(node, "name", str(node))) for node in (first, second))
    earlier, later = sorted(pair, key=graph.nodes.index)
    if reason := later.attributes.get(OWN_LOOPS if earlier is later else NOT_FUSED + earlier.name):
        return str(reason)
    between = graph.nodes[graph.nodes.index(earlier) : graph.nodes.index(later) + 1]
    if gap := next((node for node in between if node.op in (BREAK, PYTHON)), None):
        return f"They are in different graphs: Python runs between them, at {gap.name}."
    if earlier is later:
        return f"{later.name} is one loop, or one extern call."
    raise UsageError(
        f"{earlier.name} and {later.name} are no neighbours: neither reads the other's result, "
        "and other nodes run between them."
    )
