"""Whole runs of one model under different passes, each judged against the unoptimized run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gdebug.backend.optimized import PrecisionLoss
from gdebug.backend.subject import Subject
from gdebug.errors import CrashError, GdebugError, OptimizerError, RunError
from gdebug.tensors.deviation import SEVERITY, Tolerance, deviation
from gdebug.verdicts.compare import compare, resynchronizes
from gdebug.verdicts.tolerances import Overrides, default_tolerances, for_gradients, random_values

Symptom = Literal["none", "values", "shape", "dtype", "nonfinite", "load", "run", "crash"]
FAILURES = (OptimizerError, RunError, CrashError)


@dataclass(frozen=True)
class Outcome:
    symptom: Symptom
    detail: str = ""

    @property
    def is_error(self) -> bool:
        """The model gave no outputs at all."""
        return self.symptom in ("load", "run", "crash")


def outcome_of(error: GdebugError) -> Outcome:
    if isinstance(error, CrashError):
        return Outcome("crash", str(error).partition(" The next call")[0])
    return Outcome("load" if isinstance(error, OptimizerError) else "run", str(error))


class Trials:
    def __init__(self, subject: Subject, overrides: Overrides) -> None:
        self.subject, self.overrides, self.exported = subject, overrides, subject.exported.graph
        allowed = default_tolerances(self.exported, overrides, subject.exported.tf32())
        self.tolerances: dict[str, Tolerance] = {
            name: replace(allowed[name], any_float=subject.loses >= PrecisionLoss.FLOAT)
            for name in self.exported.outputs
            if name in allowed
        }
        self._is_random = bool(random_values(self.exported))
        self._is_resynchronized = resynchronizes(subject, overrides)
        if self._is_resynchronized:  # any difference at all is then judged value by value
            self.tolerances = dict.fromkeys(self.tolerances, Tolerance())
        self.actual: Mapping[str, Any] | None = None
        self._outcomes: dict[tuple[frozenset[str], frozenset[str]], Outcome] = {}
        self.expected: Mapping[str, Any] = {}
        self.unoptimized = Outcome("none")
        try:
            self.expected = subject.outputs(optimize=False)
        except FAILURES as error:
            self.unoptimized = outcome_of(error)
        self.tolerances |= for_gradients(self.exported, self.tolerances, self.expected)

    @property
    def count(self) -> int:
        return len(self._outcomes)

    def without(self, off: Collection[str] = (), last: Collection[str] = ()) -> Outcome:
        """What happens with these passes off as well."""
        key = frozenset(off), frozenset(last)
        if key not in self._outcomes:
            try:
                self._outcomes[key] = self._try(self.subject.without(off), last)
            except FAILURES as error:
                self._outcomes[key] = outcome_of(error)
        return self._outcomes[key]

    def judged_by(self, tolerances: Mapping[str, Tolerance]) -> Outcome:
        """The present setting's outcome, under what a comparison found that rounding explains."""
        if not self._is_resynchronized and not self._is_random:
            self.tolerances.update(tolerances)
            self._outcomes.clear()
        return self.without()

    def _try(self, subject: Subject, last: Collection[str]) -> Outcome:
        if subject.config != self.subject.config or last:
            outputs = subject.outputs(last=last)
        else:
            outputs = self.actual = self.actual or subject.outputs()
        found = {
            name: deviation(self.expected[name], outputs[name], tolerance)
            for name, tolerance in self.tolerances.items()
            if name in outputs
        }
        flipped = self._is_resynchronized and any(d.verdict == "values" for d in found.values())
        # Only a stepped run can give both graphs the same draws, or tell a flip from a fault.
        if (self._is_random or flipped) and not last:
            found = {name: d for name, d in found.items() if not flipped or d.verdict != "values"}
            right = subject.backend.optimize(subject.config).graph
            rows = compare(subject, right, self.overrides, outputs).rows
            found |= {row.name: row for row in rows if row.name in outputs and not row.ok}
        if not found:
            return Outcome("none")
        name, worst = max(found.items(), key=lambda pair: SEVERITY.index(pair[1].verdict))
        details = {
            "none": "",
            "values": f"{worst.wrong:,} elements are off, by up to {worst.absolute or 0:.3g}",
            "nonfinite": f"it has {worst.nan[1]:,} NaN and {worst.inf[1]:,} Inf where "
            f"{worst.nan[0]:,} and {worst.inf[0]:,} are expected",
        }
        detail = details.get(worst.verdict, f"it is {worst.actual} instead of {worst.expected}")
        return Outcome(worst.verdict, detail and f'The output "{name}" is wrong: {detail}.')
