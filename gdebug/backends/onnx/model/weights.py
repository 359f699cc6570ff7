"""Large tensors live in files of the workspace. Models in memory only point at them."""

import contextlib
import hashlib
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto
from onnx.numpy_helper import from_array, to_array

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.protos import size_of
from gdebug.backends.onnx.model.reader import what_else
from gdebug.backends.onnx.model.validation import check_sparse, checked_array, damaged
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES
from gdebug.errors import GdebugError, ModelError
from gdebug.files import note_read, reading_own, writing
from gdebug.workers.workspace import Workspace

_MOST_COPIED_EARLY = 1 << 30
_STAND_INS = (b"versi", b"<!doc", b"<html", b"<?xml")
_PIECE_BYTES = 4 << 20
Pieces = Callable[[], Iterable[bytes]]
"""Gives the bytes of one tensor."""


@dataclass(frozen=True)
class Extent:
    file: str
    offset: int
    length: int


def extent_of(tensor: TensorProto) -> Extent | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset = entries.get("offset") or "0"
    if not entries.get("location") or not offset.isdecimal():
        raise ModelError(f'The external data of "{tensor.name}" has no valid place.')
    length, needed = entries.get("length") or "0", size_of(tensor)
    if needed and length.lstrip("0") not in ("", str(needed)):  # 0 stands for "not stated"
        raise damaged(tensor, f"has a length of {length} bytes, but its shape needs {needed}")
    return Extent(entries["location"], int(offset), needed)


def point_at(tensor: TensorProto, extent: Extent) -> None:
    name, dims, kind = tensor.name, list(tensor.dims), tensor.data_type
    tensor.Clear()
    tensor.name, tensor.data_type, tensor.data_location = name, kind, TensorProto.EXTERNAL
    tensor.dims.extend(dims)
    for key, value in zip(("location", "offset", "length"), vars(extent).values(), strict=True):
        tensor.external_data.add(key=key, value=str(value))


def read_extent(path: Path, extent: Extent) -> bytes:
    with reading_own(), path.open("rb") as file:
        file.seek(extent.offset)
        return file.read(extent.length)


def pieces_of(file: IO[bytes], place: range) -> Iterator[bytes]:
    file.seek(place.start)
    for start in place[::_PIECE_BYTES]:
        yield file.read(min(_PIECE_BYTES, place.stop - start))


def embed(tensor: TensorProto, raw: bytes) -> None:
    del tensor.external_data[:]
    tensor.ClearField("data_location")
    tensor.raw_data = raw


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if os.path.isfile(path) else None


class Weights:
    """ONNX Runtime reads a model's external data from one folder, so a user's files are copied
    here. Drawing needs none of them, and never waits for that."""

    def __init__(self, workspace: Workspace) -> None:
        self.folder = workspace.folder
        self._workspace = workspace
        self._pack = workspace.new_path(".bin")
        self._by_digest: dict[bytes, Extent] = {}
        self._uncopied: dict[str, tuple[Path, tuple[int, int] | None, int]] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        self._nowhere = ""
        self._lock = threading.Lock()

    def store(self, raw: Any, share: bool = False) -> Extent:
        """Append bytes. With `share`, bytes that were stored that way before are not repeated."""
        digest = hashlib.sha1(raw, usedforsecurity=False).digest() if share else b""
        if not (extent := self._by_digest.get(digest)):
            with self._appending() as append:
                extent = append([raw])
        if share:
            self._by_digest[digest] = extent
        return extent

    @contextlib.contextmanager
    def _appending(self) -> Iterator[Callable[[Iterable[Any]], Extent]]:
        def append(pieces: Iterable[Any]) -> Extent:
            file.write(bytes(-file.tell() % 64))
            return Extent(name, file.tell(), sum(map(file.write, pieces)))

        name = self._pack.name
        with self._lock:
            self._workspace.check_open()
            with writing(self._pack), self._pack.open("ab", buffering=1 << 20) as file:
                yield append

    def take(
        self, model: ModelProto, beside: Path | None, apart: Mapping[int, Pieces] | None = None
    ) -> ModelProto:
        """`model`, which this uses up, without its large tensors. `beside` is its file.

        `apart` has the raw data that was left out of its initializers, by their position.
        """
        names: dict[str, tuple[str, Path]] = {}
        model.ClearField("training_info")
        large: list[tuple[TensorProto, Pieces | None]] = []
        for at, tensor in enumerate(protos.tensors(model)):
            if min(tensor.dims[:], default=0) < 0:
                raise damaged(tensor, f"has the shape {list(tensor.dims)}")
            if (extent := extent_of(tensor)) and beside is None:
                self._nowhere = self._nowhere or _nowhere(tensor.name, extent.file)
            elif apart and at in apart and protos.dtype_name(tensor.data_type) is None:
                tensor.raw_data = b"".join(apart[at]())  # a type that is newer than our onnx
            elif extent and beside:
                if extent.file not in names:
                    source = _external_file(extent.file, beside, tensor.name)
                    names[extent.file] = self._workspace.new_path(".bin").name, source
                self._borrow(tensor, extent, *names[extent.file])
            elif (apart and at in apart) or (size := size_of(tensor)) >= INLINE_BYTES:
                large.append((tensor, apart.get(at) if apart else None))
            elif tensor.data_type == TensorProto.FLOAT and 0 < size == len(tensor.raw_data):
                continue  # the commonest by far, and any bytes are floats
            elif protos.dtype_name(tensor.data_type) or tensor.data_type <= 0:
                checked_array(tensor)
        with self._appending() as append:
            for tensor, pieces in large:
                extent = append(pieces() if pieces else [_raw(tensor)])
                if extent.length != size_of(tensor):
                    needs = f"but its shape needs {size_of(tensor):,}"
                    raise damaged(tensor, f"holds {extent.length:,} bytes, {needs}")
                point_at(tensor, extent)
        for tensor in protos.rare_tensors(model):
            if extent := extent_of(tensor):
                if beside is None:
                    raise ModelError(_nowhere(tensor.name, extent.file))
                source = _external_file(extent.file, beside, tensor.name)
                _check_readable(source, extent.offset + extent.length)
                embed(tensor, read_extent(source, extent))
        for sparse in protos.sparse_tensors(model):
            check_sparse(sparse)
        # Only a new message gives the memory of the cleared fields back.
        return onnx.load_from_string(model.SerializeToString())

    def _borrow(self, tensor: TensorProto, extent: Extent, name: str, source: Path) -> None:
        _, stamp, needed = self._uncopied.get(name) or (source, _stamp(source), 0)
        end = extent.offset + extent.length
        if extent.length < INLINE_BYTES and stamp and end <= stamp[0] and _is_data(source, stamp):
            embed(tensor, read_extent(source, extent))
        else:
            self._uncopied[name], self._stamps[source] = (source, stamp, max(needed, end)), stamp
            point_at(tensor, Extent(name, extent.offset, extent.length))

    def prepare(self) -> None:
        """Begin `ready` in the background, unless that would cost much disk."""

        def copy() -> None:
            with contextlib.suppress(GdebugError):  # the call that needs the weights reports it
                self.ready()

        if 0 < sum(needed for _, _, needed in self._uncopied.values()) <= _MOST_COPIED_EARLY:
            threading.Thread(target=copy, daemon=True).start()

    def close(self) -> None:
        with self._lock:  # not in the middle of a copy
            self._workspace.close()

    @property
    def is_ready(self) -> bool:
        return not (self._uncopied or self._nowhere)

    def originals(self) -> dict[str, Path]:
        """The user's file behind each that is not copied yet, if it was whole."""
        return {
            name: source.resolve()
            for name, (source, stamp, needed) in self._uncopied.copy().items()
            if stamp and stamp[0] >= needed and _is_data(source, stamp)
        }

    def have_originals_changed(self) -> bool:
        return any(stamp != _stamp(source) for source, stamp in self._stamps.items())

    def ready(self) -> None:
        """Make every tensor readable in the workspace."""
        with self._lock:
            self._workspace.check_open()
            if self._nowhere:
                raise ModelError(self._nowhere)
            for name, (source, stamp, needed) in list(self._uncopied.items()):
                _check_readable(source, needed)
                if stamp and stamp[0] >= needed and stamp != _stamp(source):
                    raise ModelError(f"{source} has changed since it was opened. Open it again.")
                try:
                    with writing(self.folder):
                        shutil.copyfile(source, self.folder / name)
                except BaseException:
                    (self.folder / name).unlink(missing_ok=True)  # a full disk gets its room back
                    raise
                del self._uncopied[name]

    def embedded(self, model: ModelProto) -> ModelProto:
        """A copy that holds all its tensors."""
        self.ready()
        whole = protos.copy_of(model)
        for tensor in protos.tensors(whole):
            if extent := extent_of(tensor):
                embed(tensor, read_extent(self.folder / extent.file, extent))
        return whole


def _raw(tensor: TensorProto) -> bytes:
    return bytes(tensor.raw_data or from_array(checked_array(tensor)).raw_data)


def _stand_in(source: Path) -> str | None:
    """What a download left in place of the weights. Weights may begin with any other bytes."""
    with source.open("rb") as file:
        start = file.read(64)
    return what_else(start) if start.lstrip()[:5].lower() in _STAND_INS else None


def _is_data(source: Path, stamp: tuple[int, int]) -> bool:
    return os.access(source, os.R_OK) and (stamp[0] > _PIECE_BYTES or not _stand_in(source))


def _check_readable(source: Path, needed: int) -> None:
    stamp = _stamp(source)
    if stamp is None or not os.access(source, os.R_OK):
        raise ModelError(f"The model's weights are missing: cannot read {source}.")
    if what := _stand_in(source):
        raise ModelError(f"The model's weights are missing: {source} {what}.")
    if stamp[0] < needed:
        raise ModelError(f"{source} is cut short: it has {stamp[0]:,} of {needed:,} bytes.")


def _nowhere(tensor: str, location: str) -> str:
    return (
        f'The model\'s weights are missing: "{tensor}" is stored in "{location}", and a ModelProto '
        "does not say where that is. Pass the model's path, or load it with its external data."
    )


def _external_file(location: str, beside: Path, tensor: str) -> Path:
    named = Path(os.path.normpath(location))
    # A Hugging Face cache links both the model and its data into one folder of blobs.
    folders = (beside.absolute().parent.resolve(), beside.resolve().parent)
    is_inside = "\0" not in location and not named.anchor and named.parts[:1] != ("..",)
    present = (f / named for f in folders if is_inside and os.path.lexists(f / named))
    path = next(present, folders[0] / named)
    if not is_inside or not any(Path(os.path.realpath(path)).is_relative_to(f) for f in folders):
        raise ModelError(
            f'The tensor "{tensor}" names "{location}", which is outside the model\'s folder. '
            "It was not read."
        )
    note_read(path)
    return path


def total_bytes(model: ModelProto) -> int:
    return sum(size_of(tensor) for tensor in protos.tensors(model))


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray[Any, Any]:
    items, places = map(to_array, (sparse.values, sparse.indices))
    array = np.full(math.prod(sparse.dims), "" if items.dtype == object else 0, items.dtype)
    array[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), sparse.dims)] = (
        items
    )
    return array.reshape(tuple(sparse.dims))
