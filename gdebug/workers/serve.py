"""A worker's main loop: one request in, one reply out."""

import contextlib
import errno
import importlib
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gdebug.errors import Cancelled, GdebugError, RunError, SetupError, StorageError


@dataclass(frozen=True)
class Service:
    """What a worker's entry point returns."""

    methods: Mapping[str, Callable[..., Any]]
    describe: Callable[[BaseException], str] = str
    """An error of the framework as a message."""
    hurry: Callable[[], None] = lambda: None
    """Called from another thread, again and again, to make the running method give up."""


class _Stopper:
    """Ends a call without ending the process, on SIGINT or while `stop_file` exists."""

    def __init__(self, service: Service, stop_file: Path) -> None:
        self._service, self._stop_file, self._lock = service, stop_file, threading.Lock()
        self._is_stopped = False
        # Python's handler would wait for native code to return. The wakeup socket does not.
        self._signals, self._wakeup = socket.socketpair()
        self._signals.settimeout(0.1)
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        signal.signal(signal.SIGINT, lambda *_: None)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            is_signalled = False
            with contextlib.suppress(TimeoutError):
                is_signalled = bool(self._signals.recv(64))
            with self._lock:
                self._is_stopped |= is_signalled or self._stop_file.exists()
                if self._is_stopped:
                    self._service.hurry()

    def answer(self, calls: list[tuple[str, Any]]) -> Any:
        with self._lock:
            self._is_stopped = False
        reply = _answer(self._service, calls)
        is_cut_short = self._is_stopped and isinstance(reply, GdebugError)
        return Cancelled("The work was interrupted.") if is_cut_short else reply


def serve(title: str, entry: str, folder: str, log: str, stop_file: str, *arguments: str) -> None:
    # Interrupting the kernel signals this process too. That ends work, but spares an idle worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    service, broken = Service({}), None
    try:
        if folder:
            importlib.import_module("numpy")  # the kernel's, or it could not read our arrays
            sys.path.insert(0, folder)
        service = pkgutil.resolve_name(entry)(Path(log), *arguments)
    except Exception as error:
        broken = SetupError(f"{title} does not import: {error}. `gdebug doctor` tells more.")
    watcher = _Stopper(service, Path(stop_file)) if stop_file else None
    while True:
        try:
            calls = pickle.load(requests)
        except EOFError:
            return
        if watcher:
            reply = broken or watcher.answer(calls)
        else:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            reply = broken or _answer(service, calls)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply, calls


def _answer(service: Service, calls: list[tuple[str, Any]]) -> Any:
    """The last call's result, or the first error."""
    failure = None
    for method, arguments in calls:
        try:
            result = service.methods[method](*arguments)
        except Exception as error:
            failure = failure or _translated(error, service)
    return failure or (result,)


def _translated(error: Exception, service: Service) -> GdebugError:
    if isinstance(error, GdebugError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StorageError(
            f"Cannot write to {Path.cwd()}: {error.strerror}. TMPDIR chooses another place."
        )
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.EIO):
        return StorageError(f"A worker cannot use its files in {Path.cwd()}: {error.strerror}.")
    return RunError(service.describe(error))
