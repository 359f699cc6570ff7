"""The parts of a graph that one provider runs, and a graph with each as a single node."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import groupby, takewhile
from operator import or_
from typing import Any, overload

from gdebug.graph.model import LIVE_ONLY, Graph, Node, Trait
from gdebug.tables import Result, Row, Table, counted, format_seconds

PARTITION = "Partition"
"""The op of a node that stands for several."""
NO_REASON = "the runtime gives no reason"
_INHERITED = Trait.RANDOM | Trait.QUANTIZES | Trait.MULTIPLIES | Trait.CONVOLVES
_ADAPTS = Trait.MOVES | Trait.CASTS | Trait.COPIES
_MOST_LISTED = 8

Timer = Callable[[], Mapping[str, float] | str]
"""The seconds of each partition, or why they cannot be had."""


@dataclass(frozen=True, repr=False)
class Partition:
    """Nodes that a provider compiles as one, or that it runs in a row."""

    name: str
    """Such as "openvino 2"."""
    provider: str
    nodes: tuple[str, ...]
    """The exported nodes that it computes."""
    steps: tuple[str, ...]
    """The nodes of the optimized graph that it is."""
    is_fallback: bool = False
    """It runs on the CPU, though another device was asked for."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """step → why it fell back, where the runtime says so"""
    _timer: Timer | None = field(default=None, metadata=LIVE_ONLY, compare=False)

    @property
    def reason(self) -> str | None:
        """Why it fell back, in the runtime's own words. None if it gave none."""
        return "; ".join(dict.fromkeys(self.reasons.values())) or None

    @property
    def seconds(self) -> float | None:
        """Its time in one run. The first use takes a profile. None if that cannot be had."""
        found = self._timer() if self._timer else ""
        return None if isinstance(found, str) else found.get(self.name)

    def __repr__(self) -> str:
        return f"<Partition {self.name}: {counted(len(self.nodes), 'node')}>"

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        names = ("name", "provider", "is_fallback", "reason", "seconds")
        lists = {"nodes": list(self.nodes), "steps": list(self.steps)}
        return {name: getattr(self, name) for name in names} | lists


@dataclass(frozen=True, repr=False)
class Partitions(Result, Sequence[Partition]):
    """In the order in which they run. A node that a pass folded or removed is in none."""

    device: str
    parts: tuple[Partition, ...]
    caveat: str = ""
    """A sentence, if the provider took nothing, or does not tell what it took."""
    note: str = ""
    """A sentence, if the place of some nodes is not certain."""
    _timer: Timer | None = field(default=None, metadata=LIVE_ONLY, compare=False)

    @overload
    def __getitem__(self, at: int) -> Partition: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Partition]: ...
    def __getitem__(self, at: int | slice) -> Partition | Sequence[Partition]:
        return self.parts[at]

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def fallbacks(self) -> dict[str, str]:
        """step → why it runs on the CPU"""
        fallen = (part for part in self if part.is_fallback)
        return {step: part.reasons.get(step, NO_REASON) for part in fallen for step in part.steps}

    def holding(self, step: str) -> Partition | None:
        """The one that has this node of the optimized graph."""
        return next((part for part in self if step in part.steps), None)

    def timed_by(self, timer: Timer) -> "Partitions":
        """The same, with `timer` as the source of their times."""
        return replace(self, parts=tuple(replace(p, _timer=timer) for p in self), _timer=timer)

    @property
    def headline(self) -> str:
        """How many nodes the provider took, and how many fell back."""
        own, fallen = ([p for p in self if p.is_fallback == kind] for kind in (False, True))
        counts = [len({name for p in parts for name in p.nodes}) for parts in (own, fallen)]
        text = f"{counted(counts[0], 'node')} on {self.device}, in {counted(len(own), 'partition')}"
        return text + (f"; {counts[1]:,} fell back to the CPU" if fallen else "")

    def table(self) -> Table:
        def row(part: Partition) -> Row:
            why = (part.reason or NO_REASON) if part.is_fallback else None
            listed = part.nodes[:_MOST_LISTED] if part.is_fallback else ()
            details = [Row((name, None, None, None, None)) for name in listed]
            return Row((part.name, part.provider, len(part.nodes), part.seconds, why), details)

        times = self._timer() if self._timer else ""
        untimed = f"Not timed: {times}" if times and isinstance(times, str) else ""
        return Table(
            self.headline,
            ("partition", "provider", "nodes", "seconds", "why"),
            list(map(row, self)),
            {"seconds": format_seconds},
            list(filter(None, (self.caveat, self.note, untimed))),
        )

    def to_dict(self) -> dict[str, Any]:
        parts = [part.to_dict() for part in self]
        return {
            "device": self.device,
            "partitions": parts,
            "caveat": self.caveat,
            "note": self.note,
        }


def in_a_row(
    graph: Graph,
    device: str,
    providers: Mapping[str, str],
    fallen: Collection[str],
    reasons: Mapping[str, str],
    handed: Graph | None = None,
) -> Partitions:
    """Of `graph`, in its order. `providers` are by device, and `fallen` nodes are on the CPU.
    `handed` is the graph before it was folded."""
    owners = _owners(graph, handed or graph)
    parts, counts = [], {"cpu": 0, device: 0}
    for nodes in runs_of(graph.nodes, lambda node: node.name in fallen):
        is_fallback = nodes[0].name in fallen
        where = "cpu" if is_fallback else device
        counts[where] += 1
        origins = [(name, node.name) for node in nodes for name in node.origins]
        own = [name for name, step in origins if owners[name] == step]
        parts.append(
            Partition(
                nodes[0].name if is_folded(nodes[0]) else f"{where} {counts[where]}",
                providers[where],
                tuple(dict.fromkeys(own or (name for name, _ in origins))),
                tuple(node.name for node in nodes),
                is_fallback,
                {n.name: reasons[n.name] for n in nodes if is_fallback and n.name in reasons},
            )
        )
    return Partitions(device, tuple(parts))


def runs_of(steps: Sequence[Node], has_fallen: Callable[[Node], bool]) -> list[list[Node]]:
    """Steps in a row on one side are one partition, unless the provider compiles each apart."""
    compiles = any(map(is_folded, steps))
    runs = groupby(steps, lambda step: None if has_fallen(step) else step.name * compiles)
    return [list(run) for _, run in runs]


def hiding_hint(graph: Graph) -> str:
    """For an error about something that the graph lacks."""
    hint = ' A partition hides what is inside it; run("exported") steps all nodes, on the CPU.'
    return hint * any(map(is_folded, graph.nodes))


def _owners(graph: Graph, handed: Graph) -> dict[str, str]:
    """exported node → the step that does its work, where a pass made several nodes of it"""
    ranked = [
        (inner.name != origin, bool(inner.traits & _ADAPTS), origin, step.name)
        for step in graph.nodes
        for inner in members(handed, step)
        for origin in inner.origins
    ]
    found = {origin: step.name for step in graph.nodes for origin in step.origins}
    return found | {origin: step for _, _, origin, step in sorted(ranked, reverse=True)}


def is_folded(node: Node) -> bool:
    return node.op == PARTITION and Trait.DELEGATED in node.traits


def members(handed: Graph, step: Node) -> list[Node]:
    """The nodes of the graph before folding that a step stands for, in that graph's order."""
    if not is_folded(step):
        return [handed.by_name[step.name]]
    found, waiting, ends = set(), list(step.writes), set(step.reads)
    while waiting:
        node = handed.producers.get(name := waiting.pop())
        if node is not None and name not in ends and node.name not in found:
            found.add(node.name)
            waiting += node.reads
    return [node for node in handed.nodes if node.name in found]


def as_one(graph: Graph, nodes: Sequence[Node], name: str, provider: str) -> Node:
    """Its weights are compiled into it, so they are not among its inputs."""
    inside = {node.name for node in nodes}
    made = dict.fromkeys(value for node in nodes for value in node.writes)
    read = dict.fromkeys(v for node in nodes for v in node.reads if v not in made)

    def leaves(value: str) -> bool:
        users = graph.consumers.get(value, ())
        return value in graph.outputs or any(user.name not in inside for user in users)

    def is_dead(node: Node) -> bool:
        return not any(v in graph.consumers or v in graph.outputs for v in node.writes)

    ends = [v for node in nodes for v in node.writes if leaves(v) or is_dead(node)]
    levels = zip(*(node.scope for node in nodes), strict=False)
    return Node(
        name,
        PARTITION,
        tuple(v for v in read if v in graph.producers or v in graph.inputs),
        tuple(ends),
        attributes={"provider": provider, "nodes": len(nodes)},
        scope=tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)),
        origins=tuple(dict.fromkeys(origin for node in nodes for origin in node.origins)),
        traits=reduce(or_, (node.traits & _INHERITED for node in nodes), Trait.DELEGATED),
        signature=(PARTITION, name),
    )


def with_steps(handed: Graph, steps: Sequence[Node]) -> Graph:
    """The graph with these nodes for its own, and without the values that stay inside them."""
    made = {name: node for node in steps for name in node.writes}
    values = {
        name: replace(value, alias_of=None) if name in made else value
        for name, value in handed.values.items()
        if name in made or name not in handed.producers
    }
    return replace(handed, nodes=tuple(steps), values=values)


def laid_open(graph: Graph, handed: Graph, step: Node) -> Graph:
    """`graph`, in which this partition also gives each inner value that the export has."""

    def shown() -> Iterator[str]:
        yield from step.writes
        for name in (name for node in members(handed, step) for name in node.writes):
            if handed.values[name].origin and name not in handed.constants:
                yield name

    opened = replace(step, outputs=tuple(dict.fromkeys(shown())))
    steps = [opened if node is step else node for node in graph.nodes]
    return replace(with_steps(handed, steps), program=graph.program)
