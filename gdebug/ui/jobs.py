"""A thread that works through jobs in order, so that no message handler ever waits."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gdebug.progress import Task, check_cancelled


@dataclass(eq=False)
class Job:
    work: Callable[[], None]
    """It handles its own errors, `Cancelled` included."""
    key: str | None = None
    """A waiting job is dropped when another with its key arrives."""
    cancel_on_change: bool = False
    task: Task = field(default_factory=Task)


class JobThread:
    """The thread lives only while there is work."""

    def __init__(self) -> None:
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._lock = threading.Lock()
        self._is_started = False

    def submit(self, job: Job) -> None:
        with self._lock:
            if job.key is not None:
                self._waiting = deque(other for other in self._waiting if other.key != job.key)
            self._waiting.append(job)
            if not self._is_started:
                self._is_started = True
                threading.Thread(target=self._work, name="gdebug-jobs", daemon=True).start()

    def is_waiting(self, key: str) -> bool:
        with self._lock:
            return any(job.key == key for job in self._waiting)

    def wait(self) -> None:
        """Return once there is no work left."""
        while self._is_started:
            check_cancelled()
            time.sleep(0.05)

    def cancel(self, everything: bool = False) -> None:
        with self._lock:
            for job in (self._running, *self._waiting):
                if job is not None and (everything or job.cancel_on_change):
                    job.task.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                job = self._running = self._waiting.popleft() if self._waiting else None
                if job is None:
                    self._is_started = False
                    return
            with job.task.active():
                job.work()
