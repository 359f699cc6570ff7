"""Which nodes of an earlier graph each node of a later graph came from.

A value that both graphs have is an anchor. What a new node replaced is the region of the earlier
graph between the anchors around it. A node with no such region gets no origins.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse

from gdebug.gc_pause import gc_paused
from gdebug.graph.drafts import changed
from gdebug.graph.model import Graph, Node, Provenance, Trait

_LARGEST_GROUP = 24
"""More unanchored nodes than this in one piece are too many to tell apart."""


@dataclass(frozen=True)
class Evidence:
    """What is known beyond the names. Each key is of the later graph."""

    counterparts: Mapping[str, str] = field(default_factory=dict)
    """value → the earlier value that holds the same numbers"""
    pairs: Mapping[str, str] = field(default_factory=dict)
    """node → the earlier node that it is"""
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """node → the earlier nodes that a rewrite was seen to make it from"""
    trust_names: bool = True


@gc_paused()
def link(
    before: Graph, after: Graph, evidence: Evidence, provenance: Provenance | None = None
) -> Graph:
    """`after` with origins, scopes and source lines, which it inherits through `before`."""
    return _link(before, after, evidence, provenance or Provenance(), before)


def main_origin(node: Node, origins: Sequence[Node]) -> Node:
    """The origin that stands for a node: the one that its op is named after, else the last."""
    main, longest = origins[-1], 0
    for origin in origins:
        if origin.op in node.op and len(origin.op) >= longest:
            main, longest = origin, len(origin.op)
    return main


def _link(
    before: Graph, after: Graph, evidence: Evidence, provenance: Provenance, root: Graph
) -> Graph:
    counterparts = _counterparts(before, after, evidence)
    found = _Tracer(before, after, evidence, counterparts).origins()
    nodes = []
    for node in after.nodes:
        origins = list(map(root.by_name.__getitem__, found[node.name]))
        main = main_origin(node, origins) if origins else None
        bodies = node.subgraphs and {
            key: _link(_body_of(main, key), body, evidence, provenance, root)
            for key, body in node.subgraphs.items()
        }
        source = main.source if main else None
        exported: list[str] = []
        for origin in origins:
            source = source or origin.source
            exported += origin.origins
        nodes.append(
            changed(
                node,
                origins=tuple(dict.fromkeys(exported)),
                scope=main.scope if main and evidence.trust_names else _own_scope(node, main),
                source=source or node.source,
                subgraphs=bodies,
                provenance=provenance,
            )
        )
    values = dict(after.values)
    for name, value in after.values.items():
        inherited = before.values[counterparts[name]].origin if name in counterparts else None
        if value.origin != inherited:
            values[name] = changed(value, origin=inherited)
    return replace(after, nodes=tuple(nodes), values=values)


def _own_scope(node: Node, main: Node | None) -> tuple[str, ...]:
    return main.scope if main and main.scope else node.scope


def _body_of(node: Node | None, key: str) -> Graph:
    return node.subgraphs[key] if node and key in node.subgraphs else Graph((), {}, (), ())


def _counterparts(before: Graph, after: Graph, evidence: Evidence) -> dict[str, str]:
    found = {name: name for name in after.values if evidence.trust_names and name in before.values}
    for name, new in after.producers.items() if evidence.origins else ():
        # A rewrite may give a new value the name of one that it removed elsewhere.
        old, recorded = before.producers.get(name), evidence.origins.get(new.name)
        if recorded and old and old.name not in recorded and name not in after.output_set:
            found.pop(name, None)
    stated = evidence.counterparts.items()
    return found | {new: old for new, old in stated if new in after.values and old in before.values}


def is_same_work(old: Node, new: Node, before: Graph, after: Graph) -> bool:
    """Whether two nodes do the same thing, though an input may now come from elsewhere."""
    is_wired_alike = old.inputs == new.inputs and old.captures == new.captures
    if old.signature != new.signature or not (is_wired_alike or len(old.reads) == len(new.reads)):
        return False
    shared = () if is_wired_alike else set(old.inputs).intersection(new.inputs)
    for old_name, new_name in zip(old.inputs, new.inputs, strict=False):
        if old_name != new_name and old_name in shared and new_name in shared:
            return False  # they have changed places
        was, now = before.values.get(old_name), after.values.get(new_name)
        if was is None or now is None:
            continue
        if was.dtype and now.dtype and was.dtype != now.dtype:
            return False
        if was.sizes is not None and now.sizes is not None and was.sizes != now.sizes:
            return False
        if was.literal and now.literal and was.literal != now.literal:
            return False
    return True


class _Tracer:
    def __init__(
        self, before: Graph, after: Graph, evidence: Evidence, counterparts: Mapping[str, str]
    ) -> None:
        self.before, self.after, self.recorded = before, after, evidence.origins
        self.order = {node.name: at for at, node in enumerate(before.nodes)}
        self.anchors = dict(counterparts)
        self.pairs: dict[str, Node] = {}
        for node in after.nodes:
            name = evidence.pairs.get(node.name, node.name if evidence.trust_names else "")
            if name in self.order and before.by_name[name].op in node.op:
                self.pairs[node.name] = old = before.by_name[name]
                for new_name, old_name in zip(node.writes, old.writes, strict=False):
                    self.anchors.setdefault(new_name, old_name)
        self.bounds = before.constants.union(self.anchors.values())
        """The values at which a region ends."""

    def origins(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, tuple[str, ...]] = {}
        rest = []
        for node in self.after.nodes:
            if node.name in self.recorded:
                found[node.name] = self.recorded[node.name]
            elif self._is_untouched(node):
                found[node.name] = (self.pairs[node.name].name,)
            else:
                rest.append(node)
        for group in self._groups(rest):
            region = self._region(group) if len(group) <= _LARGEST_GROUP else ()
            for node in group:
                paired = self.pairs.get(node.name)
                found[node.name] = region or ((paired.name,) if paired else ())
        self._place_adapters(found)
        return found

    def _is_untouched(self, node: Node) -> bool:
        old = self.pairs.get(node.name)
        return (
            old is not None
            and tuple(self.anchors.get(name) for name in node.writes)
            == old.writes[: len(node.writes)]
            and is_same_work(old, node, self.before, self.after)
        )

    def _groups(self, nodes: Sequence[Node]) -> Iterable[list[Node]]:
        """Nodes that are joined by values without an anchor: one rewrite made them together."""
        waiting = {node.name: node for node in nodes}
        while waiting:
            group = [waiting.popitem()[1]]
            for node in group:
                for name in node.reads + node.outputs:
                    if name in self.anchors or not (maker := self.after.producers.get(name)):
                        continue
                    users = self.after.consumers.get(name, [])
                    if len(users) == 1:  # a shared helper would merge unrelated rewrites
                        joined = (maker.name, users[0].name)
                        group += [waiting.pop(other) for other in joined if other in waiting]
            yield group

    def _region(self, group: Sequence[Node]) -> tuple[str, ...]:
        ends = {self.anchors[n] for node in group for n in node.outputs if n in self.anchors}
        reads = [name for node in group for name in node.reads]
        starts = {self.anchors[name] for name in reads if name in self.anchors}
        reached: dict[str, Node] = {}
        stack = list(ends)
        while stack:
            node = self.before.producers.get(stack.pop())
            if node is None or node.name in reached:
                continue
            reached[node.name] = node
            stack += filterfalse(self.bounds.__contains__, node.reads)
        ordered = [reached[name] for name in sorted(reached, key=self.order.__getitem__)]
        # What does not follow from the group's inputs was removed for another reason.
        fed, region = set(starts), []
        for node in ordered:
            if not fed.isdisjoint(node.reads):
                fed.update(node.outputs)
                region.append(node)
        if len(region) == len(ordered):
            return tuple([node.name for node in region])
        made = {name for node in group for name in node.writes}
        whole = ends <= fed and all(
            name in self.anchors or name in self.after.constants or name in made for name in reads
        )
        return tuple(node.name for node in (region if whole and region else ordered))

    def _place_adapters(self, found: dict[str, tuple[str, ...]]) -> None:
        """A new node that only prepares a value belongs to the first node that it serves. One
        that serves a single rewrite, as within an op that was spelled out, belongs to that."""
        adapts = Trait.MOVES | Trait.CASTS | Trait.COPIES | Trait.QUANTIZES | Trait.DEQUANTIZES
        for node in reversed(self.after.nodes):
            if found[node.name]:
                continue
            served = [found[u.name] for n in node.writes for u in self.after.consumers.get(n, [])]
            is_inner = len(set(served)) == 1 and self.anchors.keys().isdisjoint(node.writes)
            if is_inner or node.traits & adapts or self.after.constants.issuperset(node.writes):
                found[node.name] = next(filter(None, served), ())
