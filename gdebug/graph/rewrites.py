"""A diff in a few lines: the nodes that were replaced together, counted by kind."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gdebug.gc_pause import gc_paused
from gdebug.graph.model import Graph, Node, Trait

_MOST_OPS_NAMED = 6
_ADAPTS = Trait.MOVES | Trait.CASTS | Trait.COPIES | Trait.CONSTANT


@dataclass(frozen=True)
class Replacement:
    """Exported nodes, and the optimized nodes that stand in their place. Either may be empty.

    In `after`, the nodes that only adapt a value come last."""

    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite:
    """The replacements that have the same ops and the same passes."""

    pattern: str
    """Such as `MatMul + Add → Gemm`."""
    passes: tuple[str, ...]
    """In the order in which they ran. Empty where no pass is known."""
    occurrences: tuple[Replacement, ...]

    @property
    def nodes(self) -> int:
        """The change in the number of nodes."""
        return sum(len(each.after) - len(each.before) for each in self.occurrences)

    def __str__(self) -> str:
        by = f", by {', '.join(self.passes)}" if self.passes else ""
        return f"{len(self.occurrences):,}× {self.pattern}{by}"


Patterns = Mapping[str, Sequence[Replacement]]


@gc_paused()
def find_patterns(
    exported: Graph, optimized: Graph, left: Mapping[str, str], right: Mapping[str, str]
) -> Patterns:
    """Every node whose state is not "kept" is in exactly one replacement."""
    patterns: dict[Hashable, tuple[str, list[Replacement]]] = {}
    for before, after in _connected(
        [node for node in exported.walk() if left[node.name] != "kept"],
        [node for node in optimized.walk() if right[node.name] != "kept"],
    ):
        after.sort(key=_adapts)
        key = tuple(sorted(n.op for n in before)), tuple(sorted(n.op for n in after))
        if key not in patterns:
            patterns[key] = _pattern(before, after), []
        names = (tuple(node.name for node in nodes) for nodes in (before, after))
        patterns[key][1].append(Replacement(*names))
    merged: dict[str, list[Replacement]] = {}
    for pattern, replacements in patterns.values():  # long ones may be cut to the same text
        merged.setdefault(pattern, []).extend(replacements)
    return merged


def summarize(
    patterns: Patterns, passes_of: Callable[[Replacement], tuple[str, ...]]
) -> list[Rewrite]:
    """What was replaced comes before what was only added or removed; each by the nodes involved."""
    kinds: dict[tuple[str, tuple[str, ...]], list[Replacement]] = {}
    for pattern, replacements in patterns.items():
        for each in replacements:
            kinds.setdefault((pattern, passes_of(each)), []).append(each)

    def rank(rewrite: Rewrite) -> tuple[bool, bool, int]:
        first = rewrite.occurrences[0]
        involved = sum(len(each.before) + len(each.after) for each in rewrite.occurrences)
        return not first.after, not first.before, -involved

    return sorted((Rewrite(*kind, tuple(found)) for kind, found in kinds.items()), key=rank)


def _connected(old: Sequence[Node], new: Sequence[Node]) -> Iterable[tuple[list[Node], list[Node]]]:
    """The nodes that lineage joins, in the exported graph's order."""
    joined = {node.name: node.name for node in old}

    def root(name: str) -> str:
        while joined[name] != name:
            joined[name] = name = joined[joined[name]]
        return name

    origins = [[name for name in node.origins if name in joined] for node in new]
    for names in origins:
        for name in names[1:]:
            joined[root(name)] = root(names[0])
    groups: dict[str | Node, tuple[list[Node], list[Node]]] = {}
    for node in old:
        groups.setdefault(root(node.name), ([], []))[0].append(node)
    for node, names in zip(new, origins, strict=True):
        groups.setdefault(root(names[0]) if names else node, ([], []))[1].append(node)
    return groups.values()


def _adapts(node: Node) -> bool:
    return bool(node.traits & _ADAPTS)


def _pattern(before: Sequence[Node], after: Sequence[Node]) -> str:
    if not before or not after:
        return f"{_ops(before or after)} {'removed' if before else 'added'}"
    was, now = _ops(before), _ops(after)
    return f"{was} changed" if was == now else f"{was} → {now}"


def _ops(nodes: Sequence[Node]) -> str:
    """`Gemm + 2 Reshape`: the ops that only adapt a value come last."""
    counts = Counter(node.op for node in sorted(nodes, key=_adapts))
    terms = [op if count == 1 else f"{count} {op}" for op, count in counts.items()]
    if len(terms) > _MOST_OPS_NAMED + 1:
        terms[_MOST_OPS_NAMED:] = [f"{sum(list(counts.values())[_MOST_OPS_NAMED:]):,} more"]
    return " + ".join(terms)
