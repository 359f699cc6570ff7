"""Writing files: a failure names its place, and leaves what was there."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from gdebug.errors import StorageError


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a failed write into an error that names the place."""
    try:
        yield
    except OSError as error:
        workspaces = Path(tempfile.gettempdir()).resolve() / "gdebug-"
        is_temporary = os.path.realpath(path).startswith(str(workspaces))
        hint = " TMPDIR chooses another place." if is_temporary else ""
        raise StorageError(f"Cannot write to {path}: {error.strerror or error}.{hint}") from None


def write_whole(path: Path, data: bytes) -> None:
    path = path.expanduser().resolve()
    partial = path.parent / f".{uuid.uuid4().hex}.saving"
    try:
        with writing(path):
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()
