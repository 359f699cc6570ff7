"""Holding Python's cycle collector back while a large structure is built."""

import gc
import threading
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
