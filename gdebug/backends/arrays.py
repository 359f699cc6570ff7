"""The user's data as numpy arrays."""

import copy
import math
import os
import zipfile
from collections import UserDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from gdebug.backends.mapped import leaves, note_files_behind
from gdebug.backends.strides import gaps_of, strided_copy
from gdebug.errors import InputError
from gdebug.files import note_read
from gdebug.limits import Limits, how_to_raise, over
from gdebug.tensors.arrays import Array, numpy_dtype

_MARKS = ("_dynamo", "_has_dynamo", "_specialize_on")
_STRING_BYTES = 56
"""What Python takes for a string, however short."""


@dataclass(frozen=True)
class StoredArray:
    """An array in an .npy file, or in a member of an .npz file. Only its header has been read."""

    path: str | os.PathLike[str]
    member: str | None
    shape: tuple[int, ...]
    nbytes: int

    def read(self) -> Array:
        with _opened(self.path) as file, ExitStack() as stack:
            if self.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(self.member))
            array: Array = np.lib.format.read_array(file, allow_pickle=False)
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def stored_arrays(
    path: str | os.PathLike[str], limits: Limits
) -> StoredArray | dict[str, StoredArray]:
    def header(file: IO[bytes], member: str | None) -> StoredArray:
        form = np.lib.format
        is_first = form.read_magic(file) == (1, 0)
        shape, _, dtype = (form.read_array_header_1_0 if is_first else form.read_array_header_2_0)(
            file
        )
        if dtype.hasobject or min(shape, default=0) < 0:
            raise ValueError("not a plain array")
        least = _STRING_BYTES if dtype.kind in "US" else 1
        return StoredArray(path, member, shape, math.prod(shape) * max(dtype.itemsize, least))

    with _opened(path) as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if not is_zip:
            found = {"": header(file, None)}
        else:
            with zipfile.ZipFile(file) as archive:
                found = {
                    n.removesuffix(".npy"): header(archive.open(n), n) for n in archive.namelist()
                }
        size = os.fstat(file.fileno()).st_size
    if (total := sum(array.nbytes for array in found.values())) > max(limits.input_bytes, size):
        raise InputError(
            f"{path} declares arrays that take {over(total, limits.input_bytes)}. "
            + how_to_raise("input_bytes")
        )
    return found if is_zip else found[""]


def read_file(path: str | os.PathLike[str], limits: Limits | None = None) -> Any:
    found = stored_arrays(path, limits or Limits())
    return {n: a.read() for n, a in found.items()} if isinstance(found, dict) else found.read()


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    try:
        note_read(os.path.expanduser(path))
        with open(os.path.expanduser(path), "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read the inputs {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(f"{path} declares arrays that do not fit in memory.") from None
    except Exception:  # a header is Python source, and zipfile has many errors of its own
        raise InputError(
            f"{path} is not an .npz or .npy file of plain arrays. Write it with numpy.savez."
        ) from None


def in_order_if_unnamed(found: Any) -> Any:
    """`numpy.savez(path, a, b)` calls its arrays arr_0 and arr_1."""
    names = list(found) if isinstance(found, dict) else []
    is_unnamed = names and names == [f"arr_{at}" for at in range(len(names))]
    return tuple(found.values()) if is_unnamed else found


def to_array(data: Any) -> Array:
    """A copy of an array, a torch tensor or nested lists."""
    if hasattr(data, "detach"):
        data = data.detach().to_dense() if "sparse" in str(data.layout) else data.detach()
        data = data.cpu().resolve_conj().resolve_neg()
        name = str(data.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            return np.array(data.float().numpy(), numpy_dtype(name))
        data = (data.cfloat() if name == "complex32" else data).numpy()
    note_files_behind(data)
    return np.array(data, order="C")


@dataclass(frozen=True)
class Marks:
    """What a tensor tells a compiler besides its content."""

    requires_grad: bool = False
    dynamic: tuple[tuple[int, int | None, int | None], ...] = ()
    """Each axis of `mark_dynamic`, with its least and its largest size."""
    maybe_dynamic: tuple[int, ...] = ()
    static: tuple[int, ...] = ()
    unbacked: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    """Only of a tensor that is not dense."""


class MarkedArray(np.ndarray[Any, Any]):
    """It stands for a tensor where PyTorch may be missing, as in a saved session."""

    marks = Marks()

    def __array_finalize__(self, source: Any) -> None:
        self.marks = getattr(source, "marks", Marks())


def marks_of(item: Any) -> Marks:
    if not hasattr(item, "requires_grad"):
        return item.marks if isinstance(item, MarkedArray) else Marks()
    kinds = "weak_dynamic", "static", "unbacked"
    axes = (tuple(sorted(getattr(item, f"_dynamo_{kind}_indices", ()))) for kind in kinds)
    ranges = sorted(getattr(item, "_dynamo_dynamic_range", ()), key=lambda it: it.dim)
    dynamic = tuple((it.dim, it.min, it.max) for it in ranges)
    return replace(Marks(item.requires_grad, dynamic, *axes), strides=gaps_of(item))


def copied(item: Any, memo: dict[Any, Any] | None = None) -> Any:
    """Inputs with arrays and tensors of their own."""
    if memo is None:  # the largest first, so that a small view finds its storage copied
        memo, tensors = {}, [leaf for leaf in leaves(item) if hasattr(type(leaf), "element_size")]
        copied(sorted(tensors, key=lambda t: -t.numel() * t.element_size()), memo)
    if isinstance(item, np.ndarray):
        if id(item) not in memo:
            memo[id(item)] = item.copy(order="K")
        return memo[id(item)]
    if hasattr(type(item), "detach") and hasattr(type(item), "clone"):
        return memo[id(item)] if id(item) in memo else memo.setdefault(id(item), _own(item, memo))
    if type(item) in (list, tuple):
        return type(item)(copied(inner, memo) for inner in item)
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(copied(inner, memo) for inner in item)
    if isinstance(item, dict | UserDict):
        own = copy.copy(item)
        for key in item:
            own[key] = copied(item[key], memo)
        return own
    return item


def _own(tensor: Any, memo: dict[Any, Any]) -> Any:
    """With what a compiler specializes on: strides, shared storage, `requires_grad` and the marks
    of `mark_dynamic`. A small part of a large tensor leaves that storage behind."""
    plain = tensor.detach()
    is_whole = type(plain).__name__ == "Tensor" and str(plain.layout) == "torch.strided"
    is_whole = is_whole and not (plain.is_nested or plain.is_meta or plain.is_quantized)
    if is_whole:
        storage = plain.untyped_storage()
        fills_it = storage.nbytes() <= max(4 * plain.nbytes, 1 << 20)
        is_whole = memo.setdefault(("is copied", storage.data_ptr()), fills_it)
    own = copy.deepcopy(plain, memo) if is_whole else strided_copy(plain)
    marks = {name: mark for name, mark in vars(tensor).items() if name.startswith(_MARKS)}
    vars(own).update(copy.deepcopy(marks))
    return own.requires_grad_() if tensor.requires_grad else own
