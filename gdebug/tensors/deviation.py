"""How far one value is from another, and whether that is more than rounding."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

import numpy as np

from gdebug.tensors.arrays import Array, as_real, chunks, dtype_name, is_integral

Verdict = Literal["none", "values", "nonfinite", "shape", "dtype"]
MASKED = -9e3
"""The smallest mask in use is -10,000, with a score added to it."""
SURELY_MASKED = -1e8
"""From here down it is no quantity, and any other mask may stand in for it."""
_TINY = 1e-140
SEVERITY: tuple[Verdict, ...] = ("none", "values", "nonfinite", "shape", "dtype")


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol·|expected| + of_typical·typical + of_range·range`.

    `typical` is the root mean square of the expected tensor without its outliers, so that one
    mask value of -3e38 does not excuse everything else. `range` is its largest magnitude.
    """

    atol: float = 0.0
    rtol: float = 0.0
    of_typical: float = 0.0
    of_range: float = 0.0
    outliers: float = 0.0
    """The share of elements that may be off by more."""
    any_float: bool = False
    """Two float types count as the same dtype."""

    def wider(self, other: "Tolerance") -> "Tolerance":
        """What either allows, for the same dtypes as this one."""
        *bounds, _ = map(max, astuple(self), astuple(other))
        return Tolerance(*bounds, any_float=self.any_float)  # type: ignore[misc]

    def bounds(self, expected: Any) -> tuple[float, float]:
        """`atol` and `rtol` as numpy's `allclose` takes them, for this expected value."""
        if isinstance(expected, list) and expected:
            expected = expected[0]
        is_numeric = isinstance(expected, np.ndarray) and dtype_name(expected) != "string"
        typical, largest = _magnitudes(expected) if is_numeric else (0.0, 0.0)
        return self.atol + self.of_typical * typical + self.of_range * largest, self.rtol


@dataclass(frozen=True)
class Deviation:
    verdict: Verdict
    expected: str
    actual: str
    absolute: float | None = None
    """The largest difference of one element."""
    relative: float | None = None
    """The norm of the difference over the norm of the expected value. Where there is a mask, the
    larger of that of the unmasked elements and that of the masked, which may be a quantity."""
    cosine: float | None = None
    wrong: int = 0
    """Elements beyond the tolerance."""
    nan: tuple[int, int] = (0, 0)
    inf: tuple[int, int] = (0, 0)


def worst_of(found: Mapping[str, Deviation]) -> tuple[str, Deviation]:
    def badness(name: str) -> tuple[int, float]:
        return SEVERITY.index(found[name].verdict), found[name].absolute or 0.0

    name = max(found, key=badness, default=None)
    return ("", Deviation("none", "", "")) if name is None else (name, found[name])


def deviation(expected: Any, actual: Any, tolerance: Tolerance) -> Deviation:
    types = describe(expected), describe(actual)
    if isinstance(expected, dict) and isinstance(actual, dict):
        if list(expected) != list(actual):
            return Deviation("shape", *types)
        expected, actual = (np.array(list(side.values())) for side in (expected, actual))
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return Deviation("shape", *types)
        items = [deviation(*pair, tolerance) for pair in zip(expected, actual, strict=True)]
        return max(
            items,
            key=lambda item: (SEVERITY.index(item.verdict), item.relative or 0),
            default=Deviation("none", *types),
        )
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return Deviation("none" if expected is None and actual is None else "dtype", *types)
    names = dtype_name(expected), dtype_name(actual)
    if names[0] != names[1] and not (tolerance.any_float and all("float" in n for n in names)):
        return Deviation("dtype", *types)
    if expected.shape != actual.shape:
        return Deviation("shape", *types)
    if names[0] == "string":
        wrong = int((expected != actual).sum())
        return Deviation("values" if wrong else "none", *types, wrong=wrong)
    if expected.dtype.kind == "c":
        expected, actual = (np.stack([side.real, side.imag]) for side in (expected, actual))
    with np.errstate(all="ignore"):
        return _numeric(expected, actual, tolerance, types)


def describe(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return f"{dtype_name(data)}{list(data.shape)}"
    return "nothing" if data is None else f"sequence of {len(data)}"


def has_mask(expected: Array) -> bool:
    """Whether its values from `MASKED` down stand far apart from the rest, as a mask's -1e9 does.
    They would set the scale of every figure, and hide any error of the others."""
    if "float" not in dtype_name(expected):
        return False
    if not any(np.fmin.reduce(as_real(piece)) <= MASKED for piece in chunks(expected)):
        return False
    real = as_real(expected)
    masked, finite = real <= MASKED, np.isfinite(real)
    nearest = float(real.max(initial=-math.inf, where=masked & finite))
    return 0 < 20 * float(np.abs(real).max(initial=0, where=finite & ~masked)) < -nearest < math.inf


def _magnitudes(expected: Array) -> tuple[float, float]:
    """The typical and the largest magnitude, from at most 16,384 elements."""
    stride = expected.size // 16384 + 1 | 1
    sample = as_real(expected.reshape(-1)[::stride]).astype(np.float64)
    sample = np.abs(sample[sample > MASKED] if has_mask(sample) else sample)
    sample = np.sort(sample[(sample > 0) & (sample < 1e30)])
    if not sample.size:
        return 0.0, 0.0
    usual = sample[sample <= 1e3 * sample[(sample.size - 1) // 2]]
    if usual[-1] < 1e-3 * sample[-1] <= 1e-3:  # probabilities: the few large ones set the scale
        usual = sample
    return float(np.sqrt(np.mean(usual**2))), float(usual[-1])


def _norm(vector: Array) -> float:
    """The squares of a float64 can overflow, or vanish."""
    norm = math.sqrt(np.einsum("i,i->", vector, vector))
    if _TINY < norm < math.inf:
        return norm
    largest = float(np.abs(vector).max(initial=0))
    return largest * float(np.linalg.norm(vector / largest)) if 0 < largest < math.inf else largest


def _numeric(
    expected: Array, actual: Array, tolerance: Tolerance, types: tuple[str, str]
) -> Deviation:
    pieces = zip(chunks(expected), chunks(actual), strict=True)
    if all((a == b).all() and np.isfinite(as_real(a)).all() for a, b in pieces):  # most weights
        return Deviation("none", *types, 0.0, 0.0, 1.0 if expected.any() else None)
    floor, _ = tolerance.bounds(expected)
    exact = is_integral(expected) and floor == 0 and tolerance.rtol == 0
    counts = np.zeros(4, np.int64)
    norms, product, masked_sums = np.zeros(3), 0.0, np.zeros(2)
    worst, wrong, misplaced, is_masked = 0.0, 0, 0, has_mask(expected)
    for left, right in zip(chunks(expected), chunks(actual), strict=True):
        a, b = as_real(left).astype(np.float64), as_real(right).astype(np.float64)
        gap = np.abs(a - b)
        if left.dtype.kind in "iu" and left.itemsize == 8:  # float64 has only 53 of their bits
            gap = (np.maximum(left, right) - np.minimum(left, right)).view(np.uint64).astype(float)
        if not math.isfinite(gap.max()):
            counts += [np.isnan(a).sum(), np.isnan(b).sum(), np.isinf(a).sum(), np.isinf(b).sum()]
            finite = np.isfinite(a) & np.isfinite(b)
            misplaced += int((~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum())
            a, b, gap = a[finite], b[finite], gap[finite]
        worst = max(worst, float(gap.max(initial=0)))
        if exact:
            wrong += int((left != right).sum())
        elif worst > floor:
            wrong += int((gap > floor + tolerance.rtol * np.abs(a)).sum())
        if is_masked:
            shown = (a > MASKED) | (b > MASKED)
            doubtful = ~shown & (a > SURELY_MASKED)
            masked_sums += [np.square(side[doubtful]).sum() for side in (a, gap)]
            a, b, gap = a[shown], b[shown], gap[shown]
        norms = np.hypot(norms, [_norm(a), _norm(b), _norm(gap)])
        product += float(np.einsum("i,i->", a, b))
    norm_a, norm_b, norm_gap = norms.tolist()
    relative = norm_gap / norm_a if 0 < norm_a < math.inf else (math.inf if norm_gap else 0.0)
    has_angle = _TINY**2 < norm_a * norm_b < math.inf
    if masked_sums[0]:
        relative = max(relative, math.sqrt(masked_sums[1] / masked_sums[0]))
    verdict: Verdict = "values" if wrong > tolerance.outliers * expected.size else "none"
    nan_a, nan_b, inf_a, inf_b = counts.tolist()
    return Deviation(
        "nonfinite" if misplaced else verdict,
        *types,
        absolute=worst,
        relative=relative,
        cosine=min(1.0, product / (norm_a * norm_b)) if has_angle else None,
        wrong=wrong + misplaced,
        nan=(nan_a, nan_b),
        inf=(inf_a, inf_b),
    )
