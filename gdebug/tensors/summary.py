"""The figures that describe a tensor without showing all of it."""

import math
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gdebug.tables import Result, Row, Table, plain
from gdebug.tensors.arrays import CHUNK, Array, as_real, chunks, dtype_name, is_integral
from gdebug.tensors.window import shortened

BINS = 32
_SHOWN = 8
_BARS = " ▁▂▃▄▅▆▇█"


class Nonfinite(NamedTuple):
    nan: int = 0
    positive: int = 0
    negative: int = 0


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """Statistics of a value. Minimum, maximum, mean, std and histogram are of finite elements."""

    dtype: str
    shape: tuple[int, ...] | None
    device: str
    size: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    histogram: tuple[int, ...] = ()
    """Counts in equal bins from `min` to `max`."""
    first: tuple[str, ...] = ()
    """The first few elements, as text."""
    items: tuple["Summary", ...] = ()
    """Of a sequence, whose length is `size`: its first few tensors."""

    def table(self) -> Table:
        def row(summary: Summary) -> Row:
            shape = "" if summary.shape is None else list(summary.shape)
            figures = (getattr(summary, name) for name in columns[1:])
            return Row((f"{summary.dtype}{shape}", *figures), [row(s) for s in summary.items])

        columns = ("type", "device", "min", "max", "mean", "std", "nan", "inf", "zeros")
        top = max(self.histogram, default=0)
        bars = "".join(_BARS[math.ceil(8 * count / top)] for count in self.histogram if top)
        more = ", …" if self.size > len(self.first) else ""
        notes = [bars, ", ".join(self.first) + more if self.first else ""]
        return Table("Summary", columns, [row(self)], notes=[note for note in notes if note])

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(asdict(self)))


def count_nonfinite(data: Any) -> Nonfinite:
    if isinstance(data, dict):
        data = np.array([item for item in data.values() if isinstance(item, float)])
    if isinstance(data, list):
        return Nonfinite(*map(sum, zip(*map(count_nonfinite, data), strict=True)))
    if not isinstance(data, np.ndarray) or is_integral(data) or dtype_name(data) == "string":
        return Nonfinite()
    nan = positive = negative = 0
    for piece in map(as_real, chunks(data)):
        if not np.isfinite(piece).all():
            nan += int(np.isnan(piece).sum())
            positive += int(np.isposinf(piece).sum())
            negative += int(np.isneginf(piece).sum())
    return Nonfinite(nan, positive, negative)


def summarize(data: Any, device: str = "cpu") -> Summary:
    """Summarize an array, a list of them, a map, or None (an empty optional)."""
    if data is None:
        return Summary("optional", None, device)
    if isinstance(data, dict):
        first = tuple(f"{key}: {item}" for key, item in list(data.items())[:_SHOWN])
        return Summary("map", None, device, len(data), first=first)
    if isinstance(data, list):
        items = tuple(summarize(item, device) for item in data[:_SHOWN])
        nan, *inf = count_nonfinite(data)
        dtype = f"sequence<{items[0].dtype}>" if items else "sequence"
        return Summary(dtype, None, device, len(data), nan=nan, inf=sum(inf), items=items)
    dtype = dtype_name(data)
    first = tuple(map(shortened, data.flat[:_SHOWN]))
    with np.errstate(all="ignore"):
        figures = {} if dtype == "string" else _figures(data)
    return Summary(dtype, data.shape, device, data.size, first=first, **figures)


def _figures(data: Array) -> dict[str, Any]:
    low, high = math.inf, -math.inf
    count = nan = zeros = 0
    for piece in map(as_real, chunks(data)):
        least, most = float(piece.min()), float(piece.max())
        if not math.isfinite(least) or not math.isfinite(most):
            nan += int(np.isnan(piece).sum())
            piece = piece[np.isfinite(piece)]
            least, most = float(piece.min(initial=np.inf)), float(piece.max(initial=-np.inf))
        low, high, count = min(low, least), max(high, most), count + piece.size
        zeros += int(np.count_nonzero(piece == 0))
    figures: dict[str, Any] = {"nan": nan, "inf": data.size - count - nan, "zeros": zeros}
    if count == 0:
        return figures
    if is_integral(data) and data.dtype.kind in "iub":  # exact beyond 2**53
        figures |= {"min": int(data.min()), "max": int(data.max())}
    else:
        exact = int if is_integral(data) else float
        figures |= {"min": exact(low), "max": exact(high)}
    if low == high:
        return figures | {"mean": low, "std": 0.0, "histogram": (count,)}
    bins = int(min(BINS, high - low + 1)) if is_integral(data) else BINS
    return figures | _spread(data, low, high, bins, count)


def _spread(data: Array, low: float, high: float, bins: int, count: int) -> dict[str, Any]:
    """Mean, std and histogram. Pieces are centred first, so a large offset costs no digits."""
    histogram = np.zeros(bins + 1, np.int64)
    unit = max(abs(low), abs(high))
    wide = not 1e-15 < unit < 1e15  # squares would leave float32's range
    unit = unit if wide else 1.0
    low, high = low / unit, high / unit
    seen, mean, squares = 0, 0.0, 0.0
    for piece in map(as_real, chunks(data)):
        if count < data.size:
            piece = piece[np.isfinite(piece)]
        if not piece.size:
            continue
        if wide:
            piece = piece.astype(np.float64) / unit
        ones = _ones(piece.dtype)[: piece.size]  # a dot product sums faster than `sum`
        centre = float(piece.dtype.type(piece @ ones / piece.size))
        centred = piece - centre
        residue = float(centred @ ones) / piece.size
        own = float(centred @ centred) - piece.size * residue**2
        shift, total = centre + residue - mean, seen + piece.size
        squares += own + shift**2 * seen * piece.size / total
        mean, seen = mean + shift * piece.size / total, total
        np.subtract(piece, low, out=centred)
        centred *= bins / (high - low)
        histogram += _count_bins(centred.astype(np.uint8))[: bins + 1]
    histogram[-2] += histogram[-1]  # the maximum belongs to the last bin
    return {
        "mean": mean * unit,
        "std": math.sqrt(max(squares, 0) / count) * unit,
        "histogram": tuple(histogram[:-1].tolist()),
    }


@cache
def _ones(dtype: np.dtype[Any]) -> Array:
    return np.ones(CHUNK, dtype)


def _count_bins(bins: Array) -> Array:
    """Counting is the slowest part of a summary, so long runs are counted two bytes at a time."""
    if bins.size % 2 or bins.size < 8192:
        return np.bincount(bins, minlength=BINS + 1)
    pairs = np.bincount(bins.view(np.uint16), minlength=256 * (BINS + 1))
    table = pairs.reshape(BINS + 1, 256)[:, : BINS + 1]
    return np.asarray(table.sum(0) + table.sum(1))
