"""The one way to write a user's file: whole or not at all, and never over what a session reads."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from gdebug.errors import StorageError, UsageError

WORKSPACE_PREFIX = "gdebug-"
_SAMPLE_BYTES = 16 << 10
_SESSION_OR_PICTURE = re.compile(rb"(?s)PK\x03\x04.{26}manifest\.json|\x89PNG|%PDF")
_BINARY_OR_ONNX_TEXT = re.compile(rb"(?i)[\0-\x08\x0e-\x1f]|\b(ir_?version|opset_?import)\b")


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


def identity_of(path: Path | str) -> tuple[int, ...] | None:
    """The same through any link, and after a rename. A new file on the old inode has another."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def _fingerprint(path: Path | str) -> str | None:
    """A hash of its size, start, middle and end: quick for gigabytes, and it gives no path away."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and (size := os.path.getsize(path)):
            digest = hashlib.sha256(b"%d " % size)
            with open(path, "rb") as file:
                for start in (0, (size - _SAMPLE_BYTES) // 2, size - _SAMPLE_BYTES):
                    file.seek(max(start, 0))
                    digest.update(file.read(_SAMPLE_BYTES))
            return digest.hexdigest()[:32]
    return None


def _may_be_model_data(path: Path) -> bool:
    """Weights have no signature, so all counts that is not a saved session, a picture or text."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    is_text = "\ufffd" not in start.decode(errors="replace")[:-1]  # the last may be cut in two
    is_other_text = is_text and not _BINARY_OR_ONNX_TEXT.search(start)
    return not (is_other_text or _SESSION_OR_PICTURE.match(start))


class SourceFiles:
    """The files that one session has read: models, weights, inputs and libraries."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[int, ...] | None] = {}
        self.archive: Path | None = None
        """The saved session that it was loaded from, which only `save` may replace."""
        self.inherited: frozenset[str] = frozenset()
        """The `fingerprints` in that file."""
        self.lacks_model = False
        """Its model may then be any file: version 1 has no fingerprints, and files change."""
        self._fingerprints: set[str] = set()

    @property
    def fingerprints(self) -> frozenset[str]:
        """By which a session that is loaded later knows these files."""
        return self.inherited | self._fingerprints

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Take what `note_read` is told on this thread."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def add(self, path: Path | str) -> None:
        name, identity = os.path.abspath(path), identity_of(path)
        if self._read.get(name) != identity and (found := _fingerprint(path)):
            self._fingerprints.add(found)
        self._read[name] = identity

    def check_spares(self, path: Path, is_archive: bool = False) -> None:
        if (target := identity_of(path)) is None:
            return
        read = dict(self._read)
        if self.archive and not is_archive:
            read[str(self.archive)] = None
        for name, then in read.items():
            if target in (then, identity_of(name)):
                known_as = "" if name == os.path.abspath(path) else f" (as {name})"
                raise UsageError(
                    f"{path} is a file that is being debugged{known_as}. Choose another path."
                )
        # What this session has read itself is known above, and a mere copy of that may go.
        if (unseen := self.inherited - self._fingerprints) and _fingerprint(path) in unseen:
            raise UsageError(
                f"{path} is a file that the saved session came from, or a copy of one. "
                "Choose another path."
            )
        is_own = self.archive is not None and target == identity_of(self.archive)
        if self.lacks_model and not is_own and _may_be_model_data(path):
            raise UsageError(
                f"{path} may be the model of this saved session, or its weights or inputs. "
                "Choose another path, or remove that file first."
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
