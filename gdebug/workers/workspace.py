"""The temporary folder and the processes of one session. Neither outlives it."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

from gdebug.errors import CLOSED, UsageError
from gdebug.files import WORKSPACE_PREFIX, removed_workspace, writing

Process = subprocess.Popen[bytes]


class Workspace:
    def __init__(self) -> None:
        with writing(Path(tempfile.gettempdir(), f"{WORKSPACE_PREFIX}*")):
            self.folder = Path(tempfile.mkdtemp(prefix=WORKSPACE_PREFIX)).resolve()
            self._oldest = self.folder / "opened"
            """A cleaner that goes by age removes no other file before this one."""
            self._oldest.touch()
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._workers: list[Process] = []
        self.close = weakref.finalize(self, _clean, os.getpid(), self.folder, self._workers)
        _janitor().watch(str(self.folder))

    def check_open(self) -> None:
        if not self.close.alive:
            raise UsageError(CLOSED)
        if os.getpid() != self._owner:
            raise UsageError(
                "This session belongs to the process that this one was forked from. "
                "Call gdebug.debug here to open one of its own."
            )

    def check_intact(self) -> None:
        """Before a failure is charged to the model."""
        self.check_open()
        if not self._oldest.exists():
            raise removed_workspace(self.folder)

    def new_path(self, suffix: str, owner: object = None) -> Path:
        """A path that is not in use. With an owner, the file goes when the owner does."""
        self.check_open()
        path = self.folder / f"{next(self._numbers)}{suffix}"
        if owner is not None:
            weakref.finalize(owner, _remove, os.getpid(), path)
        return path

    def adopt(self, worker: Process) -> None:
        self._workers.append(worker)
        if not self.close.alive:  # closed by another thread while the worker started
            _end(worker)
            self.check_open()
        _janitor().watch(worker.pid)

    def dismiss(self, worker: Process) -> None:
        if os.getpid() != self._owner:
            return
        _end(worker)
        with contextlib.suppress(ValueError):
            self._workers.remove(worker)
        _janitor().forget(worker.pid)


class _Janitor:
    """The kernel's end of `janitor.py`, which runs while there is anything to clean up."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer can run while it is held
        self._held: set[int | str] = set()
        self._process: Process | None = None

    def watch(self, item: int | str) -> None:
        with self._lock:
            self._held.add(item)
            self._tell()

    def forget(self, *items: int | str) -> None:
        with self._lock:
            self._held.difference_update(items)
            self._tell()

    def _tell(self) -> None:
        process = self._process
        if process and (not self._held or process.poll() is not None):
            self._process = None
            _end(process)
        if self._held and self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("janitor.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # a signal to the kernel's group spares it
            )
        if self._process and (pipe := self._process.stdin):
            with contextlib.suppress(OSError, ValueError):
                pipe.write(f"{json.dumps(list(self._held))}\n".encode())


_janitors: dict[int, _Janitor] = {}


def _janitor() -> _Janitor:
    """A forked child gets its own."""
    return _janitors.setdefault(os.getpid(), _Janitor())


def reap(worker: Process) -> None:
    """Wait for its end. A kernel that shuts down waits for each zombie, until Jupyter kills it."""
    worker.wait()
    _janitor().forget(worker.pid)


def _end(process: Process) -> None:
    process.kill()
    process.wait()
    if process.stdin:
        with contextlib.suppress(OSError):
            process.stdin.close()


def _remove(pid: int, path: Path) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            path.unlink()


def _clean(pid: int, folder: Path, workers: list[Process]) -> None:
    if os.getpid() != pid:  # a forked child, such as a data loader, owns none of this
        return
    for process in list(workers):
        _end(process)
    shutil.rmtree(folder, ignore_errors=True)
    _janitor().forget(str(folder), *(process.pid for process in workers))
