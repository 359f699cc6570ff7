"""The inputs of rows, on disk, so that memory does not grow with their number."""

import heapq
import io
import itertools
import os
import pickle
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from gdebug.backends.arrays import to_array
from gdebug.backends.mapped import leaves
from gdebug.errors import UsageError
from gdebug.files import identity_of
from gdebug.workers.workspace import Workspace

MOST_BYTES = 512 << 20


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A row of a data set would else bring the whole tensor that it is a view of."""
        if hasattr(item, "untyped_storage") and not isinstance(item, type):
            return item.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def while_unchanged(path: str | os.PathLike[str]) -> Callable[[], Any]:
    """The way to a sample that is a file, or a folder of them."""
    place = Path(os.path.expanduser(path)).absolute()

    def identities() -> list[Any]:
        return list(map(identity_of, sorted(place.rglob("*.pb")) or [place]))

    def get() -> Any:
        if identities() != then:
            raise UsageError(f"{path} has changed since this row was checked.")
        return path

    then = identities()
    return get


def unless_written(sample: Any, copy: Callable[[], Any]) -> Callable[[], Any]:
    """The way to the caller's own sample or, once that has been written to, to its copy."""

    def content() -> list[Any] | None:
        try:
            arrays = (to_array(leaf) for leaf in leaves(sample))
            return [(array.shape, zlib.crc32(array.tobytes())) for array in arrays]
        except (ValueError, TypeError, RuntimeError):  # it is no plain data
            return None

    then = content()
    return lambda: sample if content() == then else copy()


class KeptInputs:
    """Beyond `MOST_BYTES`, those of the best rows go first. The files go with the last row."""

    def __init__(self) -> None:
        self._files: list[tuple[Any, int, int]] = []
        """A heap of rank, number and size."""
        self._numbers, self._bytes = itertools.count(0, -1), 0

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace()

    def _path(self, number: int) -> Path:
        return self._workspace.folder / f"{-number}.pickle"

    def keep(self, inputs: Any, rank: Any) -> Callable[[], Any]:
        """Returns the way to get them back."""
        number, data = next(self._numbers), io.BytesIO()
        why = "only those of the worst rows are"
        try:
            _Pickler(data, pickle.HIGHEST_PROTOCOL).dump(inputs)
            self._path(number).write_bytes(data.getbuffer())
        except Exception as error:
            why = f"writing them to a temporary file failed ({error})"
        else:
            heapq.heappush(self._files, (rank, number, data.tell()))
            self._bytes += data.tell()
        while self._bytes > MOST_BYTES and len(self._files) > 1:
            _, best, size = heapq.heappop(self._files)
            self._path(best).unlink(missing_ok=True)
            self._bytes -= size
        return lambda: self._read(number, why)

    def _read(self, number: int, why: str) -> Any:
        try:
            return pickle.loads(self._path(number).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UsageError(f"This row's inputs were not kept: {why}.") from None
