"""The one judge behind `compare()`, `blame()` and `check()`.

It decides from the outputs of whole runs, and steps only where those cannot decide: behind random
ops, where rounding may explain a difference, and where a float16 overflow may be hidden.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gdebug.backend.capabilities import DeviceOutputs, Inputs, TracedOutputs, Unavailable
from gdebug.backend.optimized import PROVIDER, Optimized, PrecisionLoss, StageInfo
from gdebug.backend.reference import NO_TENSOR, EagerRecord, is_written
from gdebug.backend.subject import Subject
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Graph
from gdebug.tensors.deviation import Deviation, Tolerance, worst_of
from gdebug.verdicts.caveats import caveats_of, skipped_by
from gdebug.verdicts.compiler.form import other_form
from gdebug.verdicts.compiler.rounding import Rounding
from gdebug.verdicts.criterion import LOSSY_LIMIT, Criterion, Outputs
from gdebug.verdicts.eager import ExportCheck, check_gradients
from gdebug.verdicts.float16.overflow import has_float16
from gdebug.verdicts.float16.stepped import TrueFloat16
from gdebug.verdicts.judgement import (
    Judgement,
    describe_fault,
    describe_inputs,
    describe_nonfinite,
    describe_retyped,
    describe_unchecked,
)
from gdebug.verdicts.providers.baseline import excuse_outliers, overruled, place_of_baseline
from gdebug.verdicts.quantized import is_quantized, quantizes_activations, rounds_anew
from gdebug.verdicts.scoring import Deviations, Scoring, deviations
from gdebug.verdicts.stepwise.walk import Walk
from gdebug.verdicts.tolerances import OutputTolerances, describe_faint, faint_gradients
from gdebug.verdicts.untouched import describe_untouched, wrong_in_float32

_FLIPPED = (
    "Every node agrees given the same inputs, but a whole run is far off. limit= bounds that."
)


@dataclass
class _Staged:
    """The outputs after the stages, against those before them."""

    found: Deviations
    allowed: dict[str, Tolerance]
    limit: float | None
    is_node_by_node: bool = False
    skipped: list[str] = field(default_factory=list)
    rounding: str = ""
    """What was excused as rounding."""
    drawn: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Random outputs before and after the stages, from a stepped run with the same draws."""

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A graph that runs whole but cannot be stepped is not wrong for that."""
        try:
            yield
        except (OptimizerError, RunError) as error:
            self.skipped.append(f"The model cannot be stepped, so {what} was not checked. {error}")


class Judge:
    """Without `optimize` it never steps. `explained` are the tolerances that an earlier verdict
    on the same input came to, which saves finding them again."""

    def __init__(
        self,
        subject: Subject,
        criterion: Criterion,
        optimize: Callable[[], Optimized] | None,
        explained: Mapping[str, Tolerance] | None = None,
    ) -> None:
        self.subject, self.criterion, self._explained = subject, criterion, explained
        self._optimize, self._graph = optimize, subject.exported.graph
        self.stages = [stage for stage in subject.stages if stage.is_on(subject.config.disabled)]
        self.lossy_stages = [stage for stage in self.stages if _is_lossy(stage, self._graph)]
        self.is_lossy = bool(self.lossy_stages)
        self.is_pair = any(stage.replaces_model for stage in self.stages)
        self.candidate = "the second model" if self.is_pair else "the optimized model"
        self.is_delegated = any(stage.name == PROVIDER for stage in self.stages)
        self.candidate += f" on {subject.config.device}" * self.is_delegated
        self.original = "the first model" if self.is_pair else "the unoptimized model"
        self.scoring = Scoring(self._graph, criterion)
        self._is_traced = not isinstance(subject.can.compiler, Unavailable)
        self._random = set() if self._is_traced else random_values(self._graph)
        self._flips = criterion.is_default and not self.is_lossy
        self._flips &= quantizes_activations(self._graph)
        # Inside a partition, no flipped rounding can be set right before it grows.
        self._is_limited = self.is_lossy or (self._flips and self.is_delegated)
        self._flips &= not self.is_delegated
        self._tolerances = OutputTolerances(self._graph, criterion, subject.exported.tf32())
        self._walked: tuple[Inputs, Walk] | None = None
        self._float16 = TrueFloat16(
            subject.can, self.stages, self.graph_after, self.scoring, self._tolerances
        )
        self._is_thorough = optimize is not None and explained is None

    @cached_property
    def optimized(self) -> Optimized:
        assert self._optimize is not None
        return self._optimize()

    @cached_property
    def caveats(self) -> list[str]:
        """What holds of the stages, whatever the inputs."""
        return list(caveats_of(self.stages, self._graph, self._optimize and self.graph_after))

    def graph_after(self, stage: str) -> Graph:
        return self.optimized.earlier.get(stage, self.optimized.graph)

    def walk(self, inputs: Inputs) -> Walk:
        """Both graphs stepped side by side. The last one is kept."""
        if self._walked is None or self._walked[0] is not inputs:
            walk = Walk(self.subject, self.optimized.graph, inputs, self.criterion, self._flips)
            self._walked = inputs, walk.run()
        return self._walked[1]

    def verdict(
        self,
        inputs: Inputs,
        unoptimized: Outputs,
        actual: Outputs,
        reference: EagerRecord | Unavailable | None = None,
    ) -> Judgement:
        """`unoptimized` and `actual` are the outputs of whole runs, without and with the stages."""
        record = reference if isinstance(reference, EagerRecord) else None
        device, on_cpu = self.subject.config.device, self._overruled(unoptimized)
        place, unheld = place_of_baseline(unoptimized, device, self.is_delegated or bool(on_cpu))
        unoptimized = on_cpu or unoptimized
        before = {name: data for name, data in unoptimized.items() if name not in self._random}
        eager = {**record.outputs, **record.writes} if record else {}
        eager = {name: data for name, data in eager.items() if name in before}
        whole, is_thorough = actual, self._is_thorough
        actual, unfit = self._float16.outputs(inputs, before, whole) if is_thorough else (whole, ())
        staged = self._staged(inputs, unoptimized, before, actual, bool(on_cpu))
        scoring = self.scoring
        found, limit, standard = staged.found, staged.limit, self._standard(staged)
        export = self._export(record, eager, before, actual, staged) if record else None
        compared = {name: data for name, data in eager.items() if name in found}
        overall = found | deviations(compared, actual, staged.allowed)
        if record and isinstance(unoptimized, TracedOutputs):
            misformed = other_form(record.form, unoptimized.form) | _new_writes(eager, unoptimized)
            overall |= misformed
            export = ExportCheck(*worst_of(misformed)) if misformed else export
        expected = before | {name: sides[0] for name, sides in staged.drawn.items()}
        redrawn = {name: sides[1] for name, sides in staged.drawn.items()}
        actual, unrounded = {**actual, **redrawn}, {**whole, **redrawn}
        figures, figure = scoring.figures(expected | eager, actual, overall), 0.0
        if limit is not None:  # what a wrong export adds is not the stages' error
            own = scoring.figures(expected, actual, found) if export and not export.ok else figures
            figure = scoring.bounded(own)
            untouched = self._wrong_in_float32(found)
            found = scoring.limited(expected, found, figure, limit) | untouched
            if untouched and figure <= limit:  # the limit then explains nothing
                limit, standard = None, describe_untouched(list(untouched))
        if export and export.is_gradient and not export.ok:  # they are no outputs of the export
            error = export.deviation.relative or math.inf
            is_relative = self.criterion.metric in (None, "relative")
            figures = error if is_relative else figures[0], error
        name, worst = worst_of(found)
        fault, detail = worst.verdict, describe_fault(name, worst)
        if fault == "values" and limit is not None and figure > limit:
            detail = f'The output "{name}" is wrong: the error of {figure:.3g} is over the limit.'
        overflow = None
        with staged.trying("float16 overflow"):
            if is_thorough:
                overflow = self._float16.overflow(inputs, expected, unrounded, staged.limit)
        if overflow and overflow.is_fault and fault in ("none", "values"):
            fault = "nonfinite" if overflow.value else "values"
        warnings = [describe_nonfinite(overall), staged.rounding, str(overflow or "")]
        warnings += [*self.caveats, describe_retyped(found) if self.is_pair else ""]
        warnings += [whole.warning] if isinstance(whole, TracedOutputs) else []
        clamped = (each for each in unfit if each.value in self._graph.output_set)
        warnings += [f"The output {each} does not fit float16." for each in clamped]
        if staged.is_node_by_node and fault == "none" and figures[1] > LOSSY_LIMIT:
            warnings.append(_FLIPPED)
        staged.skipped += filter(None, [unheld, self.criterion.describe_blind_spots(expected)])
        staged.skipped += filter(None, [self.subject.config.inputs.caveat])
        staged.skipped += skipped_by(self.stages, self.caveats)
        if self.is_delegated and is_thorough:
            with staged.trying("what the provider takes"):
                partitions = self.optimized.partitions
                staged.skipped += filter(None, [partitions.caveat if partitions else ""])
        unchecked = describe_unchecked(
            self.subject.exported.outside, reference, unoptimized, actual, found, self._random
        )
        vacuous = self._vacuous(before, actual, found, whole)
        if self._is_traced and not vacuous and math.isnan(figures[1]):
            vacuous = "No number of the outputs could be compared."
        return Judgement(
            candidate=self.candidate + f" on {device}" * bool(on_cpu),
            reference="eager PyTorch" if export else self.original + place,
            inputs=describe_inputs(inputs),
            standard=standard,
            metric=self.criterion.title,
            error=figures[0],
            relative=figures[1],
            limit=limit,
            fault=fault,
            fault_detail=detail,
            export=export,
            overflow=overflow,
            overflows=unfit,
            outputs=found,
            tolerances=staged.allowed,
            warnings=tuple(filter(None, warnings)),
            refusal="" if record else self.subject.exported.outside,
            skipped=(*unchecked, *staged.skipped),
            is_device_wrong=bool(on_cpu),
            vacuous=vacuous,
        )

    def _wrong_in_float32(self, found: Deviations) -> Deviations:
        if self.is_pair and self.criterion.is_default and self._optimize and not self.is_delegated:
            return wrong_in_float32(found, self._graph, lambda: self.optimized.graph)
        return {}

    def _vacuous(self, before: Outputs, actual: Outputs, found: Deviations, whole: Outputs) -> str:
        """Why agreement would mean nothing, if it would not."""
        if not (self._graph.outputs or actual):
            return NO_TENSOR
        if noisy := [name for name in before if name in actual and name not in found]:
            return f'"{noisy[0]}" is random only in {self.candidate}, and so not comparable.'
        if self._optimize and not found and (drawn := self._random.intersection(actual)):
            return f'"{min(drawn)}" is random, and not comparable. No other output is left.'
        return whole.idle if isinstance(whole, TracedOutputs) else ""

    def _overruled(self, unoptimized: Outputs) -> Outputs | None:
        if not isinstance(unoptimized, DeviceOutputs):
            return None
        fixed = {name: data for name, data in unoptimized.items() if name not in self._random}
        allowed = self._tolerances.of(fixed, any_float=False)
        return overruled(unoptimized, allowed, self.criterion.is_elementwise)

    def _staged(
        self, inputs: Inputs, unoptimized: Outputs, before: Outputs, actual: Outputs, is_cpus: bool
    ) -> _Staged:
        """With `is_cpus`, a stepped run explains nothing: both its sides are on the device."""
        criterion, any_float = self.criterion, self.is_lossy or self.is_pair
        limit = LOSSY_LIMIT if criterion.is_default and self._is_limited else criterion.limit
        allowed = self._tolerances.of(unoptimized, any_float, counts_steps=not self._flips)
        if self._explained and not self._flips:
            allowed |= self._explained
        staged = _Staged(deviations(before, actual, allowed), allowed, limit)
        staged.found |= _new_writes(unoptimized, actual)
        if isinstance(actual, TracedOutputs) and isinstance(unoptimized, TracedOutputs):
            staged.found |= other_form(unoptimized.form, actual.form)
            staged.skipped += actual.skipped
        faint = faint_gradients(self._graph, staged.found, allowed) if criterion.is_default else {}
        if self._is_traced and criterion.is_default:
            rounding = Rounding(self.subject, inputs, before, actual)
            for name in [name for name in faint if rounding.is_steady(name)]:
                allowed[name] = replace(allowed[name], atol=0.0)
                staged.found |= deviations({name: before[name]}, actual, allowed)
            staged.rounding = rounding.excuse(staged.found, allowed)
        elif faint and limit is None:
            staged.skipped.append(describe_faint(list(faint.values())))
        if self.is_delegated and criterion.is_default and limit is None:
            staged.rounding = excuse_outliers(before, actual, staged.found, allowed)
        if self._optimize is None or is_cpus:
            return staged
        is_open = criterion.is_default and limit is None and not self._is_traced
        is_open &= any(each.verdict == "values" for each in staged.found.values())
        if is_open and rounds_anew(self._graph, lambda: self.optimized.graph):
            staged.limit, is_open = LOSSY_LIMIT, False
        is_open &= self._flips or self._explained is None
        if is_open or self._random:
            with staged.trying("what rounding or random draws explain"):
                self._step(self.walk(inputs), staged, before if is_open else {}, actual)
        uncompared = [name for name in self._random if name in allowed and name not in staged.found]
        drawn = deviations({name: unoptimized[name] for name in uncompared}, actual, allowed)
        staged.found |= {n: it for n, it in drawn.items() if it.nan[1] and not it.nan[0]}
        return staged

    def _step(self, walk: Walk, staged: _Staged, expected: Outputs, actual: Outputs) -> None:
        """Judge random outputs by the stepped run, and `expected` by what rounding explains."""
        for name, row in walk.output_rows().items():
            if row.status == "not comparable" and walk.is_unaligned(name):
                if name in staged.found and staged.found[name].verdict == "values":
                    del staged.found[name]
            elif name in self._random:
                staged.found[name], staged.drawn[name] = row.deviation(), walk.drawn[name]
            elif name in expected and name in actual:
                staged.allowed[name] = walk.allowed[name]
                found = deviations({name: expected[name]}, actual, staged.allowed)[name]
                if self._flips and found.verdict in ("none", "values"):
                    found = replace(found, verdict=row.verdict, wrong=row.wrong)
                    staged.is_node_by_node = True
                staged.found[name] = found

    def _standard(self, staged: _Staged) -> str:
        given = self.criterion
        bounds = [f"atol {given.atol or 0:g} and rtol {given.rtol or 0:g}"] * given.is_elementwise
        if staged.limit is not None:
            is_other = given.limit is None and given.metric not in (None, "relative")
            bounds.append(f"a limit of {staged.limit:g}{' on the relative error' * is_other}")
        how = " node by node, since flipped roundings add up in a quantized model"
        return " and ".join(bounds) or f"the default tolerances{how * staged.is_node_by_node}"

    def _export(
        self,
        record: EagerRecord,
        eager: Outputs,
        unoptimized: Outputs,
        actual: Outputs,
        staged: _Staged,
    ) -> ExportCheck | None:
        allowed = self._tolerances.of(eager, any_float=False, tf32=record.tf32)
        if not (self.is_lossy or self.is_pair):  # sums cancel in PyTorch as they do in the graph
            allowed = {name: own.wider(staged.allowed[name]) for name, own in allowed.items()}
        found = deviations(eager, unoptimized, allowed)
        if (limit := self.criterion.limit) is not None:
            figure = self.scoring.figures(eager, unoptimized, found)[0]
            found = self.scoring.limited(eager, found, figure, limit)
        check = ExportCheck(*worst_of(found)) if found else None
        if check and check.ok and record.gradients and self._optimize:
            step = self.optimized.graph.training
            names = step.gradients.items() if step else ()
            gradients = {parameter: actual[name] for parameter, name in names if name in actual}
            own, faint = check_gradients(record, gradients, self.is_lossy)
            staged.skipped += [describe_faint(faint)] if faint else []
            return own or check
        return check


def _new_writes(expected: Outputs, actual: Outputs) -> Deviations:
    names = (name for name in actual if is_written(name) and name not in expected)
    return dict.fromkeys(names, Deviation("dtype", "left alone", "written to"))


def _is_lossy(stage: StageInfo, exported: Graph) -> bool:
    """A pair is lossy whichever of its models is."""
    if stage.loses > PrecisionLoss.NONE:
        return True
    return stage.replaces_model and (is_quantized(exported) or has_float16(exported))
