"""What the user asks of a verdict, and the metrics that say how far two runs are apart."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gdebug.errors import UsageError, suggestion
from gdebug.tables import quoted_few
from gdebug.tensors.arrays import Array, as_real, dtype_name
from gdebug.tensors.deviation import MASKED, SURELY_MASKED, has_mask
from gdebug.tensors.summary import count_nonfinite

Outputs = Mapping[str, Any]
Metric = str | Callable[[dict[str, Any], dict[str, Any]], float]
LOSSY_LIMIT = 0.05
"""The relative error that the outputs may have behind a stage that loses precision."""
_FEWEST_LABELS = 100
"""So that a few flips at a threshold stay a small share, however sparse the mask."""
_TITLES = {"relative": "relative error", "cosine": "cosine error", "top1": "top-1 error"}
METRICS = tuple(_TITLES)
_ONE_SCORE = "Not judged by the {}, as a row holds one score: {}."
_ONE_ROW = (
    "The {} takes {} for one row of classes. If it holds a score for each sample, those were not "
    "judged."
)
_NEEDS = {
    "top1": "two or more classes along its last axis: the argmax of one score never differs",
    "cosine": "two or more numbers along its last axis: the cosine of one tells only its sign",
}


@dataclass(frozen=True)
class Criterion:
    """`atol` and `rtol` bound each element, as in numpy's `allclose`. `limit` bounds `metric`."""

    atol: float | None = None
    rtol: float | None = None
    metric: Metric | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "limit"):
            bound = getattr(self, name)
            is_number = isinstance(bound, Real) and not isinstance(bound, bool)
            if bound is not None and not (is_number and bound >= 0):
                raise UsageError(f"{name} must be a number from 0 up, not {bound!r}.")
            object.__setattr__(self, name, None if bound is None else float(bound))
        is_known = isinstance(self.metric, str) and self.metric in _TITLES
        if not (is_known or self.metric is None or callable(self.metric)):
            raise UsageError(
                f"metric= takes {', '.join(map(repr, _TITLES))} or a function of (expected, "
                f"actual), not {self.metric!r}.{suggestion(self.metric, _TITLES)}"
            )

    @property
    def is_elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def is_default(self) -> bool:
        """It states no bound. A metric alone changes only the figure that is shown."""
        return self.limit is None and not self.is_elementwise

    @property
    def title(self) -> str:
        if callable(self.metric):
            return f"error by {getattr(self.metric, '__name__', 'your metric')}"
        return _TITLES[self.metric or "relative"]

    def measure(self, expected: Outputs, actual: Outputs, relative: float) -> float:
        """The metric of outputs with equal shapes, whose relative error is known already."""
        if callable(self.metric):
            return _users(self.metric, expected, actual)
        if self.metric in (None, "relative") or math.isnan(relative):
            return relative
        of_rows = _cosine if self.metric == "cosine" else _top1
        pairs = [pair for name in expected for pair in _arrays(expected[name], actual[name])]
        if pairs and all(_is_one_score(data) for data, _ in pairs):
            raise UsageError(
                f'metric="{self.metric}" needs an output with {_NEEDS[self.metric]}. '
                'Use "relative", or give a function with your threshold.'
            )
        with np.errstate(all="ignore"):
            return max((_error(of_rows, *pair) for pair in pairs), default=0.0)

    def describe_blind_spots(self, expected: Outputs) -> str:
        """Of the outputs that only the metric is to judge, and that it cannot. Else ''."""
        if self.limit is None or self.is_elementwise or self.metric not in ("cosine", "top1"):
            return ""

        def naming(text: str, applies: Callable[[Array], bool]) -> str:
            parts = ((name, part) for name, it in expected.items() for part, _ in _arrays(it, it))
            listed = quoted_few(list(dict.fromkeys(name for name, part in parts if applies(part))))
            return listed and text.format(self.title, listed)

        flat = naming(_ONE_ROW, _is_one_row) if self.metric == "top1" else ""
        return f"{naming(_ONE_SCORE, _is_one_score)} {flat}".strip()


def _is_one_row(data: Array) -> bool:
    return not holds_labels(data) and data.ndim == 1 and data.size > 1


def _is_one_score(data: Array) -> bool:
    return not holds_labels(data) and data.shape[-1:] <= (1,)


def _users(metric: Callable[..., Any], expected: Outputs, actual: Outputs) -> float:
    try:
        error = float(metric(dict(expected), dict(actual)))
    except Exception as cause:
        raise UsageError(
            "metric= must take two dicts of arrays by output name, and return a number. "
            f"With the outputs {', '.join(expected)} it gave {type(cause).__name__}: {cause}"
        ) from cause
    return math.inf if math.isnan(error) else error


def _arrays(expected: Any, actual: Any) -> Iterator[tuple[Array, Array]]:
    if isinstance(expected, dict):
        yield np.array(list(expected.values())), np.array(list(actual.values()))
    elif isinstance(expected, list):
        for pair in zip(expected, actual, strict=True):
            yield from _arrays(*pair)
    elif expected is not None and expected.size:
        yield expected, actual


def has_no_number(data: Any) -> bool:
    return isinstance(data, np.ndarray) and 0 < data.size == sum(count_nonfinite(data))


def holds_labels(data: Any) -> bool:
    """Class 101 is no nearer to class 100 than class 7 is. Narrower integers are quantized."""
    labels = ("string", "bool", "int32", "int64", "uint32", "uint64")
    return isinstance(data, np.ndarray) and dtype_name(data) in labels


def label_error(wrong: int, labels: Array) -> float:
    """A share of the elements that tell something, or a sparse mask could vanish unseen."""
    if not wrong:
        return 0.0
    rare = labels.size - int(np.unique(labels, return_counts=True)[1].max())
    return min(1.0, wrong / min(labels.size, max(2 * rare, _FEWEST_LABELS)))


def _error(of_rows: Callable[[Array, Array], Array], expected: Array, actual: Array) -> float:
    if holds_labels(expected):
        return label_error(int(np.count_nonzero(expected != actual)), expected)
    width = expected.shape[-1] if expected.ndim else 1
    return float(np.mean(of_rows(*(as_real(a).reshape(-1, width) for a in (expected, actual)))))


def _cosine(expected: Array, actual: Array) -> Array:
    finite = np.isfinite(expected) & np.isfinite(actual)
    if has_mask(expected):
        is_same = (expected <= SURELY_MASKED) | np.isclose(as_real(actual), as_real(expected), 0.01)
        finite &= (expected > MASKED) | (actual > MASKED) | ~is_same
    a, b = (np.where(finite, side, 0).astype(np.float64) for side in (expected, actual))
    x, y = (side / np.abs(side).max(-1, keepdims=True) for side in (a, b))  # or squares overflow
    norms = np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1)
    errors = np.where(norms > 0, 1 - np.einsum("ij,ij->i", x, y) / norms, 1.0)
    return np.where((a == b).all(-1), 0.0, np.maximum(errors, 0.0))


def _top1(expected: Array, actual: Array) -> Array:
    return np.asarray(expected.argmax(-1) != actual.argmax(-1))
