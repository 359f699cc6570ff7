"""The one way to write a user's file: whole or not at all, and never over what a session reads."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from gdebug.errors import StorageError, UsageError

WORKSPACE_PREFIX = "gdebug-"


def removed_workspace(path: Path | str) -> StorageError:
    return StorageError(
        f"This session's temporary files were removed while it was open: {path} is gone. "
        "Call gdebug.debug again. TMPDIR chooses another place for them."
    )


def _is_in_workspace(path: Any) -> bool:
    workspaces = Path(tempfile.gettempdir()).resolve() / WORKSPACE_PREFIX
    return isinstance(path, Path | str) and os.path.realpath(path).startswith(str(workspaces))


@contextlib.contextmanager
def reading_own() -> Iterator[None]:
    """A file of a session's own that has gone, as by a cleaner of /tmp, is named as that."""
    try:
        yield
    except FileNotFoundError as error:
        if _is_in_workspace(error.filename) and os.path.isdir(tempfile.gettempdir()):
            raise removed_workspace(error.filename) from None
        raise


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a failed write into an error that names the place."""
    try:
        with reading_own():
            yield
    except OSError as error:
        hint = " TMPDIR chooses another place." if _is_in_workspace(path) else ""
        raise StorageError(f"Cannot write to {path}: {error.strerror or error}.{hint}") from None


def _identity(path: Path | str) -> tuple[int, ...] | None:
    """The same through any link, and after a rename. A new file on the old inode has another."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


class SourceFiles:
    """The files that one session has read: models, weights, inputs and libraries."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[int, ...] | None] = {}
        self.archive: Path | None = None
        """The saved session that it was loaded from, which only `save` may replace."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Take what `note_read` is told on this thread."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def add(self, path: Path | str) -> None:
        self._read[os.path.abspath(path)] = _identity(path)

    def check_spares(self, path: Path, is_archive: bool = False) -> None:
        if (target := _identity(path)) is None:
            return
        read = dict(self._read)
        if self.archive and not is_archive:
            read[str(self.archive)] = None
        for name, then in read.items():
            if target in (then, _identity(name)):
                known_as = "" if name == os.path.abspath(path) else f" (as {name})"
                raise UsageError(
                    f"{path} is a file that is being debugged{known_as}. Choose another path."
                )


_recording: ContextVar[SourceFiles | None] = ContextVar("gdebug_sources", default=None)


def note_read(path: Path | str) -> None:
    """Whoever reads a user's file for a session calls this, so that no write replaces it."""
    if (sources := _recording.get()) is not None:
        sources.add(path)


def output_path(path: Any) -> Path:
    """Where a write to `path` lands: behind `~` and any links."""
    try:
        return Path(os.fsdecode(path)).expanduser().resolve()
    except TypeError:
        raise UsageError(f"Give the path to write to as text or a Path, not {path!r}.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise StorageError(f"Cannot write to {path}: {error}") from None


def _check_replaceable(path: Path, sources: SourceFiles | None, is_archive: bool) -> None:
    if sources is not None:
        sources.check_spares(path, is_archive)
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise StorageError(f"Cannot write to {path}: it is {what}. Name a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise StorageError(f"Cannot write to {path}: it is read-only.")


@contextlib.contextmanager
def replacing(path: Any, sources: SourceFiles | None, is_archive: bool = False) -> Iterator[Path]:
    """A path to write in place of `path`. If the block ends well, that file takes its place, and
    so does any other that was written beside it. A file that is replaced keeps its permissions."""
    target = output_path(path)
    if os.fsdecode(path).endswith(("/", os.sep)):
        raise StorageError(f"Cannot write to {os.fsdecode(path)}: it is a folder. Name a file.")
    with writing(target):
        _check_replaceable(target, sources, is_archive)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as scratch:
            yield Path(scratch, target.name)
            written = sorted(Path(scratch).iterdir(), key=lambda file: file.name == target.name)
            moves = {file: target.with_name(file.name) for file in written}
            for file, place in moves.items():
                _check_replaceable(place, sources, is_archive)
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
                if place.exists():
                    shutil.copymode(place, file)
            for file, place in moves.items():
                file.replace(place)


def write_whole(path: Any, data: bytes, sources: SourceFiles | None = None) -> None:
    with replacing(path, sources) as scratch:
        scratch.write_bytes(data)
