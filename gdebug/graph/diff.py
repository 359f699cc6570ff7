"""What became of each node between the exported and the optimized graph."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gdebug.gc_pause import gc_paused
from gdebug.graph.lineage import is_same_work
from gdebug.graph.model import Graph, Node
from gdebug.graph.rewrites import Rewrite
from gdebug.tables import Result, Row, Table, counted

_STATES = ("kept", "changed", "added", "removed")


@dataclass(frozen=True, repr=False)
class Diff(Result):
    """Node names. `removed` are the left graph's, and the other three share out the right's.

    The four lists hold top-level nodes; `left` and `right` give the state of nodes at any depth.
    """

    kept: tuple[str, ...]
    changed: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    left: Mapping[str, str]
    right: Mapping[str, str]
    _ops: Mapping[str, Sequence[tuple[str, str]]] = field(compare=False)
    _explain: Callable[[], tuple[Sequence[Rewrite], str]] = field(
        default=lambda: ((), ""), compare=False
    )
    """The rewrites, and why their passes are not all known."""

    @property
    def rewrites(self) -> Sequence[Rewrite]:
        """One for each kind of rewrite, at any depth. The first use waits for attribution."""
        return self._explain()[0]

    def _tables(self) -> tuple[Table, Table]:
        (rewrites, problem), by_op = self._explain(), self.table()
        total = f"{len(self.left):,} → {counted(len(self.right), 'node')}"
        if len(self.left) > len(self.kept) + len(self.changed) + len(self.removed):
            total += ", with those in bodies"
        summary = Table(
            by_op.title,
            ("nodes", "rewrite"),
            [Row((rewrite.nodes, str(rewrite))) for rewrite in rewrites],
            {"nodes": lambda n: f"{n:+,}".replace("-", "−") if n else "±0"},
            [total, f"Not all passes are known: {problem}"] if problem else [total],
        )
        return summary, replace(by_op, title="By op")

    def __repr__(self) -> str:
        summary, by_op = self._tables()
        return f"{summary}\n\n{by_op!r}"

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._tables())

    def table(self) -> Table:
        rows = []
        for op, nodes in sorted(self._ops.items()):
            counts = Counter(state for _, state in nodes)
            details = [
                Row((name, *(1 if state == column else None for column in _STATES)))
                for name, state in nodes
                if state != "kept" and len(nodes) - counts["kept"] <= 3
            ]
            rows.append(Row((op, *(counts[state] or None for state in _STATES)), details))
        title = ", ".join(f"{len(getattr(self, state)):,} {state}" for state in _STATES)
        return Table(title, ("op", *_STATES), rows)

    def to_dict(self) -> dict[str, Any]:
        return {state: list(getattr(self, state)) for state in _STATES}


@gc_paused()
def diff(exported: Graph, optimized: Graph, pairs: Mapping[str, str] | None = None) -> Diff:
    """Nodes are the same node if `pairs` (right → left) says so or, without it, their names do."""
    left = dict.fromkeys(exported.by_name, "removed")
    right = dict.fromkeys(optimized.by_name, "added")

    def visit(before: Graph, after: Graph) -> bool:
        for node in after.nodes:
            old = exported.by_name.get(node.name if pairs is None else pairs.get(node.name, ""))
            if old is None or old.op != node.op or set(old.origins).isdisjoint(node.origins):
                continue
            bodies = [
                key in old.subgraphs and visit(old.subgraphs[key], body)
                for key, body in node.subgraphs.items()
            ]
            same = all(bodies) and _is_kept(old, node, before, after)
            left[old.name] = right[node.name] = "kept" if same else "changed"
        return len(before.nodes) == len(after.nodes) and all(
            right[node.name] == "kept" for node in after.nodes
        )

    visit(exported, optimized)
    listed = [(node, right[node.name]) for node in optimized.nodes]
    listed += [(node, "removed") for node in exported.nodes if left[node.name] == "removed"]
    ops: dict[str, list[tuple[str, str]]] = {}
    names: dict[str, list[str]] = {state: [] for state in _STATES}
    for node, state in listed:
        ops.setdefault(node.op, []).append((node.name, state))
        names[state].append(node.name)
    kept, changed, added, removed = map(tuple, names.values())
    return Diff(kept, changed, added, removed, left, right, ops)


def _is_kept(old: Node, new: Node, before: Graph, after: Graph) -> bool:
    return new.origins == old.origins and is_same_work(old, new, before, after)
