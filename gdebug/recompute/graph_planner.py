"""Planning on the graph itself. A plan names the activations that are dropped and made again."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

from gdebug.backend.planner import Checkpointing, Curve, Occurrence, Pattern, Plan, Point
from gdebug.graph.model import Graph, Node
from gdebug.progress import holding, report
from gdebug.recompute.layers import Layers, find_layers, interior
from gdebug.recompute.plans import switched, undominated
from gdebug.recompute.problem import NEVER, adding_gradients, problem_of
from gdebug.recompute.search import Found, PlanSearch
from gdebug.recompute.timeline import Timeline

_LEAST_SHARE = 0.001  # of all savings; an option that saves less is not listed
_SMALL = 1 / 12  # of an activation; what it needs of that size, such as a mask, is just kept
_NAMES = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), "MatMul"),
    "convolution": "Conv",
    "to_copy": "Cast",
    "clone": "Copy",
    "lift_fresh_copy": "Constant",
}


def op_title(op: str) -> str:
    """`LayerNorm` for `native_layer_norm`."""
    op = re.sub(r"^_*(native_|safe_)?|(_legit\w*|_with_indices)$", "", op)
    if "attention" in op:
        return "Attention"
    return _NAMES.get(op) or "".join(word.capitalize() for word in op.split("_"))


def _pattern_id(graph: Graph, nodes: Sequence[Node]) -> str:
    """On the CPU a dropout is four ops, and they go by its name."""

    def is_mask(node: Node | None) -> bool:
        if node is None or node.op not in ("empty_strided", "bernoulli", "div"):
            return False
        if node.op == "empty_strided":
            return any(user.op == "bernoulli" for user in graph.consumers.get(node.outputs[0], []))
        return node.op == "bernoulli" or reads_mask(node)

    def reads_mask(node: Node) -> bool:
        return any(is_mask(graph.producers.get(name)) for name in node.inputs)

    titles: list[str] = []
    for node in nodes:
        is_dropout = is_mask(node) or (node.op == "mul" and reads_mask(node))
        if not (is_dropout and titles[-1:] == ["Dropout"]):
            titles.append("Dropout" if is_dropout else op_title(node.op))
    return "".join(f"{title}+" for title in titles)


class GraphPlanner:
    strategies = (0, 1)
    can_pick = is_quick = True

    def __init__(self, graph: Graph, formulas: Callable[[], Mapping[str, str]]) -> None:
        self._graph, self._find_formulas = graph, formulas
        self._problem = problem_of(graph)
        self._numbers = {name: at for at, name in enumerate(self._problem.names)}
        self._line = Timeline(self._problem)
        self._pricing, self._searching = threading.Lock(), threading.Lock()

    def _numbered(self, plan: Iterable[str]) -> list[int]:
        numbers = (self._numbers[name] for name in plan if name in self._numbers)
        return [at for at in numbers if self._problem.droppable[at]]

    def _named(self, numbers: Iterable[int]) -> Plan:
        return Plan(self._problem.names[at] for at in numbers)

    @cached_property
    def patterns(self) -> Sequence[Pattern]:
        problem, found = self._problem, dict[str, list[Occurrence]]()
        is_saved = [use != NEVER for use in problem.first_use]
        for step, made in enumerate(problem.made):
            heads = [at for at in made if is_saved[at] and problem.droppable[at]]
            if not heads:
                continue
            saved = sum(problem.size[at] for at in heads)
            steps, dropped, kept = [step], set(heads), set()
            for repeated in steps:
                for read in (at for at in problem.reads[repeated] if not is_saved[at]):
                    if not problem.droppable[read] or problem.size[read] <= _SMALL * saved:
                        kept.add(read)
                    elif read not in dropped:
                        dropped.add(read)
                        steps.append(problem.maker[read])
            nodes = [problem.nodes[at] for at in sorted(set(steps))]
            if sum(problem.size[at] for at in kept) < saved / 2:
                found.setdefault(_pattern_id(self._graph, nodes), []).append(
                    Occurrence(
                        problem.names[max(heads, key=problem.size.__getitem__)],
                        ".".join(nodes[-1].scope),
                        saved,
                        sum(node.flops for node in nodes),
                        self._named(dropped),
                        self._named(heads),
                    )
                )
        patterns = [Pattern(name, tuple(occurrences)) for name, occurrences in found.items()]
        savings = {pattern: sum(o.saved_bytes for o in pattern.occurrences) for pattern in patterns}
        least = _LEAST_SHARE * sum(savings.values())
        return sorted((p for p in patterns if savings[p] >= least), key=lambda p: -savings[p])

    @cached_property
    def formulas(self) -> Mapping[str, str]:
        return self._find_formulas()

    def formula(self, pattern: Pattern) -> str:
        """Terms with the same symbols are added up."""
        sums: dict[str, Fraction] = {}
        for name in sorted(name for o in pattern.occurrences for name in o.owns):
            known = self.formulas.get(name) or str(self._graph.values[name].nbytes)
            symbols, _, factor = known.rpartition(" × ")
            sums[symbols] = sums.get(symbols, Fraction()) + Fraction(factor)
        return " + ".join(f"{symbols} × {n}".removeprefix(" × ") for symbols, n in sums.items())

    def settled(self, plan: Plan) -> Plan:
        return self.price(plan).plan

    def price(self, plan: Plan) -> Point:
        with self._pricing:
            self._line.move_to(self._numbered(plan))
            return Point(self._line.peak, self._line.flops, self._named(self._line.plan()))

    def peak_change(self, plan: Plan, pattern: Pattern) -> int:
        on, off = (self.price(switched(plan, pattern.occurrences, count)) for count in (-1, 0))
        return on.peak_bytes - off.peak_bytes

    def curve(self, plan: Plan) -> Curve:
        nodes = self._problem.nodes
        with self._pricing:
            self._line.move_to(self._numbered(plan))
            held = self._line.curve.astype(int).tolist()
        return Curve(held, [n.name for n in nodes], sum(n.phase == "forward" for n in nodes))

    @cached_property
    def _layers(self) -> Layers:
        return find_layers(self._graph)

    def level(self, level: int) -> Plan:
        """Every option within each layer. In a model without layers, every option."""
        if not level:
            return Plan()
        if not self._layers:
            return Plan(name for p in self.patterns for o in p.occurrences for name in o.needs)
        return Plan(n for nodes in self._layers.values() for n in interior(self._graph, nodes))

    @cached_property
    def _search(self) -> PlanSearch:
        report("Searching for plans")
        return PlanSearch(self._problem, [self._numbered(self.level(1))])

    def _point(self, found: Found) -> Point:
        return Point(found.peak, found.flops, self._named(found.plan))

    def clusters(self, within_layers: bool) -> None:
        return None

    @cached_property
    def _accumulating(self) -> "GraphPlanner":
        return GraphPlanner(adding_gradients(self._graph), dict)

    def accumulating(self) -> "GraphPlanner":
        return self._accumulating

    def built_plans(self) -> Sequence[Plan]:
        return [Plan()]

    def frontier(self) -> Sequence[Point]:
        with holding(self._searching):
            return undominated([self._point(found) for found in self._search.trace()])

    def fit(self, budget: int) -> Point:
        with holding(self._searching):
            return self._point(self._search.fit(budget))

    @cached_property
    def _checkpointings(self) -> list[Checkpointing]:
        """`checkpoint` repeats a whole layer as soon as the backward pass needs any of it."""
        problem, first_use = self._problem, list(self._problem.first_use)
        insides = [self._numbered(interior(self._graph, nodes)) for nodes in self._layers.values()]
        for inside in insides:
            start = min((problem.first_use[at] for at in inside), default=NEVER)
            for at in (at for at in inside if first_use[at] != NEVER):
                first_use[at] = start
        line, found = Timeline(replace(problem, first_use=first_use)), []
        for count, inside in enumerate(insides, 1):
            line.accept(line.trial(dict.fromkeys(inside, True)))
            found.append(Checkpointing(tuple(self._layers)[:count], line.peak, line.flops))
        return found

    def checkpointing(self, peak: int = 0) -> Checkpointing | None:
        found = self._checkpointings
        return next((c for c in found if c.peak_bytes <= peak), found[-1] if found else None)
