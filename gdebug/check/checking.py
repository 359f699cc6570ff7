"""`session.check()`: a verdict for each sample, at each size, at each step."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from gdebug.backend.capabilities import Inputs, Unavailable, require
from gdebug.backend.config import GivenInputs
from gdebug.backend.optimized import Optimized
from gdebug.backend.reference import EagerRecord, is_written
from gdebug.backend.samples import BoundSample, DimensionError
from gdebug.backend.subject import Subject
from gdebug.backends.arrays import to_array
from gdebug.backends.sample_sources import Given, Samples
from gdebug.check.kept import KeptInputs, unless_written, while_unchanged
from gdebug.check.repeats import Repeats
from gdebug.check.report import CheckReport, CheckRow
from gdebug.check.running import Bench, Benches, binder_of
from gdebug.check.steps import Carry
from gdebug.errors import (
    Cancelled,
    GdebugError,
    InputError,
    KilledError,
    SetupError,
    StorageError,
    UsageError,
)
from gdebug.progress import check_cancelled, report
from gdebug.tables import counted, quoted_few
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.float16.ranges import ValueRange, describe_ranges, widest
from gdebug.verdicts.judgement import Judgement, describe_inputs
from gdebug.verdicts.trials import FAILURES

_FATAL = (Cancelled, SetupError, StorageError)
"""No other sample would fare better."""
_MOST_SENTENCES, _MOST_SIZES = 12, 1_000_000
_BAR_CELLS, _BAR_SECONDS = 20, 0.1
_NO_LAST_STEP = "The step before it gave no result."
_NOT_FINITE = "Its outputs are NaN or Inf on both sides, so there is no number to compare."
_ALL_ALIKE = (
    "No step after the first was checked on anything new: no output fits an input as a cache or a "
    "state, and the model writes to no buffer."
)
Outputs = Mapping[str, Any]


def check(
    subject: Subject,
    criterion: Criterion,
    optimize: Callable[[], Optimized],
    samples: Any = None,
    dims: Any = None,
    steps: int = 1,
) -> CheckReport:
    if not isinstance(steps, Integral) or isinstance(steps, bool) or int(steps) < 1:
        raise UsageError(f"steps is a whole number from 1 up, not {steps!r}.")
    sizes, graph = _combinations(dims), subject.exported.graph
    source = None if samples is None else Samples(samples, subject.config.inputs.data, graph.inputs)
    with closing(Benches(subject, criterion, optimize)) as benches:
        return _Check(subject, criterion, benches, source, sizes, int(steps)).run()


def _combinations(dims: Any) -> list[dict[str, int]]:
    if dims is None:
        return [{}]
    if not isinstance(dims, Mapping):
        raise InputError(f'dims takes sizes by name, such as {{"seq": [1, 7, 512]}}, not {dims!r}.')
    lists = {
        name: list(itertools.islice(s if isinstance(s, Iterable) else [s], _MOST_SIZES + 1))
        for name, s in dims.items()
    }
    if math.prod(map(len, lists.values())) > _MOST_SIZES:
        raise InputError(f"dims gives over {_MOST_SIZES:,} combinations of sizes. Choose fewer.")
    for name, sizes in lists.items():
        if not sizes or not all(isinstance(n, Integral) and int(n) >= 0 for n in sizes):
            raise InputError(
                f"dims gives {name!r} the sizes {dims[name]!r}; it takes one or more whole numbers "
                "from 0 up."
            )
    products = itertools.product(*lists.values())
    return [dict(zip(map(str, lists), map(int, sizes), strict=True)) for sizes in products]


class _Sentences:
    """Each once, and no more than can be read."""

    def __init__(self) -> None:
        self._kept: dict[str, None] = {}
        self._more = 0

    def add(self, sentences: Iterable[str]) -> None:
        for sentence in (s for s in sentences if s and s not in self._kept):
            if len(self._kept) < _MOST_SENTENCES:
                self._kept[sentence] = None
            else:
                self._more += 1

    def all(self) -> list[str]:
        return [*self._kept, *([f"And {self._more:,} more: see the rows."] if self._more else [])]


class _Check:
    def __init__(
        self,
        subject: Subject,
        criterion: Criterion,
        benches: Benches,
        samples: Samples | None,
        sizes: list[dict[str, int]],
        steps: int,
    ) -> None:
        self._subject, self._criterion, self._benches = subject, criterion, benches
        self._samples, self._sizes, self._steps = samples, sizes, steps
        self._bind = binder_of(subject, steps > 1)
        self._kept, self._rows = KeptInputs(), list[CheckRow]()
        self._skipped, self._warnings, self._notes = _Sentences(), _Sentences(), _Sentences()
        self._references, self._standards = dict[str, None](), dict[str, None]()
        self._limit: float | None = None
        self._outside: list[str] = []
        self._overflows: tuple[ValueRange, ...] = ()
        self._shown, self._repeats = 0.0, Repeats()

    def run(self) -> CheckReport:
        count = 0
        for sample in [Given("", None)] if self._samples is None else self._samples:
            count += 1
            for sizes in self._sizes:
                self._rows += self._sequence(sample, sizes)
        if not count:
            raise InputError("There are no samples to check. A generator is empty after one use.")
        others = len(self._outside) - 1
        more = f" So it is in {counted(others, 'more row')}." if others else ""
        outside = [sentence + more for sentence in self._outside[:1]]
        # The report outlasts them.
        own = describe_inputs(self._subject.exported.inputs)
        inputs = own.replace("the given inputs", "the inputs that the session had")
        if self._samples is not None:
            inputs = counted(count, "sample")
            self._notes.add(self._samples.notes)
        elif self._sizes[0] or self._steps > 1:
            inputs = inputs.partition(" (")[0]
        inputs += f", at {counted(len(self._sizes), 'size')}" * bool(self._sizes[0])
        inputs += f", over {self._steps} steps" * (self._steps > 1)
        judge = self._benches.for_export(None).judge
        return CheckReport(
            tuple(self._rows),
            f"{judge.candidate.capitalize()} against "
            f"{' or '.join(self._references) or judge.original}, on {inputs}",
            self._criterion.title,
            " or ".join(self._standards) or "giving a result",
            self._limit,
            [*outside, *self._skipped.all(), *self._repeats.sentences()],
            tuple(self._warnings.all()),
            (*self._notes.all(), *filter(None, [describe_ranges(self._overflows)])),
            self._overflows,
            vars(self._criterion).copy(),
        )

    def _name(self, sample: Given, sizes: Mapping[str, int], step: int) -> str:
        parts = [sample.name, *(f"{name}={size}" for name, size in sizes.items())]
        parts += [f"step {step + 1}"] if self._steps > 1 else []
        return ", ".join(filter(None, parts)) or "inputs"

    def _show_progress(self, done: int) -> None:
        check_cancelled()
        if time.monotonic() - self._shown < _BAR_SECONDS:
            return
        self._shown = time.monotonic()
        samples = 1 if self._samples is None else self._samples.count
        if not samples:
            report(f"Checking: row {done + 1:,}")
            return
        total = samples * len(self._sizes) * self._steps
        bar = ("█" * (_BAR_CELLS * done // total)).ljust(_BAR_CELLS, "░")
        report(f"Checking {bar} row {done + 1:,} of {total:,}")

    def _sequence(self, sample: Given, sizes: Mapping[str, int]) -> Iterator[CheckRow]:
        """The rows of one sample at one size. Each side carries its own state along."""
        config = self._subject.config
        given = config.inputs if self._samples is None else GivenInputs(sample.data)
        bind: Callable[[], BoundSample] = partial(self._bind, given, sizes)
        carry: Carry | None = None
        states: tuple[Outputs, Outputs] = {}, {}
        problem = sample.problem
        for step in range(self._steps):
            self._show_progress(len(self._rows))
            name, bound, results = self._name(sample, sizes, step), None, None
            row = CheckRow(name, False, math.inf, problem, checked=False)
            try:
                if not problem:
                    bound = bind()
                    self._repeats.see({} if step else sizes, bound.inputs)
                    row, results = self._judged(name, bound, states)
                if bound and results and step + 1 < self._steps:
                    carry, states, bind = self._following(bound, results, carry, states)
            except _FATAL:
                raise
            except Exception as error:
                if isinstance(error, UsageError | DimensionError) and not self._standards:
                    raise  # such as a metric that fits no sample
                is_ours = isinstance(error, GdebugError)
                cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
                if results is not None:
                    problem = f"Its inputs cannot be made from the step before. {cause}"
                else:
                    row = replace(row, cause=cause)
            if not row.checked and problem != _NO_LAST_STEP:
                self._skipped.add([f"{name} was not checked. {row.cause}"])
            if results is None:
                problem = _NO_LAST_STEP
            if bound and bound.other:
                note = f"Checked on another export than the session's, {bound.other.words}."
                row = replace(row, notes=(*row.notes, note))
                self._skipped.add([bound.other.unlike])
            if bound and bound.recompiled:
                note = f"Recompiled: {bound.recompiled}."
                row = replace(
                    row, notes=(*row.notes, *[note] * row.checked), recompiled=bound.recompiled
                )
            if bound and bound.outside and bound.outside not in row.cause:
                row = replace(row, notes=(bound.outside, *row.notes))
            is_changed = bound is not None and bool(sizes or step)
            data = bound.given if bound and is_changed else given.data
            yield replace(row, _inputs=self._keeping(data, row, is_changed))

    def _keeping(self, data: Any, row: CheckRow, is_changed: bool) -> Callable[[], Any]:
        if isinstance(data, Unavailable) or (self._samples is None and not is_changed):
            return partial(require, data)
        if isinstance(data, str | os.PathLike):
            return while_unchanged(data)
        copy = self._kept.keep(data, row.rank)
        is_held = self._samples and self._samples.are_held and not is_changed
        return unless_written(data, copy) if is_held else copy

    def _judged(
        self, name: str, bound: BoundSample, states: tuple[Outputs, Outputs]
    ) -> tuple[CheckRow, tuple[Outputs, Outputs] | None]:
        bench = self._benches.for_export(bound.other)
        results = []
        for optimize, state in zip((False, True), states, strict=True):
            try:
                inputs = replace(bound.inputs, values={**bound.inputs.values, **state})
                results.append(bench.run(optimize, inputs))
            except KilledError as error:
                return CheckRow(name, False, math.inf, str(error), checked=False), None
            except FAILURES as error:
                who = bench.judge.candidate if optimize else bench.judge.original
                cause = f"{who.capitalize()} gives no result. {error}"
                is_fault = optimize or isinstance(bound.reference, EagerRecord)
                return CheckRow(name, False, math.inf, cause, checked=is_fault), None
        found = bench.judge.verdict(bound.inputs, results[0], results[1], bound.reference)
        self._note(found, name, bound, bench)
        row = CheckRow(name, found.ok, found.error, found.cause, found.warnings)
        if found.ok and bound.outside and not isinstance(bound.reference, EagerRecord):
            row = CheckRow(name, False, math.inf, bound.outside, checked=False)
        elif found.ok and found.has_no_finite_value:
            row = CheckRow(name, False, math.inf, _NOT_FINITE, checked=False)
        elif found.ok and found.vacuous:
            row = CheckRow(name, False, math.inf, found.vacuous, checked=False)
        return row, (results[0], results[1])

    def _note(self, found: Judgement, name: str, bound: BoundSample, bench: Bench) -> None:
        self._references[found.reference] = self._standards[found.standard] = None
        if self._criterion.limit is not None or self._criterion.metric in (None, "relative"):
            self._limit = found.limit if self._limit is None else self._limit
        of_example = bench.subject.exported.outside
        self._skipped.add(
            sentence for sentence in found.skipped if sentence not in (of_example, found.vacuous)
        )
        if bound.outside and isinstance(bound.reference, EagerRecord):  # else its row says it
            self._outside.append(bound.outside)
        is_alone = self._samples is None and not self._sizes[0] and self._steps == 1
        general = bench.judge.caveats
        self._warnings.add(
            t if is_alone or t in general else f"{name}: {t}" for t in found.warnings
        )
        self._overflows = widest((*self._overflows, *found.overflows))

    def _following(
        self,
        bound: BoundSample,
        results: tuple[Outputs, Outputs],
        carry: Carry | None,
        states: tuple[Outputs, Outputs],
    ) -> tuple[Carry, tuple[Outputs, Outputs], Callable[[], BoundSample]]:
        """What the next step takes."""
        record = bound.reference if isinstance(bound.reference, EagerRecord) else None
        expected = {**record.outputs, **record.writes} if record else results[0]
        inputs = _as_arrays(bound.inputs)
        if carry is None:
            carry = Carry(inputs, expected, record.lost if record else {})
            self._notes.add([carry.words])
            self._skipped.add(carry.doubts)
            writes = any(map(is_written, results[1])) or (record and record.drops_writes)
            self._skipped.add([] if carry.words or writes else [_ALL_ALIKE])
        carry.follow(list(expected))
        if lost := [n for n in carry.pairs.values() if n in results[0] and n not in results[1]]:
            raise InputError(f"The other side gives no {quoted_few(lost)} to carry its state in.")
        own = {name: data for name, data in carry.state(expected).items() if name in inputs}
        then = partial(require(bound.then), carry.shared(inputs, expected) | own)
        unoptimized, actual = (
            {**s, **carry.state(r)} for s, r in zip(states, results, strict=True)
        )
        return carry, (unoptimized, actual), then


def _as_arrays(inputs: Inputs) -> dict[str, Any]:
    return {
        n: to_array(data) if hasattr(data, "detach") else data for n, data in inputs.values.items()
    }
