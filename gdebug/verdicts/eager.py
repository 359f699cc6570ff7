"""Checking an export against what the model gave in its own framework."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gdebug.backend.reference import EagerRecord
from gdebug.graph.model import Source
from gdebug.tensors.deviation import Deviation, Tolerance, deviation, worst_of
from gdebug.verdicts.tolerances import is_faint, largest_finite

_NOISE = 1e-5
"""Of the largest gradient: below it, autograd's own may be only rounding."""


@dataclass(frozen=True)
class ExportCheck:
    """The exported graph's outputs against eager mode."""

    output: str
    """The output that is furthest off."""
    deviation: Deviation
    module: str | None = None
    """The first module whose result differs; '' for the model's own `forward`."""
    is_gradient: bool = False
    """`output` is a parameter, and its gradient was compared with autograd's."""
    node: str | None = None
    """The exported node at which it first differs."""
    call: str | None = None
    """The torch function that this node stands for, or that the export lacks."""
    lacking: Source | None = None
    """The line of a call that has an effect only in eager mode."""
    line: Source | None = None
    """That of `call`, where the node has another or none, as in a helper or under `no_grad`."""

    @property
    def ok(self) -> bool:
        return self.deviation.verdict == "none"

    def __str__(self) -> str:
        error = self.deviation.absolute or 0
        if self.is_gradient:
            verdict = (
                "The gradients agree with" if self.ok else f'The gradient of "{self.output}" is not'
            )
            return f"{verdict} autograd's (largest error {error:.2g})."
        if (
            self.ok
            and self.deviation.cosine is None
            and any(self.deviation.nan + self.deviation.inf)
        ):
            return "The export gives NaN or Inf where eager PyTorch does."
        if self.ok:
            return f"The export agrees with eager PyTorch (largest error {error:.2g})."
        if self.module is None and self.deviation.verdict == "dtype":
            found = f"{self.deviation.actual} instead of {self.deviation.expected}"
            return f'The export differs from eager PyTorch at "{self.output}": it is {found}.'
        if self.module is None:
            return f'The export differs from eager PyTorch at "{self.output}".'
        where = f'the module "{self.module}"' if self.module else "the model's own forward"
        if self.lacking:
            lacks = f"it lacks the effect of {self.call}, which eager mode calls in {where}"
            return f'The export differs from eager PyTorch at "{self.output}": {lacks}.'
        where = f"{self.call}, called in {where}" if self.call else where
        return f'The export differs from eager PyTorch at "{self.output}", first in {where}.'


def check_gradients(
    record: EagerRecord, gradients: Mapping[str, Any], is_lossy: bool
) -> tuple[ExportCheck | None, list[str]]:
    """By parameter, where the exported graph is only the forward pass. With it come those that
    are too small beside the largest to be judged."""
    share, largest = 2e-2 if is_lossy else 1e-4, largest_finite(record.gradients.values())
    wide, found, faint = Tolerance(atol=share * largest, rtol=10 * share), {}, []
    for name, data in gradients.items():
        if (expected := record.gradients.get(name)) is None:
            continue
        found[name] = own = deviation(expected, data, wide)
        if is_faint(own, share):
            size = largest_finite([expected])
            if size > _NOISE * largest and _is_systematic(own):
                found[name] = deviation(expected, data, replace(wide, atol=share * size))
            else:
                faint.append(name)
    return ExportCheck(*worst_of(found), is_gradient=True) if found else None, faint


def _is_systematic(found: Deviation) -> bool:
    """Another sign or another scale: rounding of that size would turn the gradient aside."""
    return abs(found.cosine or 0) > 0.995 and (found.relative or 0) > 0.3
