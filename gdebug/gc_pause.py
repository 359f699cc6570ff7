"""Holding Python's cycle collector back while a large structure is built, and waking it."""

import _thread
import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_pauses: set[object] = set()
_collecting = _thread.allocate_lock()
# A thread that is freeing a tensor while Python ends aborts the process.
atexit.register(_collecting.acquire, timeout=5)


@contextmanager
def gc_paused() -> Iterator[object]:
    """Each collection walks all that was built so far, though none of it is garbage.

    The collector comes back when the last thread's pause ends, unless the user had turned it off.
    """
    pause = object()
    try:
        if _pauses or gc.isenabled():
            _pauses.add(pause)
            gc.disable()
        yield pause
    finally:
        _end(pause)


@contextmanager
def gc_paused_for(seconds: float) -> Iterator[None]:
    """At most that long, for work that also waits. The user's own garbage piles up meanwhile."""
    with gc_paused() as pause:
        timer = threading.Timer(seconds, _end, [pause])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


def _end(pause: object) -> None:
    with suppress(KeyError):
        _pauses.remove(pause)
        if not _pauses:
            gc.enable()


def _end_all() -> None:
    """A forked child, such as a data loader, lacks the threads that would end them."""
    for pause in list(_pauses):
        _end(pause)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_end_all)


def collect_soon() -> None:
    """A forgotten session's workers end when it is collected, and an idle kernel never collects.

    This is safe in a finalizer, where `threading` could wait for a lock that its caller holds.
    """

    def collect() -> None:
        time.sleep(0.2)  # until the object that is dying has let go of the rest
        with _collecting:
            gc.collect()

    _thread.start_new_thread(collect, ())
