"""Progress and cancellation for slow work, without a parameter on every function."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gdebug.errors import Cancelled


class Task:
    """Work that another thread may follow and cancel."""

    def __init__(self, on_progress: Callable[[str], None] | None = None) -> None:
        self.on_progress = on_progress
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the task of the calling thread."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Task | None] = ContextVar("gdebug_task", default=None)


def current_task() -> Task | None:
    return _current.get()


def check_cancelled() -> None:
    task = _current.get()
    if task is not None and task.cancelled:
        raise Cancelled("The work was cancelled.")


def report(message: str) -> None:
    """Tell whoever follows the current task what is happening now."""
    check_cancelled()
    task = _current.get()
    if task is not None and task.on_progress is not None:
        task.on_progress(message)


@contextmanager
def holding(lock: "threading.Lock | threading.RLock") -> Iterator[None]:
    """Hold a lock; the wait for it can be cancelled."""
    while not lock.acquire(timeout=0.05):
        check_cancelled()
    try:
        yield
    finally:
        lock.release()
