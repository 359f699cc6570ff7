"""Whole runs of one model under different passes, each judged against the unoptimized run."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from gdebug.backend.capabilities import Pipeline, Unavailable, require
from gdebug.backend.optimized import Optimized
from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.errors import CrashError, GdebugError, KilledError, OptimizerError, RunError
from gdebug.graph.dependence import random_values
from gdebug.tensors.deviation import Tolerance
from gdebug.verdicts.criterion import Criterion, Outputs
from gdebug.verdicts.judge import Judge
from gdebug.verdicts.judgement import Judgement
from gdebug.verdicts.tolerances import OutputTolerances

Found = TypeVar("Found")
Symptom = Literal["none", "values", "shape", "dtype", "nonfinite", "load", "run", "crash"]
FAILURES = (OptimizerError, RunError, CrashError)


@dataclass(frozen=True)
class Outcome:
    symptom: Symptom
    detail: str = ""
    error: float = math.inf
    """The outputs' relative error."""
    gradients: Symptom = "none"
    """Where only autograd can tell, since the exported graph is the forward pass."""

    @property
    def is_error(self) -> bool:
        """The model gave no outputs at all."""
        return self.symptom in ("load", "run", "crash")


def outcome_of(error: GdebugError) -> Outcome:
    if isinstance(error, KilledError):
        raise error
    if isinstance(error, CrashError):
        return Outcome("crash", str(error).partition(" The next call")[0])
    return Outcome("load" if isinstance(error, OptimizerError) else "run", str(error))


def repeated(work: Callable[[], Found]) -> Found:
    """A worker can be killed from outside, as for lack of memory. A crash counts if it repeats."""
    try:
        return work()
    except CrashError:
        return work()


class Trials:
    """An outcome is what the stages did. Only `judgement` tells of the export too."""

    def __init__(
        self,
        subject: Subject,
        criterion: Criterion,
        optimize: Callable[[], Optimized] | None = None,
        reference: EagerRecord | Unavailable | None = None,
    ) -> None:
        self.subject, self.criterion, self.exported = subject, criterion, subject.exported.graph
        self.judge = Judge(subject, criterion, optimize or _optimizer(subject))
        self.judgement: Judgement | None = None
        """Of the subject's own setting, once that has run."""
        self._reference = reference
        self._outcomes: dict[Hashable, Outcome] = {}
        self.expected: Outputs = {}
        self.unoptimized = Outcome("none")
        try:
            self.expected = repeated(lambda: subject.outputs(optimize=False))
        except FAILURES as error:
            self.unoptimized = outcome_of(error)

    @property
    def count(self) -> int:
        return len(self._outcomes)

    @property
    def tolerances(self) -> Mapping[str, Tolerance]:
        """For each output that two whole runs should agree on."""
        allowed = OutputTolerances(self.exported, self.criterion, self.subject.exported.tf32())
        found = allowed.of(self.expected, any_float=self.judge.is_lossy)
        if self.judgement:
            found = {
                name: own.wider(self.judgement.tolerances[name]) for name, own in found.items()
            }
        random = random_values(self.exported)
        return {n: found[n] for n in self.exported.outputs if n in found and n not in random}

    def without(self, off: Collection[str] = (), last: Collection[str] = ()) -> Outcome:
        """What happens with these passes off as well."""
        return self._outcome(Pipeline(self.subject.without(off).config, last=frozenset(last)))

    def as_run(self) -> Outcome:
        """The subject's own setting, judged by its whole run alone, as every other trial is."""
        return self.only([stage.name for stage in self.judge.stages])

    def only(self, stages: Sequence[str]) -> Outcome:
        """What happens if only these stages run, with their passes as they are."""
        return self._outcome(Pipeline(self.subject.config, stages=tuple(stages)))

    def cut_short(self, off: Collection[str], stages: tuple[str, ...] | None) -> Outcome:
        """What happens with these passes off as well, if only these stages run."""
        return self._outcome(Pipeline(self.subject.without(off).config, stages=stages))

    def bare(self, stages: Sequence[str]) -> Outcome:
        """What happens if only these stages run, and none of their passes."""
        config = self.subject.without(
            [p.name for p in self.subject.passes if not p.required]
        ).config
        is_all = list(stages) == [stage.name for stage in self.judge.stages]
        is_own = is_all and config == self.subject.config
        return self._outcome(Pipeline(config, stages=None if is_own else tuple(stages)))

    def _outcome(self, asked: Pipeline) -> Outcome:
        if asked not in self._outcomes:
            try:
                self._outcomes[asked] = repeated(lambda: self._try(asked))
            except FAILURES as error:
                self._outcomes[asked] = outcome_of(error)
        return self._outcomes[asked]

    def _try(self, asked: Pipeline) -> Outcome:
        inputs, judge = self.subject.exported.inputs, self.judge
        with require(self.subject.can.run)(asked) as run:
            actual = run(inputs)
        is_own = asked == Pipeline(self.subject.config)
        if not is_own:
            subject = Subject(self.subject.backend, asked.config)
            optimize = None if asked.last else _optimizer(subject)
            explained = self.judgement.tolerances if self.judgement else None
            judge = Judge(subject, self.criterion, optimize, explained)
        found = judge.verdict(inputs, self.expected, actual, self._reference)
        if is_own:
            self.judgement = found
        export = found.export
        gradients = export.deviation.verdict if export and export.is_gradient else "none"
        return Outcome(found.fault, found.fault_detail, found.relative, gradients)


def _optimizer(subject: Subject) -> Callable[[], Optimized]:
    return lambda: subject.backend.optimize(subject.config)
