"""Large tensors live in files of the workspace. Models in memory only point at them."""

import contextlib
import hashlib
import math
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto
from onnx.numpy_helper import from_array, to_array

from gdebug.backends.onnx import protos
from gdebug.backends.onnx.worker.settings import INLINE_BYTES
from gdebug.backends.onnx.workspace import Workspace, writing
from gdebug.errors import GdebugError, ModelError
from gdebug.graph.sizes import nbytes_of

_MOST_COPIED_EARLY = 1 << 30


@dataclass(frozen=True)
class Extent:
    file: str
    offset: int
    length: int


def size_of(tensor: TensorProto) -> int:
    return nbytes_of(protos.dtype_name(tensor.data_type), tensor.dims) or 0


def extent_of(tensor: TensorProto) -> Extent | None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        return Extent(entries["location"], int(entries.get("offset") or 0), size_of(tensor))
    except (KeyError, ValueError):
        raise ModelError(f'The external data of "{tensor.name}" has no valid place.') from None


def point_at(tensor: TensorProto, extent: Extent) -> None:
    name, dims, kind = tensor.name, list(tensor.dims), tensor.data_type
    tensor.Clear()
    tensor.name, tensor.data_type, tensor.data_location = name, kind, TensorProto.EXTERNAL
    tensor.dims.extend(dims)
    for key, value in zip(("location", "offset", "length"), vars(extent).values(), strict=True):
        tensor.external_data.add(key=key, value=str(value))


def read_extent(path: Path, extent: Extent) -> bytes:
    with path.open("rb") as file:
        file.seek(extent.offset)
        return file.read(extent.length)


def embed(tensor: TensorProto, raw: bytes) -> None:
    del tensor.external_data[:]
    tensor.ClearField("data_location")
    tensor.raw_data = raw


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


class Weights:
    """ONNX Runtime reads external data only from beside the model, so a user's files are copied
    here. Drawing needs none of them, and never waits for that."""

    def __init__(self, workspace: Workspace) -> None:
        self.folder = workspace.folder
        self._workspace = workspace
        self._pack = workspace.new_path(".bin")
        self._by_digest: dict[bytes, Extent] = {}
        self._uncopied: dict[str, tuple[Path, tuple[int, int] | None, int]] = {}
        self._lock = threading.Lock()

    def store(self, raw: Any, share: bool = False) -> Extent:
        """Append bytes. With `share`, bytes that were stored that way before are not repeated."""
        digest = hashlib.sha1(raw, usedforsecurity=False).digest() if share else b""
        with self._lock:
            if digest in self._by_digest:
                return self._by_digest[digest]
            self._workspace.check_open()
            with writing(self._pack), self._pack.open("ab") as file:
                file.write(bytes(-file.tell() % 64))
                extent = Extent(self._pack.name, file.tell(), file.write(raw))
            if share:
                self._by_digest[digest] = extent
        return extent

    def take(self, model: ModelProto, beside: Path | None) -> ModelProto:
        """`model`, which this uses up, without its large tensors. `beside` is its file."""
        names: dict[str, tuple[str, Path]] = {}
        for tensor in protos.tensors(model):
            if extent := extent_of(tensor):
                if extent.file not in names:
                    source = _external_file(extent.file, beside, tensor.name)
                    names[extent.file] = self._workspace.new_path(".bin").name, source
                self._borrow(tensor, extent, *names[extent.file])
            elif size_of(tensor) >= INLINE_BYTES:
                raw = tensor.raw_data or from_array(to_array(tensor)).raw_data
                if len(raw) != size_of(tensor):
                    raise ModelError(
                        f'The tensor "{tensor.name}" holds {len(raw):,} bytes, but its shape '
                        f"needs {size_of(tensor):,}. The model is damaged."
                    )
                point_at(tensor, self.store(raw))
        # Only a new message gives the memory of the cleared fields back.
        return onnx.load_from_string(model.SerializeToString())

    def _borrow(self, tensor: TensorProto, extent: Extent, name: str, source: Path) -> None:
        _, stamp, needed = self._uncopied.get(name) or (source, _stamp(source), 0)
        end = extent.offset + extent.length
        if extent.length < INLINE_BYTES and stamp and 0 <= extent.offset <= end <= stamp[0]:
            embed(tensor, read_extent(source, extent))
        else:
            self._uncopied[name] = source, stamp, max(needed, end)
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

    def ready(self) -> None:
        """Make every tensor readable in the workspace."""
        with self._lock:
            self._workspace.check_open()
            for name, (source, stamp, needed) in list(self._uncopied.items()):
                now = _stamp(source)
                if now is None or not os.access(source, os.R_OK):
                    raise ModelError(f"The model's weights are missing: cannot read {source}.")
                if now[0] < needed:
                    raise ModelError(
                        f"{source} is cut short: it has {now[0]:,} of {needed:,} bytes."
                    )
                if stamp not in (None, now):
                    raise ModelError(f"{source} has changed since it was opened. Open it again.")
                with writing(self.folder):
                    shutil.copyfile(source, self.folder / name)
                del self._uncopied[name]

    def embedded(self, model: ModelProto) -> ModelProto:
        """A copy that holds all its tensors."""
        self.ready()
        whole = protos.copy_of(model)
        for tensor in protos.tensors(whole):
            if extent := extent_of(tensor):
                embed(tensor, read_extent(self.folder / extent.file, extent))
        return whole


def _external_file(location: str, beside: Path | None, tensor: str) -> Path:
    if beside is None:
        raise ModelError(
            f'The tensor "{tensor}" is stored in "{location}", and a ModelProto does not say where '
            "that is. Pass the model's path, or load it with its external data."
        )
    folder = beside.absolute().parent
    path = Path(os.path.normpath(folder / location))
    # A Hugging Face cache links both the model and its data into one folder of blobs.
    allowed = (folder.resolve(), beside.resolve().parent)
    if "\0" in location or not any(path.resolve().is_relative_to(root) for root in allowed):
        raise ModelError(
            f'The tensor "{tensor}" names "{location}", which is outside the model\'s folder. '
            "It was not read."
        )
    return path


def total_bytes(model: ModelProto) -> int:
    return sum(size_of(tensor) for tensor in protos.tensors(model))


def dense(sparse: onnx.SparseTensorProto) -> np.ndarray[Any, Any]:
    items, places = map(to_array, (sparse.values, sparse.indices))
    array = np.zeros(math.prod(sparse.dims), items.dtype)
    array[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), sparse.dims)] = (
        items
    )
    return array.reshape(tuple(sparse.dims))
