"""The user's data as numpy arrays."""

import os
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

import numpy as np

from gdebug.errors import InputError
from gdebug.files import note_read
from gdebug.tensors.arrays import Array, numpy_dtype


def read_file(path: str | os.PathLike[str]) -> Any:
    try:
        note_read(os.path.expanduser(path))
        loaded = np.load(os.path.expanduser(path), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _native(loaded)
        with loaded:
            return {name: _native(array) for name, array in loaded.items()}
    except OSError as error:
        raise InputError(f"Cannot read the inputs {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{path} declares arrays that do not fit in memory.") from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError):
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays. Write it with numpy.savez."
        ) from None


def _native(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        raise ValueError("a member is no array")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def in_order_if_unnamed(found: Any) -> Any:
    """`numpy.savez(path, a, b)` calls its arrays arr_0 and arr_1."""
    names = list(found) if isinstance(found, dict) else []
    is_unnamed = names and names == [f"arr_{at}" for at in range(len(names))]
    return tuple(found.values()) if is_unnamed else found


def to_array(data: Any) -> Array:
    """A copy of an array, a torch tensor or nested lists."""
    if hasattr(data, "detach"):
        data = data.detach().cpu().resolve_conj()
        name = str(data.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            return np.array(data.float().numpy(), numpy_dtype(name))
        data = data.numpy()
    return np.array(data, order="C")
