"""Planning with a runtime's own memory optimizer. A price is read off the graph it builds."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

from gdebug.backend.planner import Checkpointing, Cluster, Curve, Occurrence, Pattern, Plan, Point
from gdebug.graph.model import Graph
from gdebug.memory.buffers import live_bytes
from gdebug.memory.liveness import liveness
from gdebug.progress import report
from gdebug.recompute.plans import undominated

WITHIN_LAYERS = "within layers"
"""In a runtime's plan: its clusters end at the bounds of each layer."""


def _entry(cluster: Cluster) -> str:
    return f"{cluster.id}:{cluster.strategy}"


class RuntimePlanner:
    strategies: Sequence[int] = (0, 1, 2)
    can_pick = False
    formulas: Mapping[str, str] = MappingProxyType({})

    def __init__(
        self, clusters: Callable[[bool], Sequence[Cluster]], graph: Callable[[Plan], Graph]
    ) -> None:
        self._clusters, self._graph = clusters, graph
        self._known: dict[Plan, tuple[Point, Curve]] = {}

    @cached_property
    def _offered(self) -> Sequence[Cluster]:
        return self._clusters(False)

    @cached_property
    def _within_layers(self) -> Sequence[Cluster]:
        return self._clusters(True)

    def clusters(self, within_layers: bool) -> Sequence[Cluster]:
        """Asked once: the runtime's stated savings can differ from one asking to the next."""
        return self._within_layers if within_layers else self._offered

    @property
    def is_quick(self) -> bool:
        return "_frontier" in vars(self)

    def settled(self, plan: Plan) -> Plan:
        entries = plan & set(map(_entry, self.clusters(WITHIN_LAYERS in plan)))
        return entries and entries | (plan & {WITHIN_LAYERS})

    def _figures(self, plan: Plan) -> tuple[Point, Curve]:
        plan = self.settled(plan)
        if plan not in self._known:
            report(f"Building and running plan {len(self._known) + 1}")
            graph = self._graph(plan)
            sizes = {name: value.nbytes for name, value in graph.values.items()}
            held = live_bytes(liveness(graph, sizes).buffers, len(graph.nodes))
            flops = sum(node.flops for node in graph.nodes if node.phase == "recompute")
            later = (at for at, node in enumerate(graph.nodes) if node.phase != "forward")
            turn = next(later, len(graph.nodes) - 1)
            curve = Curve(held, [node.name for node in graph.nodes], turn)
            self._known[plan] = Point(max(held), flops, plan), curve
        return self._known[plan]

    @cached_property
    def patterns(self) -> Sequence[Pattern]:
        found = []
        for cluster in self._offered:
            plan, totals = Plan({_entry(cluster)}), (cluster.saved_bytes, cluster.flops)
            shares = (
                [total // cluster.count + (total % cluster.count > n) for total in totals]
                for n in range(cluster.count)
            )
            occurrences = tuple(
                Occurrence(_entry(cluster), "", a, b, plan, plan) for a, b in shares
            )
            found.append(Pattern(cluster.id, occurrences, cluster.strategy, cluster.stated_bytes))
        return sorted(found, key=lambda p: -sum(o.saved_bytes for o in p.occurrences))

    def formula(self, pattern: Pattern) -> str:
        return next(c.formula for c in self._offered if _entry(c) == pattern.occurrences[0].name)

    def price(self, plan: Plan) -> Point:
        return self._figures(plan)[0]

    def peak_change(self, plan: Plan, pattern: Pattern) -> int:
        """Of the option alone: each other combination would take a build and a run."""
        alone = self.price(pattern.occurrences[0].needs)
        return alone.peak_bytes - self.price(Plan()).peak_bytes

    def curve(self, plan: Plan) -> Curve:
        return self._figures(plan)[1]

    def level(self, level: int) -> Plan:
        if not level:
            return Plan()
        return Plan(
            {WITHIN_LAYERS, *(_entry(c) for c in self._within_layers if c.strategy <= level)}
        )

    @cached_property
    def _frontier(self) -> Sequence[Point]:
        """Options are added while they lower the peak, and taken from all while it holds."""
        singles = sorted(
            (self.price(pattern.occurrences[0].needs) for pattern in self.patterns),
            key=lambda point: point.peak_bytes,
        )
        growing = self.price(Plan())
        shrinking = self.price(Plan().union(*(single.plan for single in singles)))
        for best, worst in zip(singles, reversed(singles), strict=True):
            more, fewer = (
                self.price(growing.plan | best.plan),
                self.price(shrinking.plan - worst.plan),
            )
            growing = more if more.peak_bytes < growing.peak_bytes else growing
            shrinking = fewer if fewer.peak_bytes <= shrinking.peak_bytes else shrinking
        for level in self.strategies:
            self.price(self.level(level))
        return undominated([point for point, _ in self._known.values()])

    def accumulating(self) -> None:
        return None

    def built_plans(self) -> Sequence[Plan]:
        return list(self._known)

    def frontier(self) -> Sequence[Point]:
        return self._frontier

    def fit(self, budget: int) -> Point:
        return next((p for p in self._frontier if p.peak_bytes <= budget), self._frontier[-1])

    def checkpointing(self, peak: int = 0) -> Checkpointing | None:
        return None
