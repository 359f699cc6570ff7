"""Between numpy and OrtValue, for the dtypes that numpy lacks too."""

import contextlib
import ctypes
import math
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime as ort

from gdebug.backends import cuda_driver
from gdebug.errors import RunError
from gdebug.tensors.arrays import Array, dtype_name, numpy_dtype

# numpy's name → ONNX Runtime's name, ONNX's type number, bits
_FOREIGN = {
    "bfloat16": ("bfloat16", 16, 16),
    "float8_e4m3fn": ("float8e4m3fn", 17, 8),
    "float8_e4m3fnuz": ("float8e4m3fnuz", 18, 8),
    "float8_e5m2": ("float8e5m2", 19, 8),
    "float8_e5m2fnuz": ("float8e5m2fnuz", 20, 8),
    "uint4": ("uint4", 21, 4),
    "int4": ("int4", 22, 4),
    "float4_e2m1fn": ("float4e2m1", 23, 4),
    "float8_e8m0fnu": ("float8e8m0", 24, 8),
    "uint2": ("uint2", 25, 2),
    "int2": ("int2", 26, 2),
}
_NAMES = {"float": "float32", "double": "float64"} | {v[0]: k for k, v in _FOREIGN.items()}


def is_plain_tensor(ort_type: str) -> bool:
    """Strings, sequences, maps and optionals cannot be made as an OrtValue from Python."""
    return ort_type.startswith("tensor(") and ort_type != "tensor(string)"


def is_foreign_type(ort_type: str) -> bool:
    """Whether numpy lacks the dtype of such a tensor."""
    return _NAMES.get(ort_type[7:-1].lower()) in _FOREIGN


def dtype_of(value: Any) -> str:
    name = str(value.data_type())[7:-1].lower()
    return _NAMES.get(name, name)


@lru_cache(maxsize=1024)
def size_in_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    bits = _FOREIGN[dtype][2] if dtype in _FOREIGN else 8 * numpy_dtype(dtype).itemsize
    return (int(math.prod(shape)) * bits + 7) // 8


def raw_bytes(value: Any) -> Array:
    """The storage of a host OrtValue, valid while the value lives."""
    size = size_in_bytes(dtype_of(value), tuple(value.shape()))
    if not size:
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(value.data_ptr()))


def from_raw(raw: Array, dtype: str, shape: Any, as_ort: bool = True) -> Any:
    """A feed from bytes as ONNX stores them. It borrows them where it can."""
    if dtype not in _FOREIGN:
        array = raw.view(dtype).reshape(shape)
        return ort.OrtValue.ortvalue_from_numpy(array) if as_ort else array
    try:
        value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), _FOREIGN[dtype][1])
    except Exception as error:
        raise RunError(f"ONNX Runtime {ort.__version__} takes no {dtype} from Python.") from error
    raw_bytes(value)[:] = raw
    return value


def is_foreign(value: Any) -> bool:
    """Whether numpy lacks its dtype."""
    return dtype_of(value) in _FOREIGN


def foreign_to_host(value: Any) -> Any:
    kind = _FOREIGN[dtype_of(value)][1]
    host = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape()), kind)
    try:
        host.update_inplace(value)
    except TypeError:  # older builds copy only from numpy
        if not cuda_driver.copy_to_host(host.data_ptr(), value.data_ptr(), raw_bytes(host).size):
            raise RunError(
                f"ONNX Runtime {ort.__version__} cannot read {dtype_of(value)} from the card. "
                "`gdebug runtimes add cuda` brings a newer build."
            ) from None
    return host


def to_feed(data: Any, as_ort: bool = False) -> Any:
    """`data` as `run` takes it; with `as_ort`, every numeric tensor is an OrtValue."""
    if not isinstance(data, np.ndarray):
        return data
    dtype = dtype_name(data)
    if dtype == "string" or not (as_ort or dtype in _FOREIGN):
        return data
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if dtype in _FOREIGN and (bits := _FOREIGN[dtype][2]) < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        padded = np.append(raw & (1 << bits) - 1, np.zeros(-raw.size % len(shifts), np.uint8))
        raw = (padded.reshape(-1, len(shifts)) << shifts).sum(axis=1, dtype=np.uint8)
    return from_raw(raw, dtype, data.shape)


def to_python(value: Any, copy: bool = False) -> Any:
    """An array for a host OrtValue; anything else as it is."""
    if not isinstance(value, ort.OrtValue):
        return value
    dtype, shape = dtype_of(value), value.shape()
    if dtype not in _FOREIGN:
        return np.array(value.numpy()) if copy else value.numpy()
    raw, bits = raw_bytes(value).copy(), _FOREIGN[dtype][2]
    if bits < 8:
        spread = raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        raw = spread.reshape(-1)[: math.prod(shape)]
    return raw.view(numpy_dtype(dtype)).reshape(shape)


_DTYPE_NAMES: dict[Any, str] = {}


class SessionValue:
    """A value as a session takes it: an array, or an OrtValue on a device or of a foreign type."""

    __slots__ = (
        "_binding",
        "_index",
        "copies",
        "device",
        "dtype",
        "kind",
        "nbytes",
        "shape",
        "value",
    )
    shape: tuple[int, ...] | None

    def __init__(
        self, value: Any, device: str = "cpu", binding: Any = None, index: int = 0
    ) -> None:
        """A WebGPU value comes back to the host only through the `binding` that made it."""
        if isinstance(value, np.ndarray):
            if value.dtype not in _DTYPE_NAMES:
                _DTYPE_NAMES[value.dtype] = dtype_name(value)
            dtype, self.shape, self.nbytes = _DTYPE_NAMES[value.dtype], value.shape, value.nbytes
        elif isinstance(value, ort.OrtValue):
            dtype, self.shape = dtype_of(value), tuple(value.shape())
            self.nbytes = size_in_bytes(dtype, self.shape)
            if device == "cpu" and dtype not in _FOREIGN:
                value, binding = to_python(value, copy=True), None
        elif isinstance(value, list):
            has_type = value and isinstance(value[0], np.ndarray)
            dtype = f"sequence<{dtype_name(value[0])}>" if has_type else "sequence"
            self.shape, self.nbytes = None, sum(getattr(item, "nbytes", 0) for item in value)
        else:
            dtype, self.shape, self.nbytes = "optional" if value is None else "map", None, 0
        self.value, self.dtype, self.device = value, dtype, device
        self.kind = dtype, self.shape and len(self.shape)
        self._binding, self._index = binding, index
        self.copies: dict[str, Any] | None = None
        """By card, for a weight that is to stay on those that read it."""

    def bindable(self, device: str) -> Any:
        kind, _, index = device.partition(":")
        if self.copies is not None and device not in self.copies and kind == "cuda":
            with contextlib.suppress(Exception):  # the card is full: it is copied at each use
                self.copies[device] = ort.OrtValue.ortvalue_from_numpy(
                    self.value, kind, int(index or 0)
                )
        return (self.copies or {}).get(device) or to_feed(self.value, as_ort=True)

    def on_host(self) -> Any:
        return self.value if self.device == "cpu" else to_feed(self.fetch())

    def fetch(self) -> Any:
        if self.device == "cpu":
            return to_python(self.value)
        if self._binding is not None:
            return self._binding.copy_outputs_to_cpu()[self._index]
        return to_python(foreign_to_host(self.value) if is_foreign(self.value) else self.value)
