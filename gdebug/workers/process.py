"""The kernel's end of a worker process: calls, crashes, interrupts and restarts."""

import contextlib
import itertools
import json
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

from gdebug.errors import Cancelled, CrashError, GdebugError, KilledError, SetupError, StorageError
from gdebug.files import writing
from gdebug.progress import check_cancelled, current_task, holding
from gdebug.workers.workspace import Process, Workspace, reap

MOST_WORKERS = 6
"""In one kernel. Beyond that, the sessions that have been idle longest give theirs up."""
_GRACE_SECONDS = 0.25  # about what a restart costs, so a nearly finished call is waited for
_PATIENCE_SECONDS = 30.0  # for a cancelled call to end by itself
# Without this, glibc gives each freed tensor back to the system, and the next faults it in again.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Optimizing a large graph takes a third longer with fast bins, which fragment the heap.
_MALLOC["GLIBC_TUNABLES"] = "glibc.malloc.mxfast=0"
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"}
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from gdebug.workers.serve import serve; serve(*sys.argv[2:])"
)
_started: list[weakref.ref["Worker"]] = []
_started_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerSpec:
    """What runs in a worker."""

    title: str
    """Its name in error messages."""
    entry: str
    """`module:function`. It is called with the log's path and `arguments`, and gives a Service."""
    arguments: tuple[str, ...] = ()
    folder: Path | None = None
    """Searched first for every package but numpy."""
    logging_methods: tuple[str, ...] = ()
    """These read the log. After one failed write a C++ stream stays silent, so that restarts it."""
    log_noise: str = "$^"
    """A pattern for the lines of its log that say nothing about a crash."""
    keys_in: Callable[[str, Any], Iterable[int]] | None = None
    """For a worker that holds the user's values: the keys of what a method's result refers to.

    Such a worker is not killed to cancel a call. The call is left to end and its results are
    freed, and its service is told to `hurry`."""
    has_huge_pages: bool = False
    """They make it cheaper to keep many tensors. In a virtual machine, they can triple the time
    that ONNX Runtime takes to optimize BERT-base."""


class Worker:
    """A process of its own, started on first use and again after it dies or was given up."""

    def __init__(self, workspace: Workspace, spec: WorkerSpec) -> None:
        self._workspace, self._spec = workspace, spec
        self._lock = threading.RLock()
        self._process: Process | None = None
        self._replies: _Replies
        self._calls = self._awaited = 0
        self._abandoned: tuple[str, float] | None = None
        """The method that was cancelled and may still be running, and when."""
        self._log = workspace.new_path(".log")
        self._stop_file = self._log.with_suffix(".stop")
        """It exists while a cancelled call may be running."""
        self.generation = 0
        """Counts starts. What the worker held is gone when this changes."""
        self.released: list[tuple[int, int | str]] = []
        """(generation, key) of what it holds, to free with the next call."""
        self._deferred: list[tuple[str, tuple[Any, ...]]] = []
        self._begun: dict[tuple[str, tuple[Any, ...]], int] = {}
        """The numbers of the calls that were sent before anyone asked for their results."""
        self._keys = itertools.count(-1, -1)
        self.pinned = weakref.WeakSet[Any]()
        """Handles of values that cannot be computed again. While there is one, the worker stays."""
        self._used = 0.0
        """When its last call ended; infinite during a call."""

    @property
    def alive(self) -> bool:
        process = self._process  # its poll() says nothing while the reader thread reaps it
        return process is not None and process.poll() is None and not self._replies.is_closed

    def start(self) -> None:
        """Start the process now, so that it loads while the caller does something else."""
        with holding(self._lock):
            self._workspace.check_open()
            if self.alive:
                return
            self.stop()
            package = Path(__file__).parents[2]
            search = json.dumps([*(os.path.abspath(p) for p in sys.path if p), str(package)])
            folder = str(self._spec.folder or "")
            stop_file = str(self._stop_file) if self._spec.keys_in else ""
            service = self._spec.title, self._spec.entry, folder, str(self._log), stop_file
            malloc = _MALLOC | (_HUGE_PAGES if self._spec.has_huge_pages else {})
            with writing(self._log), self._log.open("ab") as log, self._starting():
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _START, search, *service, *self._spec.arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self._workspace.folder,
                    env=malloc | dict(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},
                )
            self._workspace.adopt(self._process)
            self._replies, self._calls = _Replies(self._process), 0
            self.generation += 1
            self._deferred, self._used = [], time.monotonic()
            self.pinned.clear()
            self._make_room()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # no more processes, memory or file handles
            raise SetupError(f"{self._spec.title}'s process cannot start: {error}") from None

    def _make_room(self) -> None:
        with _started_lock:
            live = [w for ref in _started if (w := ref()) and w is not self and w.alive]
            _started[:] = map(weakref.ref, (*live, self))
        used = {worker._workspace: worker._used for worker in sorted(live, key=lambda w: w._used)}
        excess = len(live) + 1 - MOST_WORKERS
        for worker in sorted(live, key=lambda w: (used[w._workspace], bool(w._spec.keys_in))):
            is_idle = worker._workspace is not self._workspace and used[worker._workspace] < inf
            if excess > 0 and is_idle and worker.rest():
                excess -= 1

    def rest(self) -> bool:
        """Stop until the next call, unless it is busy or holds what cannot be made again."""
        if self.pinned or not self._lock.acquire(False):
            return False
        try:
            self.stop()
        finally:
            self._lock.release()
        return True

    def stop(self) -> None:
        with self._lock:
            if self._process is not None:
                self._workspace.dismiss(self._process)
                self._process = self._abandoned = None
                self._begun.clear()
                self._stop_file.unlink(missing_ok=True)

    def defer(self, method: str, *arguments: Any) -> int:
        """Have a tensor made with the next call, which saves a round trip. Returns its key."""
        with holding(self._lock):
            self.start()
            key = next(self._keys)
            self._deferred.append((method, (*arguments, key)))
            return key

    def begin(self, method: str, *arguments: Hashable) -> None:
        """Send a call now. The same `call` collects its result, and any other ends its work."""
        with holding(self._lock):
            self.start()
            self._send([(method, arguments)])
            self._begun[method, arguments] = self._calls

    def _begun_as(self, method: str, arguments: tuple[Any, ...]) -> int | None:
        for call in self._begun:
            if call == (method, arguments):
                return self._begun.pop(call)
        if self._begun and not self._replies.has_ended(self._calls):
            self.stop()
            self.start()
        return None

    def _send(self, calls: list[tuple[str, tuple[Any, ...]]]) -> None:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # its death is reported with the reply
            pickle.dump(calls, self._process.stdin, protocol=5)
            self._process.stdin.flush()
        self._calls += 1

    def _with_pending(self, method: str, arguments: Any) -> list[tuple[str, tuple[Any, ...]]]:
        gone = [self.released.pop() for _ in range(len(self.released))]
        keys = [key for generation, key in gone if generation == self.generation]
        deferred, self._deferred = self._deferred, []
        return [*deferred, *([("free", (keys,))] if keys else []), (method, arguments)]

    def release(self, key: int | str) -> None:
        """Free something large now. If that is cancelled, the next call does it."""
        self.released.append((self.generation, key))
        with contextlib.suppress(GdebugError):
            if self.alive and not self._abandoned:
                self.call("freeing memory", "free", ())

    def call(self, doing: str, method: str, *arguments: Any) -> Any:
        """Run `method` in the worker. `doing` completes "crashed while …"."""
        check_cancelled()
        with holding(self._lock):
            self.start()
            if self._abandoned:
                self._settle(*self._abandoned)
            self._awaited = number = self._begun_as(method, arguments) or self._calls + 1
            assert self._process is not None
            self._used = inf
            try:
                if number > self._calls:
                    self._send(self._with_pending(method, arguments))
                reply = self._wait()
            except BaseException:  # interrupted or cancelled: only killing stops native code
                if self._spec.keys_in and self._calls == number:
                    self._abandoned = method, time.monotonic()
                    with contextlib.suppress(OSError):
                        self._stop_file.touch()
                else:
                    self.stop()
                raise
            finally:
                self._used = time.monotonic()
            if reply is None:
                raise self._death(self._process, doing)
            if isinstance(reply, StorageError) and method in self._spec.logging_methods:
                self.stop()
        if isinstance(reply, GdebugError):
            self._workspace.check_intact()
            raise reply
        return reply[0]

    def _wait(self) -> Any:
        task, deadline = current_task(), None
        while not self._replies.has_ended(self._awaited):
            if task is not None and task.cancelled:
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
                if time.monotonic() >= deadline:
                    check_cancelled()
        return self._replies.unread.pop(self._awaited, None)

    def _settle(self, method: str, since: float) -> None:
        """Wait for the cancelled call, and free what it made."""
        while not self._replies.has_ended(self._calls):
            check_cancelled()
            if time.monotonic() > since + _PATIENCE_SECONDS:
                self.stop()
                raise CrashError(
                    f"{self._spec.title} was stopped, since a cancelled node did not end in "
                    f"{_PATIENCE_SECONDS:.0f} s. The next call starts it again."
                )
        reply = self._replies.unread.pop(self._calls, None)
        if isinstance(reply, tuple) and self._spec.keys_in:
            self.released += [(self.generation, k) for k in self._spec.keys_in(method, reply[0])]
        self._stop_file.unlink(missing_ok=True)
        self._abandoned = None

    def _death(self, process: Process, doing: str) -> GdebugError:
        if failure := self._replies.failure:
            self.stop()
            return SetupError(
                f"{self._spec.title}'s reply cannot be read, while {doing}: {failure}"
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self.stop()
        self._workspace.check_intact()
        code = process.returncode
        if code == -signal.SIGINT:
            return Cancelled(f"Interrupted while {doing}.")
        try:
            how = signal.Signals(-code).name
        except ValueError:
            how = f"exit code {code}"
        if how in ("SIGKILL", "SIGTERM", "SIGHUP"):
            how += ", as when memory runs out" * (how == "SIGKILL")
            return KilledError(
                f"{self._spec.title} crashed ({how}) while {doing}. It was ended from outside, "
                "which says nothing about the model. The next call starts it again."
            )
        text = re.sub(r"\x1b\[[\d;]*m", "", self._log.read_text(errors="replace")[-4000:])
        lines = filter(str.strip, text.splitlines()[1:])
        last = [line for line in lines if not re.search(self._spec.log_noise, line)][-3:]
        said = "\nIts last words: " + "\n".join(last) if last else ""
        return CrashError(
            f"{self._spec.title} crashed ({how}) while {doing}. The next call starts it again; "
            f"blame() finds the pass if one is at fault.{said}"
        )


class _Replies:
    """What one process answers, by the number of the call."""

    def __init__(self, process: Process) -> None:
        self.unread: dict[int, Any] = {}
        self.failure = ""
        """Why a reply could not be read here, though the process lives."""
        self._count, self.is_closed = 0, False
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(process,), daemon=True).start()

    def _read(self, process: Process) -> None:
        assert process.stdout is not None
        try:
            with (
                process.stdout as pipe,
                contextlib.suppress(EOFError, OSError, pickle.UnpicklingError),
            ):
                while True:
                    self.unread[self._count + 1] = pickle.load(pipe)
                    self._count += 1
                    self._news.put(None)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
        finally:
            self.is_closed = True
            self._news.put(None)
        reap(process)

    def has_ended(self, call: int) -> bool:
        """Whether it was answered or the process died. This waits a moment for either."""
        with contextlib.suppress(queue.Empty):
            self._news.get(block=self._count < call, timeout=0.05)
        return self._count >= call or self.is_closed
