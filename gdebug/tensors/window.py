"""A bounded two-dimensional part of a tensor: all of it that ever reaches the browser."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdebug.errors import UsageError
from gdebug.tensors.arrays import as_real, dtype_name, is_integral

_SIDE = 64
_LONGEST = 80


@dataclass(frozen=True)
class Window:
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """The axes that run down and across."""
    start: tuple[int, ...]
    """The index of the top left cell, for every axis."""
    cells: list[list[Any]]
    """Exact. Complex numbers are text."""


def shortened(item: object) -> str:
    text = str(item)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"


def cut_window(
    data: Any,
    axes: Sequence[int] | None = None,
    start: Sequence[int] = (),
    item: int = 0,
    to_host: Callable[[Any], Any] = np.asarray,
) -> Window:
    """Up to 64 × 64 cells. `item` picks from a sequence; `to_host` gets only the part."""
    if isinstance(data, list):
        data = data[min(max(item, 0), len(data) - 1)] if data else None
    if 0 in getattr(data, "shape", (0,)):
        return Window(tuple(getattr(data, "shape", ())), (), (), [])
    if axes is None:
        long = [axis for axis, size in enumerate(data.shape) if size > 1]
        axes = (long if len(long) > 1 else range(data.ndim))[-2:]
    if len(set(axes)) != len(axes) or len(axes) > 2 or not all(0 <= a < data.ndim for a in axes):
        raise UsageError(f"{list(axes)} are not two axes of a tensor of shape {list(data.shape)}.")
    padded = (*start, *[0] * data.ndim)
    corner = tuple(min(max(at, 0), size - 1) for at, size in zip(padded, data.shape, strict=False))
    index: Any = [slice(at, at + (_SIDE if axis in axes else 1)) for axis, at in enumerate(corner)]
    part = np.moveaxis(to_host(data[(*index, ...)]), list(axes), range(len(axes)))
    part = part.reshape(part.shape[0] if len(axes) == 2 else 1, -1)
    if dtype_name(part) == "string":
        cells = [[shortened(cell) for cell in row] for row in part]
    elif part.dtype.kind == "c":
        cells = [[str(cell).strip("()") for cell in row] for row in part]
    elif is_integral(part):
        cells = (part if part.dtype.kind in "iub" else part.astype(np.int64)).tolist()
    else:
        cells = as_real(part).tolist()
    return Window(tuple(data.shape), tuple(axes), corner, cells)
