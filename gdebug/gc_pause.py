"""Holding Python's cycle collector back while a large structure is built, and waking it."""

import _thread
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_holder = threading.Lock()


@contextmanager
def gc_paused() -> Iterator[None]:
    """Each collection walks all that was built so far, though none of it is garbage."""
    is_first = _holder.acquire(blocking=False)
    pauses = is_first and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
        if is_first:
            _holder.release()


def collect_soon() -> None:
    """A forgotten session's workers end when it is collected, and an idle kernel never collects.

    This is safe in a finalizer, where `threading` could wait for a lock that its caller holds.
    """

    def collect() -> None:
        time.sleep(0.2)  # until the object that is dying has let go of the rest
        gc.collect()

    _thread.start_new_thread(collect, ())
