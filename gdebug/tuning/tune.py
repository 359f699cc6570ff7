"""From the user's samples to a `Tuning`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import Pipeline, require
from gdebug.backend.config import GivenInputs
from gdebug.backend.optimized import Optimized
from gdebug.backend.reference import EagerRecord
from gdebug.backend.samples import BoundSample
from gdebug.backend.subject import Subject
from gdebug.backend.tuner import Candidate
from gdebug.backends.sample_sources import Given, Samples, bind_to_own_export
from gdebug.check.checking import check
from gdebug.check.report import CheckReport
from gdebug.check.running import binder_of
from gdebug.errors import Cancelled, InputError, UsageError
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Node, Trait
from gdebug.progress import current_task, report
from gdebug.tables import counted
from gdebug.tuning.choices import Choice
from gdebug.tuning.layers import out_of_reach
from gdebug.tuning.measuring import Example, TunerMeasurements
from gdebug.tuning.result import LayerEffect, PrecisionPlan, Tuning
from gdebug.tuning.search import Search
from gdebug.verdicts.criterion import LOSSY_LIMIT, Criterion, has_no_number
from gdebug.verdicts.float16.ranges import ValueRange, ranges, widest
from gdebug.verdicts.scoring import Scoring
from gdebug.verdicts.trials import FAILURES, repeated

Configuring = Callable[[Mapping[str, Any]], tuple[Subject, Callable[[], Optimized]]]
"""Gives the subject under other settings, and the way to its optimized graph."""
_ENOUGH_SAMPLES = 10
_TOO_NOISY = 0.15
_WRONG_EXPORT = 1e-3
_ALL_RANDOM = (
    "Every output of the model is random, so none can be judged in a search. Tune the part before "
    "the draw, or set block= and use check()."
)


def tune(
    subject: Subject,
    criterion: Criterion,
    samples: Any,
    under: Configuring,
    earlier: Sequence[Tuning] = (),
) -> Tuning:
    """The session's settings stay as they are. What the user has blocked stays blocked, but not
    what came from one of the `earlier` results."""
    require(subject.can.tune)
    block = set(subject.config.options.to_dict()["block"])
    chosen = [
        set(plan.options["block"]) - set(tuning.pinned)
        for tuning in earlier
        for plan in tuning.frontier
    ]
    if applied := max((nodes for nodes in chosen if nodes <= block), key=len, default=None):
        subject = under({"block": block - applied})[0]
    return _Tune(subject, criterion, samples, under).run()


class _Tune:
    def __init__(
        self, subject: Subject, criterion: Criterion, samples: Any, under: Configuring
    ) -> None:
        self._subject, self._under, self._warnings = subject, under, list[str]()
        self._can, options = require(subject.can.tune), subject.config.options.to_dict()
        self._precision, self._pins = options["precision"], options["block"]
        if self._precision is None:
            raise UsageError(
                'tune needs a precision to search in. Give precision="int8", "int8-static", "int4" '
                'or "fp16" to debug() or configure().'
            )
        if criterion.limit is None and criterion.metric not in (None, "relative"):
            self._warnings.append("Without limit=, the relative error is bounded, not your metric.")
        self._limit = LOSSY_LIMIT if criterion.limit is None else criterion.limit
        self._criterion = Criterion(limit=LOSSY_LIMIT) if criterion.limit is None else criterion
        self._given, self._examples = list[Any](), list[Example]()
        self._names: list[str] = []
        self._scoring = Scoring(subject.exported.graph, self._criterion)
        self._read(samples)
        self._tuner = self._can.tuner(subject.config, [e.inputs for e in self._examples])

    def _read(self, samples: Any) -> None:
        subject, config = self._subject, self._subject.config
        graph, bind = subject.exported.graph, binder_of(subject, False)
        source: Iterable[Given] = (
            [] if samples is None else Samples(samples, config.inputs.data, graph.inputs)
        )

        def bound() -> Iterator[tuple[str, BoundSample]]:
            if samples is None:
                yield "the session's input", bind(config.inputs, {})
            for each in source:
                yield each.name, bind_to_own_export(each, lambda data: bind(GivenInputs(data), {}))

        random, apart = random_values(graph), 0.0
        with require(subject.can.run)(Pipeline(config, optimize=False)) as run:
            for name, sample in bound():
                report(f"Tuning: running sample {len(self._examples) + 1:,} in float32")
                outputs = repeated(lambda: run(sample.inputs))  # noqa: B023
                eager = (
                    sample.reference.outputs if isinstance(sample.reference, EagerRecord) else {}
                )
                expected = {n: eager.get(n, data) for n, data in outputs.items() if n not in random}
                if not expected:
                    raise UsageError(_ALL_RANDOM)
                if all(map(has_no_number, expected.values())):
                    raise InputError(f"Even in float32, {name} gives nothing but NaN or Inf.")
                self._examples.append(Example(sample.inputs, expected))
                self._given.append(sample.given)
                self._names.append(name)
                apart = max(apart, self._scoring.relative(expected, outputs) if eager else 0.0)
        if not self._examples:
            raise InputError("There are no samples to tune on. A generator is empty after one use.")
        if unseen := [name for name in graph.outputs if name in random]:
            self._warnings.append(
                f'The search cannot judge the random output "{unseen[0]}"; only the final check '
                "does. If that fails, compare() shows the layers to block."
            )
        if apart > _WRONG_EXPORT:
            self._warnings.append(
                f"Even in float32 the export is {apart:.3g} off eager PyTorch. blame() tells why."
            )
        if self._examples[0].inputs.is_synthetic:
            self._warnings.append("The only sample is generated, and says little about your data.")
        if (count := len({_identity(e.inputs.values) for e in self._examples})) < _ENOUGH_SAMPLES:
            different = "different " * (count < len(self._examples))
            few = f"{counted(count, f'{different}sample')} {'is' if count == 1 else 'are'} too few"
            self._warnings.append(
                f"{few} to trust: expect one new input in {count + 1} or more to be further off "
                f"than the worst here. Give at least {_ENOUGH_SAMPLES}, and check() on others."
            )

    def _ranges(self) -> dict[str, ValueRange]:
        graph, found = self._tuner.graph, dict[str, ValueRange]()
        for at, example in enumerate(self._examples):
            report(f"Tuning: the ranges on sample {at + 1:,} of {len(self._examples):,}")
            executor = require(self._subject.can.step)(graph, example.inputs)
            names = graph.values.keys() - (graph.constants & found.keys())
            for name, new in ranges(graph, executor, names).items():
                found[name] = widest([found.get(name, new), new])[0]
        return found

    def _settings(self, candidate: Candidate) -> dict[str, Any]:
        block = sorted({*self._pins, *candidate.kept})
        return {**self._tuner.variants[candidate.variant], "block": block}

    def _check(self, candidate: Candidate) -> CheckReport:
        subject, optimize = self._under(self._settings(candidate))
        return check(subject, self._criterion, optimize, self._given)

    def run(self) -> Tuning:
        tuner, found = self._tuner, dict[str, ValueRange]()
        starts = [Candidate(variant) for variant in range(len(tuner.variants))]
        if self._precision == "fp16":
            found = self._ranges()
            usable = {node.name for node in tuner.lowered(0)}
            kept = dict.fromkeys(nodes & usable for nodes in out_of_reach(tuner.graph, found))
            starts = [Candidate(0, nodes) for nodes in kept]
        lab = TunerMeasurements(tuner, starts, self._examples, self._scoring, self._check)
        for_speed = self._precision.startswith("int8")
        search, is_cancelled = (
            Search(lab, len(starts), len(self._examples), self._limit, for_speed),
            False,
        )
        try:
            search.explore()
        except (Cancelled, KeyboardInterrupt):
            is_cancelled = True
            if task := current_task():  # a second cancel stops what follows too
                task.cancelled = False
        if not (search.errors or is_cancelled) and (lab.failures or not starts[0].kept):
            free = " that block= leaves free" * bool(self._pins)
            raise next(iter(lab.failures), None) or UsageError(
                f"{self._precision} changes no node{free}, so there is nothing to tune."
            )
        chosen = search.conclude(may_search=not is_cancelled)
        result = self._result(lab, search, chosen)
        overflows = tuple(each for each in found.values() if not each.fits)
        untuned = None if starts[0].kept else search.errors.get(Choice(0))
        return replace(result, overflows=overflows, cancelled=is_cancelled, untuned_error=untuned)

    def _result(self, lab: TunerMeasurements, search: Search, chosen: Choice | None) -> Tuning:
        tuner, shown = self._tuner, chosen or search.nearest()
        float_seconds = None if math.isnan(lab.float_seconds) else lab.float_seconds

        def plan_of(choice: Choice) -> PrecisionPlan:
            candidate, time = lab.candidate(choice), search.times.get(choice)
            settings = self._settings(candidate)
            calibration = settings.pop("calibration", None)
            return PrecisionPlan(
                search.errors[choice],
                time.ratio * float_seconds if time and float_seconds else None,
                tuner.nbytes(candidate),
                [n for n in in_order if n in candidate.kept or n in tuner.pinned],
                {n: sorted(v) if isinstance(v, frozenset) else v for n, v in settings.items()},
                choice in lab.reports,
                calibration,
            )

        in_order = list(self._subject.exported.graph.by_name)
        timed = [c for c in search.times if math.isfinite(search.errors.get(c, math.inf))]
        plans = {choice: plan_of(choice) for choice in (*timed, *filter(None, [shown]))}
        plan = plans[shown] if shown else None
        # A setting that fits as it is was not taken apart, and shows the effects under another.
        ranked = max(search.effects, key=lambda v: bool(shown and v == shown.variant), default=-1)
        effects = search.effects.get(ranked, {})
        layers = [
            LayerEffect(group.name, group.kind, effect, tuple(group.nodes))
            for group, effect in sorted(effects.items(), key=lambda pair: -pair[1])
        ]
        code, is_relative = "", ranked in search.ranked_by_relative
        if chosen and plan:
            code = self._can.code(self._under(plan.settings)[0].config, None)
            self._warn_of(lab, search, chosen)
        return Tuning(
            chosen is not None,
            self._precision,
            self._criterion.title,
            self._limit,
            len(self._examples),
            plan,
            _frontier(list(plans.values()), plan),
            tuple(layers),
            float_seconds,
            tuner.nbytes(None),
            None,
            code,
            warnings=tuple(self._warnings),
            trials=search.trials,
            time_noise=search.times[shown].noise if shown in search.times else None,
            worst_sample=self._names[search.hardest(shown)] if shown else "",
            layer_metric=(Criterion() if is_relative else self._criterion).title,
            pinned=tuple(self._pins),
            report=lab.reports.get(shown) if shown else None,
        )

    def _unreached(self, candidate: Candidate) -> list[str]:
        graph, heavy = self._tuner.graph, Trait.MULTIPLIES | Trait.CONVOLVES
        known = self._tuner.pinned.union(n.name for n in self._tuner.lowered(candidate.variant))

        def has_weights(node: Node) -> bool:
            if body := node.subgraphs.get("function"):
                return any(inner.traits & heavy for inner in body.walk())
            return bool(node.traits & heavy) and not graph.constants.isdisjoint(node.reads[:2])

        others = (node for node in graph.nodes if node.origins and known.isdisjoint(node.origins))
        return [node.origins[-1] for node in others if has_weights(node)]

    def _warn_of(self, lab: TunerMeasurements, search: Search, chosen: Choice) -> None:
        if not (time := search.times[chosen]).is_faster:
            where = f"on this machine ({self._subject.config.device})"
            claim = f"It is no faster than float32 {where}"
            if time.noise > _TOO_NOISY and time.ratio * (1 - time.noise) < 1:
                claim = f"It may be no faster than float32 {where}, which is too busy to tell"
            figures = f"{time.ratio:.0%} ± {time.ratio * time.noise:.0%} of its time"
            self._warnings.insert(0, f"{claim}: {figures}.")
        if unreached := self._unreached(lab.candidate(chosen)):
            self._warnings.append(
                f"Beside the blocked nodes, {self._precision} does not reach "
                f'{counted(len(unreached), "product")} with weights, such as "{unreached[0]}".'
            )
        calibration = self._tuner.variants[0].get("calibration")
        if calibration and not calibration.is_given:
            self._warnings.append(
                "The samples calibrated the model too, so other inputs may be clipped where they "
                "were not. Give calibration= samples of its own, or check() on others."
            )
        self._warnings += [f"Not checked: {sentence}" for sentence in lab.reports[chosen].skipped]
        if failures := [error for error in lab.failures if isinstance(error, FAILURES)]:
            said = str(failures[0]).partition("\n")[0][:200]
            self._warnings.append(f"{counted(len(failures), 'other plan')} did not run: {said}")


def _identity(values: Mapping[str, Any]) -> int:
    arrays = (
        data.tobytes() if hasattr(data, "tobytes") else repr(data) for data in values.values()
    )
    return hash(tuple(arrays))


def _frontier(
    plans: Sequence[PrecisionPlan], own: PrecisionPlan | None
) -> tuple[PrecisionPlan, ...]:
    def costs(plan: PrecisionPlan) -> tuple[float, ...]:
        return plan.error, plan.seconds or math.inf, plan.nbytes

    def betters(one: PrecisionPlan, other: PrecisionPlan) -> bool:
        pairs = zip(costs(one), costs(other), strict=True)
        return costs(one) != costs(other) and all(a <= b for a, b in pairs)

    kept = (p for p in plans if p is own or not any(betters(other, p) for other in plans))
    return tuple(sorted(kept, key=costs))
