"""The few calls to NVIDIA's driver that ONNX Runtime does not offer.

As a program, it prints the major compute capability of the card that its argument names.
"""

import ctypes
import sys
from functools import cache
from typing import Any

_COMPUTE_CAPABILITY_MAJOR = 75


@cache
def _library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _succeeds(function: str, *arguments: Any) -> bool:
    return _library() is not None and getattr(_library(), function)(*arguments) == 0


def free_bytes() -> int | None:
    """On the card that this thread used last. None before it has used one."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    is_known = _succeeds("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value if is_known else None


def copy_to_host(target: int, source: int, size: int) -> bool:
    """Between two addresses."""
    addresses = ctypes.c_void_p(target), ctypes.c_uint64(source)
    return not size or _succeeds("cuMemcpyDtoH_v2", *addresses, ctypes.c_size_t(size))


def generation(index: int) -> int | None:
    """A card's major compute capability. A process that has asked cannot use CUDA after a fork."""
    card, major = ctypes.c_int(), ctypes.c_int()
    is_known = (
        _succeeds("cuInit", 0)
        and _succeeds("cuDeviceGet", ctypes.byref(card), index)
        and _succeeds("cuDeviceGetAttribute", ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, card)
    )
    return major.value if is_known else None


if __name__ == "__main__":
    print(generation(int(sys.argv[1])))
