"""Reading any array as numbers, a piece at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
CHUNK = 1 << 16  # stays in the cache, and bounds what a temporary can cost


def dtype_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OUST" else array.dtype.name


def is_integral(array: Array) -> bool:
    return dtype_name(array).startswith(("int", "uint", "bool"))


def as_real(array: Array) -> Array:
    """Floats that numpy computes with quickly; magnitudes for complex numbers."""
    if array.dtype in (np.float32, np.float64):
        return array
    if array.dtype.kind == "c":
        return np.abs(array)
    return array.astype(np.float64 if array.dtype.itemsize >= 4 else np.float32)


def chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, CHUNK):
        yield flat[start : start + CHUNK]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of that name, bfloat16, float8 and int4 included."""
    if name == "string":
        return np.dtype(object)
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return found
