"""The temporary folder and the processes of one session. Neither outlives it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

from gdebug.errors import CLOSED, UsageError
from gdebug.files import writing

Process = subprocess.Popen[bytes]


class Workspace:
    def __init__(self) -> None:
        with writing(Path(tempfile.gettempdir(), "gdebug-*")):
            self.folder = Path(tempfile.mkdtemp(prefix="gdebug-")).resolve()
        self._owner = os.getpid()
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._janitors: list[Process] = []
        self._workers: list[Process] = []
        self.close = weakref.finalize(
            self, _clean, os.getpid(), self.folder, self._workers, self._janitors
        )
        self._tell("")

    def check_open(self) -> None:
        if not self.close.alive:
            raise UsageError(CLOSED)
        if os.getpid() != self._owner:
            raise UsageError(
                "This session belongs to the process that this one was forked from. "
                "Call gdebug.debug here to open one of its own."
            )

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
        self._tell(f"+{worker.pid}\n")

    def dismiss(self, worker: Process) -> None:
        if os.getpid() != self._owner:
            return
        _end(worker)
        with contextlib.suppress(ValueError):
            self._workers.remove(worker)
        self._tell(f"-{worker.pid}\n")

    def _tell(self, line: str) -> None:
        with self._lock:
            if not self.close.alive:
                return
            if not self._janitors or self._janitors[0].poll() is not None:
                script = Path(__file__).with_name("janitor.py")
                for dead in self._janitors:
                    _end(dead)
                self._janitors[:] = [
                    subprocess.Popen(
                        [sys.executable, "-I", "-S", script, self.folder],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        bufsize=0,
                        start_new_session=True,  # a signal to the kernel's group spares it
                    )
                ]
                line = "".join(f"+{worker.pid}\n" for worker in self._workers)
            if pipe := self._janitors[0].stdin:
                with contextlib.suppress(OSError):
                    pipe.write(line.encode())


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


def _clean(pid: int, folder: Path, workers: list[Process], janitors: list[Process]) -> None:
    if os.getpid() != pid:  # a forked child, such as a data loader, owns none of this
        return
    for process in list(workers):
        _end(process)
    shutil.rmtree(folder, ignore_errors=True)
    for process in janitors:
        _end(process)
