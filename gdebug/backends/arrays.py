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
            return loaded
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read the inputs {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{path} declares arrays that do not fit in memory.") from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, TokenError):
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays. Write it with numpy.savez."
        ) from None


def to_array(data: Any) -> Array:
    """A copy of an array, a torch tensor or nested lists."""
    if hasattr(data, "detach"):
        data = data.detach().cpu().resolve_conj()
        name = str(data.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            return np.array(data.float().numpy(), numpy_dtype(name))
        data = data.numpy()
    return np.array(data, order="C")
