"""Comparing two graphs value by value.

Both are finished graphs, run one node at a time, so looking cannot undo a fusion. The left one
runs only as far as the right one needs, and a value is dropped once it has been compared.

In a quantized model a rounding can flip by one step, and what follows can magnify that without
bound. So there, a value that agrees is resynchronized: the right graph goes on from the left one's.

A random node runs on its own inputs with the seed of its twin, so a fault passes through it.
"""

import math
from dataclasses import replace
from typing import Any, Self

from gdebug.backend.capabilities import Inputs, Unavailable, require
from gdebug.backend.executor import Handle
from gdebug.backend.optimized import PrecisionLoss
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation, ancestors, converted
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.sizes import is_float
from gdebug.progress import report
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.verdicts.comparison import ComparedValue, Status
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.quantized import after_rounding
from gdebug.verdicts.stepwise.draws import TwinDraws, fix_draws_by_origin, random_twins
from gdebug.verdicts.tolerances import (
    CANCELLATION,
    ErrorModel,
    error_models,
    for_gradients,
    tolerance_for,
)


class Walk:
    """`rows` are by the right graph's names, `allowed` by the left one's.

    With `is_local`, even a value that differs is resynchronized, so each row has its own error.
    """

    def __init__(
        self,
        subject: Subject,
        right: Graph,
        inputs: Inputs,
        criterion: Criterion,
        resynchronizes: bool,
        is_local: bool = False,
    ) -> None:
        left, tf32 = subject.exported.graph, subject.exported.tf32()
        is_pair = any(stage.replaces_model for stage in subject.stages)
        self.criterion, self.is_rebuilt = criterion, is_pair or subject.loses is PrecisionLoss.ANY
        self.any_float = is_pair or subject.loses > PrecisionLoss.NONE
        needed = {node.name for node in ancestors(right, right.outputs)}
        self.nodes = [node for node in right.nodes if node.name in needed]
        self.counterparts = _counterparts(left, right, self.nodes, self.is_rebuilt)
        origins = () if criterion.is_elementwise else self.counterparts.values()
        self.terms = {origin: _terms(left, origin) for origin in origins}
        wanted = [
            n
            for origin in self.counterparts.values()
            for n in (origin, *self.terms.get(origin, ()))
        ]
        self._twins = random_twins(left, self.nodes, self.counterparts)
        self._is_traced = not isinstance(subject.can.compiler, Unavailable)
        self._random = set() if self._is_traced else random_values(left) & left.output_set
        own = [*self.counterparts, *right.outputs]
        for node, twin in () if self._is_traced else self._twins.items():
            wanted += twin.reads
            own += node.reads
        step = require(subject.can.step)
        self.left = Evaluation(left, step(left, inputs), wanted)
        self.right = Evaluation(right, step(right, inputs), own)
        self._draws = TwinDraws(self.left, self.right, self._is_close)
        self.resynchronizes, self.is_local = resynchronizes, is_local
        same = {
            n: o
            for n, o in self.counterparts.items()
            if self.resynchronizes and not right.values[n].layout
        }
        self.error_models = (
            error_models(left, tf32, set(same.values())),
            error_models(right, tf32, same),
        )
        self.rows: dict[str, ComparedValue] = {}
        self.allowed: dict[str, Tolerance] = {}
        self.gradients: dict[str, Any] = {}
        self.drawn: dict[str, tuple[Any, Any]] = {}
        """Each random output of the left graph, from both sides."""
        self.unaligned: set[str] = set()
        self.error: dict[str, float] = {}
        """By right value: its relative error, or that of the shared values before it."""
        self.cancelled: dict[str, float] = {}
        """By right value: the relative noise that a cancelling sum upstream left in it."""

    def output_rows(self) -> dict[str, ComparedValue]:
        """By the left graph's names."""
        rows = (self.rows[name] for name in self.right.graph.outputs if name in self.rows)
        return {row.name: row for row in rows if row.name in self.left.graph.output_set}

    def is_unaligned(self, output: str) -> bool:
        """Whether it depends on a draw that only one graph makes."""
        return any(self.counterparts.get(name) == output for name in self.unaligned)

    def run(self) -> Self:
        for at, node in enumerate(self.nodes):
            if at % 20 == 0:
                report(f"Comparing: node {at:,} of {len(self.nodes):,}")
            for name in node.reads:
                self._check(name, None)
            shared = [name for name in node.writes if name in self.counterparts]
            if not self._run(node):
                self.unaligned.update(node.writes)
            for carried in (self.error, self.cancelled):
                most = max((carried.get(name, 0.0) for name in node.reads), default=0.0)
                carried.update(dict.fromkeys(node.writes, most))
            for name in shared:
                self._check(name, node)
        for name in self.right.graph.outputs:
            self._check(name, None)
        self.allowed |= (wider := for_gradients(self.left.graph, self.allowed, self.gradients))
        for name, row in self.rows.items():
            is_small = row.name in wider and (row.absolute or 0) <= wider[row.name].atol
            if is_small and row.verdict == "values":
                self.rows[name] = replace(row, verdict="none", wrong=0, status="agrees", added=0.0)
        return self

    def _run(self, node: Node) -> bool:
        """Returns whether its results come from the same draws as the left graph's."""
        twin, is_fed_alike = self._twins.get(node), self.unaligned.isdisjoint(node.reads)
        if twin is None:
            fix_draws_by_origin(self.right.executor, [node], self.left.graph)  # it may then agree
            self.right.run(node)
            return is_fed_alike and Trait.RANDOM not in node.traits
        theirs = {name: self.left.peek(self.counterparts[name]) for name in node.writes}
        if self._is_traced:  # a compiler has a generator of its own, and whole runs judge it
            self.right.run(node, theirs)
            return True
        return self._draws.run(node, twin, theirs, is_fed_alike)

    def _is_close(self, expected: Handle, actual: Handle, name: str) -> bool:
        """Within the rounding of floats. The error of a quantizer is to be passed on."""
        model = self.error_models[1][name]
        allowed = tolerance_for(
            expected.dtype, ErrorModel(model.noise, model.depth), self.criterion
        )
        found = self.right.executor.deviation(expected, actual, replace(allowed, any_float=True))
        return found.verdict == "none"

    def _check(self, name: str, node: Node | None) -> None:
        if name in self.rows or name not in self.counterparts:
            return
        origin, executor = self.counterparts[name], self.right.executor
        terms = [self.left.take(term) for term in self.terms.get(origin, ())]
        expected, actual = self.left.take(origin), self.right.take(name)
        if layout := self.right.graph.values[name].layout:
            actual = executor.plain_layout(actual, layout, expected.shape)
        model = self.error_models[0][origin].coarser(self.error_models[1][name])
        tolerance = replace(
            tolerance_for(expected.dtype, model, self.criterion),
            any_float=self.any_float or name != origin,
        )
        if is_float(expected.dtype) and (noise := self.cancelled.get(name)):
            tolerance = replace(tolerance, of_typical=tolerance.of_typical + 16 * noise)
        found = executor.deviation(expected, actual, tolerance)
        if found.verdict == "values" and terms:
            tolerance = self._with_cancellation(tolerance, terms, model)
            found = executor.deviation(expected, actual, tolerance)
            if found.verdict == "none":
                self.cancelled[name] = min(found.relative or 0.0, 1.0)
        status: Status = "agrees" if found.verdict == "none" else "no effect"
        if status == "agrees" and not self._is_traced:
            self.unaligned.discard(name)
        if node in self._twins and status == "agrees":
            status = "aligned"
        elif (name in self.unaligned and found.verdict not in ("shape", "dtype")) or (
            # The runtime's own stand-in for a value may be stored in a type of its own.
            name != origin and not self.is_rebuilt and found.verdict in ("shape", "dtype")
        ):
            status, found = "not comparable", Deviation("none", found.expected, found.actual)
        relative = found.relative if found.relative and math.isfinite(found.relative) else 0.0
        own = self.left.graph.producers.get(origin) if self.any_float else None
        self.rows[name] = ComparedValue(
            **vars(found),
            name=origin,
            node=node.name if node else None,
            scope=".".join(scoped.scope) if (scoped := own or node) else "",
            exported_node=own.name if own else None,
            status=status,
            added=max(0.0, relative - self.error.get(name, 0.0)),
        )
        self.error[name], self.allowed[origin] = relative, tolerance
        is_close = status == "agrees" or (
            self.is_local and found.verdict in ("values", "nonfinite")
        )
        if origin in self._random and name in self.right.graph.output_set:
            self.drawn[origin] = executor.fetch(expected), executor.fetch(actual)
        if self.left.graph.training and origin in self.left.graph.output_set:
            self.gradients[origin] = executor.fetch(expected)
        if self.resynchronizes and is_close and not layout:
            self.right.replace(name, converted(executor, expected, actual.dtype))
            self.error[name] = 0.0

    def _with_cancellation(
        self, tolerance: Tolerance, terms: list[Handle], model: ErrorModel
    ) -> Tolerance:
        """Where large terms cancel, the result keeps their rounding error, not its own."""
        summaries = map(self.left.executor.summary, terms)
        sizes = [math.hypot(summary.mean or 0, summary.std or 0) for summary in summaries]
        size = max((size for size in sizes if size < 1e4 * (min(sizes) or math.inf)), default=0.0)
        return replace(tolerance, atol=tolerance.atol + CANCELLATION * model.noise * size)


def _counterparts(left: Graph, right: Graph, nodes: list[Node], is_rebuilt: bool) -> dict[str, str]:
    """right value → left value"""
    used = [*(name for node in nodes for name in node.reads + node.writes), *right.outputs]
    found = {
        name: origin
        for name in used
        if (origin := right.values[name].origin) is not None
        and (origin in left.output_set or _is_computed(left, origin))
        # A shape that was folded to a constant may now be spelled with 0 and -1.
        and (name in right.producers or origin in left.constants or origin in left.output_set)
    }
    # The rounding of a result belongs to the op that gave it, and not to the next one.
    for name, origin in list(found.items()) if is_rebuilt else ():
        rounded = after_rounding(right, name)
        if rounded != name and found.get(rounded, origin) == origin:
            found[rounded] = found.pop(name)
    return found


def _is_computed(graph: Graph, name: str) -> bool:
    return name in graph.producers and Trait.CONSTANT not in graph.producers[name].traits


def _terms(graph: Graph, name: str) -> tuple[str, ...]:
    node = graph.producers.get(name)
    dtype = graph.values[name].dtype
    if node is None or Trait.SUMS not in node.traits or not is_float(dtype or "float"):
        return ()
    return tuple(read for read in node.reads if graph.values[read].dtype == dtype)
