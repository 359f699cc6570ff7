"""Runs with every value stored in its stated type, as a float16 device would make them."""

from collections.abc import Callable, Sequence
from functools import cached_property

from gdebug.backend.capabilities import Capabilities, Inputs, Unavailable, require
from gdebug.backend.executor import Executor
from gdebug.backend.optimized import PRECISION, PrecisionLoss, StageInfo
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Graph
from gdebug.progress import report
from gdebug.tensors.deviation import Tolerance, worst_of
from gdebug.verdicts.criterion import LOSSY_LIMIT, Outputs
from gdebug.verdicts.float16.overflow import Overflow, first_overflow, has_float16, stepped_outputs
from gdebug.verdicts.float16.ranges import ValueRange, ranges
from gdebug.verdicts.scoring import Scoring, deviations
from gdebug.verdicts.stepwise.draws import fix_draws_by_origin
from gdebug.verdicts.tolerances import OutputTolerances

_NOTICEABLE = 0.01  # several times what float16's rounding gives a deep model


class TrueFloat16:
    def __init__(
        self,
        can: Capabilities,
        stages: Sequence[StageInfo],
        graph_after: Callable[[str], Graph],
        scoring: Scoring,
        tolerances: OutputTolerances,
    ) -> None:
        """`stages` are those that are on."""
        self._can, self._stages, self._graph_after = can, stages, graph_after
        self._scoring, self._tolerances, self._graph = scoring, tolerances, scoring.graph
        self._converts = any(s.name == PRECISION and s.loses is PrecisionLoss.FLOAT for s in stages)
        self._last_stepped: tuple[Graph, Inputs, Outputs] | None = None
        self._draws_alike = False
        """Whether that run had the exported graph's draws."""

    @cached_property
    def _half_graphs(self) -> list[Graph]:
        """Those that state float16 values, as they are before a runtime can widen them."""
        narrowing = [s for s in self._stages if s.loses is PrecisionLoss.FLOAT or s.has_float16]
        graphs = [self._graph, *(self._graph_after(stage.name) for stage in narrowing[-1:])]
        return [graph for graph in graphs if has_float16(graph) and not graph.training]

    def _seeded(self, graph: Graph, inputs: Inputs) -> tuple[Executor, bool]:
        """An executor, and whether it makes the exported graph's draws."""
        executor = require(self._can.step)(graph, inputs)
        is_seeded = fix_draws_by_origin(executor, graph.nodes, self._graph)
        return executor, is_seeded and self._converts  # PyTorch draws otherwise in float16

    def _stepped(self, graph: Graph, inputs: Inputs) -> Outputs:
        """With every value in its stated type. The last run is kept."""
        if self._last_stepped is None or self._last_stepped[:2] != (graph, inputs):
            report("Running with every value in its stated type")
            can, is_converted = self._can, self._converts and graph is not self._graph
            if is_converted and any(node.subgraphs for node in graph.nodes):  # a body is one step
                outputs, self._draws_alike = require(can.tune).run_rounded(graph, inputs), False
            else:
                executor, self._draws_alike = self._seeded(graph, inputs)
                outputs = stepped_outputs(graph, executor)
            self._last_stepped = graph, inputs, outputs
        return self._last_stepped[2]

    def outputs(
        self, inputs: Inputs, before: Outputs, actual: Outputs
    ) -> tuple[Outputs, tuple[ValueRange, ...]]:
        """Behind a converter: the outputs in true float16 if those are further off than the whole
        run's, and the values that do not fit."""
        names = [stage.name for stage in self._stages]
        if not self._converts:
            return actual, ()
        at, half = names.index(PRECISION), self._graph_after(PRECISION)
        wide = self._graph_after(names[at - 1]) if at else self._graph
        halves = [value for value in half.values.values() if value.dtype == "float16"]
        known = {name for value in halves for name in (value.name, value.origin) if name}
        among = {name for name, value in wide.values.items() if {name, value.origin} & known}
        try:
            found = ranges(wide, require(self._can.step)(wide, inputs), among).values()
            stepped = {
                **actual,
                **{n: d for n, d in self._stepped(half, inputs).items() if n in before},
            }
        except (OptimizerError, RunError):  # `overflow` says so
            return actual, ()

        def figure(outputs: Outputs) -> float:
            loose = dict.fromkeys(before, Tolerance(any_float=True))
            figures = self._scoring.figures(before, outputs, deviations(before, outputs, loose))
            return self._scoring.bounded(figures)

        return max(actual, stepped, key=figure), tuple(each for each in found if not each.fits)

    def overflow(
        self, inputs: Inputs, before: Outputs, actual: Outputs, limit: float | None
    ) -> Overflow | None:
        """One that the exported graph has already is no stage's fault."""
        if isinstance(self._can.step, Unavailable):
            return None
        for graph in self._half_graphs:
            is_staged = graph is not self._graph
            stepped = {n: d for n, d in self._stepped(graph, inputs).items() if n in before}
            hidden = self._scoring.relative(actual if is_staged else before, stepped)
            is_rounding = self._draws_alike or not random_values(graph)
            is_noticed = hidden > _NOTICEABLE
            place = first_overflow(graph, self._seeded(graph, inputs)[0]) if is_noticed else None
            if place or (hidden > LOSSY_LIMIT and is_rounding):
                found = deviations(before, stepped, self._tolerances.of(before, any_float=True))
                figures = self._scoring.figures(before, stepped, found)
                if limit is not None:
                    figure = self._scoring.bounded(figures)
                    found = self._scoring.limited(before, found, figure, limit)
                is_fault = is_staged and worst_of(found)[1].verdict != "none"
                value, op = place or (None, None)
                return Overflow(value, op, figures[1], is_fault)
        return None
