"""Comparing two graphs value by value.

Both are finished graphs, run one node at a time, so looking cannot undo a fusion. The left one
runs only as far as the right one needs, and a value is dropped once it has been compared.

In a quantized model a rounding can flip by one step, and what follows can magnify that without
bound. So there, a value that agrees is resynchronized: the right graph goes on from the left one's.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gdebug.backend.executor import Handle
from gdebug.backend.optimized import PrecisionLoss
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.graph.model import Graph, Node, Trait
from gdebug.progress import report
from gdebug.tensors.arrays import numpy_dtype
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.verdicts.comparison import ComparedValue, Comparison, Status
from gdebug.verdicts.eager import check_export
from gdebug.verdicts.tolerances import (
    CANCELLATION,
    ErrorModel,
    Overrides,
    error_models,
    for_gradients,
    random_values,
    tolerance_for,
)


def is_quantized(graph: Graph) -> bool:
    return any(node.traits & (Trait.QUANTIZES | Trait.DEQUANTIZES) for node in graph.walk())


def resynchronizes(subject: Subject, overrides: Overrides) -> bool:
    is_lossy = subject.loses is PrecisionLoss.ANY
    return is_quantized(subject.exported.graph) and not is_lossy and not overrides


def compare(
    subject: Subject, right: Graph, overrides: Overrides, whole_run: Mapping[str, Any] | None = None
) -> Comparison:
    """`whole_run` holds the outputs of a run of this config, if one was made already."""
    left = subject.exported.graph
    walk = _Walk(subject, right, overrides, resynchronizes(subject, overrides))
    walk.run()
    if walk.is_lossy:  # a node's own share of the error shows only when its inputs are right
        alone = _Walk(subject, right, overrides, resynchronizes=True)
        alone.run()
        walk.rows = {n: replace(row, added=alone.rows[n].added) for n, row in walk.rows.items()}
    is_random = bool(random_values(left) or random_values(right))
    gradients = {}
    if not is_random:
        # One session for the whole graph packs weights and reuses memory, as production does.
        report("Running the whole model")
        whole_run = whole_run or subject.outputs()
        walk.check_whole_run(whole_run)
        if right.training and not left.training:
            gradients = {name: whole_run[value] for name, value in right.training.gradients.items()}
    export = check_export(subject, overrides, walk.outputs, gradients, walk.allowed)
    rows, first_bad = walk.judge()
    return Comparison(rows, first_bad, export, {name: walk.allowed[name] for name in walk.outputs})


class _Walk:
    def __init__(
        self, subject: Subject, right: Graph, overrides: Overrides, resynchronizes: bool
    ) -> None:
        left, tf32 = subject.exported.graph, subject.exported.tf32()
        self.overrides, self.is_lossy = overrides, subject.loses is PrecisionLoss.ANY
        self.any_float = subject.loses >= PrecisionLoss.FLOAT
        needed = {node.name for node in ancestors(right, right.outputs)}
        self.nodes = [node for node in right.nodes if node.name in needed]
        used = [*(name for node in self.nodes for name in node.reads + node.writes), *right.outputs]
        self.counterparts = {
            name: origin
            for name in used
            if (origin := right.values[name].origin) is not None
            and (origin in left.outputs or _is_computed(left, origin))
            # A shape that was folded to a constant may now be spelled with 0 and -1.
            and (name in right.producers or origin in left.constants or origin in left.outputs)
        }
        self.terms = {} if overrides else {o: _terms(left, o) for o in self.counterparts.values()}
        wanted = [
            n
            for origin in self.counterparts.values()
            for n in (origin, *self.terms.get(origin, ()))
        ]
        self.left = Evaluation(left, subject.executor(left), wanted)
        self.right = Evaluation(
            right, subject.executor(right), [*self.counterparts, *right.outputs]
        )
        self.resynchronizes = resynchronizes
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
        self.outputs: dict[str, Any] = {}
        self.unaligned: set[str] = set()
        self.error: dict[str, float] = {}
        """By right value: its relative error, or that of the shared values before it."""
        self.cancelled: dict[str, float] = {}
        """By right value: the relative noise that a cancelling sum upstream left in it."""

    def run(self) -> None:
        for at, node in enumerate(self.nodes):
            if at % 20 == 0:
                report(f"Comparing: node {at:,} of {len(self.nodes):,}")
            for name in node.reads:
                self._check(name, None)
            shared = [name for name in node.writes if name in self.counterparts]
            is_random = Trait.RANDOM in node.traits
            aligned = is_random and len(shared) == len(node.writes)
            drawn = (
                {name: self.left.peek(self.counterparts[name]) for name in shared}
                if aligned
                else None
            )
            self.right.run(node, drawn)
            if not aligned and (is_random or not self.unaligned.isdisjoint(node.reads)):
                self.unaligned.update(node.writes)
            for carried in (self.error, self.cancelled):
                most = max((carried.get(name, 0.0) for name in node.reads), default=0.0)
                carried.update(dict.fromkeys(node.writes, most))
            for name in shared:
                self._check(name, node)
        for name in self.right.graph.outputs:
            self._check(name, None)
        self.allowed |= (wider := for_gradients(self.left.graph, self.allowed, self.outputs))
        for name, row in self.rows.items():
            is_small = row.name in wider and (row.absolute or 0) <= wider[row.name].atol
            if is_small and row.verdict == "values":
                self.rows[name] = replace(row, verdict="none", wrong=0, status="agrees", added=0.0)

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
            tolerance_for(expected.dtype, model, self.overrides),
            any_float=self.any_float or name != origin,
        )
        if noise := self.cancelled.get(name):
            tolerance = replace(tolerance, of_typical=tolerance.of_typical + 16 * noise)
        found = executor.deviation(expected, actual, tolerance)
        if found.verdict == "values" and terms:
            tolerance = self._with_cancellation(tolerance, terms, model)
            found = executor.deviation(expected, actual, tolerance)
            if found.verdict == "none":
                self.cancelled[name] = min(found.relative or 0.0, 1.0)
        status: Status = "agrees" if found.verdict == "none" else "no effect"
        if node is not None and Trait.RANDOM in node.traits and name not in self.unaligned:
            status = "aligned"
        elif (name in self.unaligned and found.verdict not in ("shape", "dtype")) or (
            # The runtime's own stand-in for a value may be stored in a type of its own.
            name != origin and not self.is_lossy and found.verdict in ("shape", "dtype")
        ):
            status, found = "not comparable", Deviation("none", found.expected, found.actual)
        relative = found.relative if found.relative and math.isfinite(found.relative) else 0.0
        self.rows[name] = ComparedValue(
            **vars(found),
            name=origin,
            node=node.name if node else None,
            scope=".".join(node.scope) if node else "",
            status=status,
            added=max(0.0, relative - self.error.get(name, 0.0)),
        )
        self.error[name], self.allowed[origin] = relative, tolerance
        is_close = status == "agrees" or (self.is_lossy and found.verdict == "values")
        if self.resynchronizes and is_close and not layout:
            if expected.dtype != actual.dtype:
                expected = executor.put(executor.fetch(expected).astype(numpy_dtype(actual.dtype)))
            self.right.replace(name, expected)
            self.error[name] = 0.0
        if origin in self.left.graph.outputs:
            self.outputs[origin] = executor.fetch(expected)

    def _with_cancellation(
        self, tolerance: Tolerance, terms: list[Handle], model: ErrorModel
    ) -> Tolerance:
        """Where large terms cancel, the result keeps their rounding error, not its own."""
        summaries = map(self.left.executor.summary, terms)
        sizes = [math.hypot(summary.mean or 0, summary.std or 0) for summary in summaries]
        size = max((size for size in sizes if size < 1e4 * (min(sizes) or math.inf)), default=0.0)
        return replace(tolerance, atol=tolerance.atol + CANCELLATION * model.noise * size)

    def check_whole_run(self, outputs: Mapping[str, Any]) -> None:
        for name in self.right.graph.outputs:
            origin = self.counterparts.get(name, "")
            if origin in outputs and self.rows[name].verdict == "none":
                found = deviation(self.outputs[origin], outputs[origin], self.allowed[origin])
                # Rounding flips accumulate in a whole run. Report the error, but do not fail on it.
                if self.resynchronizes and found.verdict == "values":
                    found = replace(found, verdict="none", wrong=0)
                if self.resynchronizes or found.verdict != "none":
                    self.rows[name] = replace(self.rows[name], **vars(found))

    def judge(self) -> tuple[tuple[ComparedValue, ...], str | None]:
        """Walk back from the wrong outputs. A name can change its meaning in a correct graph,
        so the first value that differs need not be the fault."""
        graph, wrong = self.right.graph, set()
        stack, seen = list(graph.outputs), set()
        while stack:
            name = stack.pop()
            row = self.rows.get(name)
            row = None if row and row.status == "not comparable" else row
            if name in seen or (row is not None and row.verdict == "none"):
                continue
            seen.add(name)
            relaid = row is not None and row.node is None and row.verdict in ("shape", "dtype")
            if row is not None and (name in graph.outputs or not relaid):
                wrong.add(name)
            stack += graph.producers[name].reads if name in graph.producers else ()
        rows = [replace(r, status="wrong") if n in wrong else r for n, r in self.rows.items()]
        left = self.left.graph
        order = {name: at for at, name in enumerate(left.producers)}
        # A float32 stand-in for a float16 value is not a value that both graphs have.
        bad = [
            row.name
            for name, row in self.rows.items()
            if name in wrong and (self.any_float or name == row.name or row.expected == row.actual)
        ]
        return tuple(rows), min(bad, key=lambda name: order.get(name, -1), default=None)


def _is_computed(graph: Graph, name: str) -> bool:
    return name in graph.producers and Trait.CONSTANT not in graph.producers[name].traits


def _terms(graph: Graph, name: str) -> tuple[str, ...]:
    node = graph.producers.get(name)
    if node is None or Trait.SUMS not in node.traits:
        return ()
    dtype = graph.values[name].dtype
    return tuple(read for read in node.reads if graph.values[read].dtype == dtype)
