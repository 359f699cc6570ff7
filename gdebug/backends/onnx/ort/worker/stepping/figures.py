"""Summaries and windows of large values, computed on the device that holds them.

A device is trusted with a dtype only once it has summarized a sample as the host does. Some have
no kernel for an op, and a shader may assume that there is no NaN.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gdebug.backends.onnx.ort.worker.settings import FIGURE_DTYPES, figure_file
from gdebug.backends.onnx.ort.worker.values import SessionValue, to_feed
from gdebug.tensors.arrays import Array, numpy_dtype
from gdebug.tensors.summary import BINS, Nonfinite, Summary, summarize
from gdebug.tensors.window import Window, cut_window

Found = TypeVar("Found")
RunModel = Callable[[str, bytes, Sequence[SessionValue]], SessionValue]
"""Given a device, a model and its inputs."""
_LEAST_BYTES = 256 << 10
"""A smaller value is copied to the host sooner than the kernels are launched."""
_PIECE = 1 << 18
"""Counts in float32 are exact, and comparing a piece with each bin's edge takes 40 MiB."""
_FINITE, _POSITIVE, _NEGATIVE, _ZEROS, _TOTAL, _SQUARES, _LOW, _HIGH, _PAST = range(9)


class _OnDevice:
    """Enough of an array to cut a window from."""

    def __init__(self, value: SessionValue, device: str, run: RunModel) -> None:
        assert value.shape is not None
        self._value, self._device, self._run = value, device, run
        self.shape, self.ndim, self.size = value.shape, len(value.shape), math.prod(value.shape)

    def _result(self, name: str, *arguments: Array) -> Array:
        feeds = [self._value, *map(SessionValue, arguments)]
        model = Path(figure_file(name, self._value.dtype)).read_bytes()
        found: Array = self._run(self._device, model, feeds).fetch()
        return found

    def __getitem__(self, index: Sequence[Any]) -> Array:
        bounds = np.array([(part.start, part.stop) for part in index[: self.ndim]], np.int64)
        return self._result("slice", bounds[:, 0].copy(), bounds[:, 1].copy())

    def _scan(self, scale: float = 1, centre: float = 0, bins: Sequence[float] = ()) -> Array:
        """One row of figures for each piece. `bins` has the scaled minimum and maximum."""
        edges = np.arange(1, BINS if bins else 2, dtype=np.float32)[:, None]
        least, density = (bins[0], BINS / (bins[1] - bins[0])) if bins else (0, 0)
        numbers = [np.array([n], np.float32) for n in (scale, centre, density, least)]
        step = _PIECE if bins else 8 * _PIECE
        ends = (np.array([[at], [at + step]], np.int64) for at in range(0, self.size, step))
        rows = [self._result("figures", *end, *numbers[:3], edges, numbers[3]) for end in ends]
        return np.array(rows, np.float64)

    def nonfinite(self) -> Nonfinite:
        finite, positive, negative = map(int, self._scan()[:, :_ZEROS].sum(0))
        return Nonfinite(self.size - finite - positive - negative, positive, negative)

    def summary(self) -> Summary:
        rows = self._scan()
        count, positive, negative, zeros = map(int, rows[:, :_TOTAL].sum(0))
        low, high = float(rows[:, _LOW].min()), float(rows[:, _HIGH].max())
        figures: dict[str, Any] = {"zeros": zeros, "inf": positive + negative}
        figures["nan"] = self.size - count - figures["inf"]
        if count:
            figures |= {"min": low, "max": high, **self._spread(low, high, count)}
        first = summarize(self._corner()).first
        return Summary(
            self._value.dtype, self.shape, self._device, self.size, first=first, **figures
        )

    def _spread(self, low: float, high: float, count: int) -> dict[str, Any]:
        if low == high:
            return {"mean": low, "std": 0.0, "histogram": (count,)}
        scale = 2.0 ** -min(max(math.frexp(max(-low, high))[1], -100), 100)  # squares must fit
        centre = float(np.float32(self._scan(scale)[:, _TOTAL].sum() / count))
        sums = self._scan(scale, centre, (low * scale, high * scale)).sum(0)
        rest = float(sums[_TOTAL]) / count
        return {
            "mean": (centre + rest) / scale,
            "std": math.sqrt(max(sums[_SQUARES] / count - rest**2, 0)) / scale,
            "histogram": tuple(map(int, -np.diff([count, *sums[_PAST:], 0]))),
        }

    def _corner(self) -> Array:
        """A block that begins with the first eight elements."""
        index, wanted = list[slice](), 8
        for size in reversed(self.shape):
            index.insert(0, slice(0, wanted))
            wanted = -(-wanted // size)
        return self[index]


class DeviceFigures:
    """Each method gives None where the host has to do it."""

    def __init__(self, run: RunModel) -> None:
        self._run = run
        self._trusted: dict[tuple[str, str], bool] = {}

    def _of(self, value: SessionValue) -> _OnDevice | None:
        if value.device == "cpu" or value.dtype not in FIGURE_DTYPES or value.nbytes < _LEAST_BYTES:
            return None
        if (kind := (value.device, value.dtype)) not in self._trusted:
            self._trusted[kind] = self._agrees(*kind)
        return _OnDevice(value, value.device, self._run) if self._trusted[kind] else None

    def _agrees(self, device: str, dtype: str) -> bool:
        tiny = 6e-8 if dtype == "float16" else 1e-40  # a device may flush a subnormal to zero
        items = [np.nan, np.inf, -np.inf, 0, tiny, -3, 0.25, 5, np.nan, 1.5]
        sample = np.array(items, numpy_dtype(dtype)).reshape(2, 5)
        expected = summarize(sample, device)
        try:
            found = _OnDevice(SessionValue(to_feed(sample)), device, self._run).summary()
        except Exception:
            return False
        exact = ("nan", "inf", "zeros", "min", "max", "histogram", "first")
        return all(getattr(found, name) == getattr(expected, name) for name in exact) and bool(
            np.allclose([found.mean or 0, found.std or 0], [expected.mean or 0, expected.std or 0])
        )

    def _tried(self, value: SessionValue, work: Callable[[_OnDevice], Found]) -> Found | None:
        with contextlib.suppress(Exception):  # as when the device is full
            if there := self._of(value):
                return work(there)
        return None

    def summary(self, value: SessionValue) -> Summary | None:
        return self._tried(value, _OnDevice.summary)

    def nonfinite(self, value: SessionValue) -> Nonfinite | None:
        return self._tried(value, _OnDevice.nonfinite)

    def window(self, value: SessionValue, request: Mapping[str, Any]) -> Window | None:
        return self._tried(value, lambda there: cut_window(there, **request))
