"""Telling rounding from a fault.

Being as near to float64 as eager mode is does not settle it: a model can be another model in
float64, through `finfo` or its random draws. So the difference must also be one that eager mode
itself shows when its roundings fall otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gdebug.backend.capabilities import Inputs, require
from gdebug.backend.subject import Subject
from gdebug.progress import report
from gdebug.tensors.arrays import Array, as_real
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.verdicts.criterion import Outputs

_RERUNS = 8
_STEADY = 1e-4
_MARGIN = 3.0
"""How many times further than eager mode the compiled model may be."""


def _wide(data: Any) -> Array:
    return (
        data.astype(np.complex128) if data.dtype.kind == "c" else as_real(data).astype(np.float64)
    )


def _gaps(one: Any, other: Any) -> Array:
    """The norm of the difference and its largest element. Inf if NaN or Inf are in other places."""
    if getattr(one, "shape", None) != getattr(other, "shape", ()):
        return np.full(2, np.inf)
    a, b = _wide(one), _wide(other)
    with np.errstate(all="ignore"):
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        gap = np.where(np.isnan(gap), np.inf, gap)
        return np.array([np.linalg.norm(gap), gap.max(initial=0)])


@dataclass(frozen=True)
class Rounding:
    subject: Subject
    inputs: Inputs
    expected: Outputs
    actual: Outputs

    def _exact(self, name: str) -> Any:
        exact = require(self.subject.can.compiler).exact(self.subject.config, self.inputs)
        return None if exact is None else exact.get(name)

    def is_steady(self, name: str) -> bool:
        """Whether eager mode's result is float64's, and so not the noise of a sum that cancels."""
        exact = self._exact(name)
        if exact is None:
            return False
        return bool(_gaps(self.expected[name], exact)[0] < _STEADY * np.linalg.norm(_wide(exact)))

    def explains(self, name: str, allowed: Tolerance) -> bool:
        report("Running the model in float64")
        expected, actual, exact = self.expected[name], self.actual[name], self._exact(name)
        if exact is None:
            return False
        own, eager = _gaps(actual, exact), _gaps(expected, exact)
        is_right = deviation(exact, actual, replace(allowed, any_float=True)).verdict == "none"
        gap, spread = _gaps(actual, expected), np.zeros(2)
        # Kernels compute the 16-bit types in float32, so only there is an overflow rightly lost.
        types = {value.dtype for value in self.subject.exported.graph.values.values()}
        is_explicable = np.isfinite(gap).all() or not types.isdisjoint(("float16", "bfloat16"))
        if is_right and own[0] < eager[0] and is_explicable:
            return True
        rerun = require(self.subject.can.compiler).rounded_anew
        for seed in range(_RERUNS if np.isfinite(gap).all() else 0):
            report(f"Running the model with other roundings: run {seed + 1}")
            other = (rerun(self.subject.config, self.inputs, seed) or {}).get(name)
            if other is not None and np.isfinite(moved := _gaps(other, expected)).all():
                spread, eager = np.maximum(spread, moved), np.maximum(eager, _gaps(other, exact))
            if (gap <= _MARGIN * spread).all() and (own <= _MARGIN * eager).all():
                return True
        return False

    def furthest(self) -> str:
        shared = (name for name in self.expected if name in self.actual)
        return max(shared, key=lambda name: _gaps(self.expected[name], self.actual[name])[0])

    def figures(self, name: str) -> str:
        """A sentence on one output."""
        if (exact := self._exact(name)) is None:
            return "The model does not run in float64, so rounding could not be ruled out."
        wide = _wide(exact)
        size = float(np.linalg.norm(wide[np.isfinite(wide)])) or 1.0
        own, eager = (_gaps(side[name], exact)[0] / size for side in (self.actual, self.expected))
        return (
            f'Against float64, "{name}" has a relative error of {own:.2g} compiled, and of '
            f"{eager:.2g} in eager mode."
        )

    def excuse(self, found: dict[str, Deviation], allowed: Mapping[str, Tolerance]) -> str:
        """If rounding explains all the outputs that differ, they pass, and this says so."""
        wrong = [name for name, each in found.items() if each.verdict != "none"]
        are_numbers = all(found[name].verdict in ("values", "nonfinite") for name in wrong)
        if not (wrong and are_numbers and all(self.explains(n, allowed[n]) for n in wrong)):
            return ""
        worst = max(wrong, key=lambda name: found[name].relative or 0.0)
        count, most = found[worst].wrong, found[worst].absolute or 0.0
        found |= {name: replace(found[name], verdict="none", wrong=0) for name in wrong}
        return (
            f'{count:,} elements of "{worst}" differ by up to {most:.3g}, but that is rounding, '
            f"which the model magnifies. {self.figures(worst)}"
        )
