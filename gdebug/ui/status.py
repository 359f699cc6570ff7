"""One line of progress, in a notebook or a terminal, for work that turns out to be slow."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gdebug.errors import printable
from gdebug.progress import Task, current_task
from gdebug.tables import keeping_random_state

_QUIET_SECONDS = 1.0


@contextmanager
def status_line(after: float = _QUIET_SECONDS) -> Iterator[Callable[[str], None]]:
    """A function that shows its text in place of the last. The line goes when the block ends."""
    started, handle = time.monotonic(), None
    ipython = sys.modules.get("IPython")
    in_kernel = hasattr(ipython and ipython.get_ipython(), "kernel")

    def show(text: str) -> None:
        nonlocal handle
        if time.monotonic() - started < after:
            return
        if in_kernel:
            from IPython.display import display

            bundle: Any = {"text/plain": f"{text} …"}
            if handle is None:
                handle = display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]
            else:
                handle.update(bundle, raw=True)
        elif sys.stderr.isatty():
            with keeping_random_state():
                from rich.console import Console
                from rich.text import Text

            plain = Text(printable(text))
            handle = handle or Console(stderr=True).status(plain)
            handle.update(plain)
            handle.start()

    try:
        yield show
    finally:
        if handle is not None and in_kernel:
            handle.update({"text/html": "<span></span>", "text/plain": ""}, raw=True)
        elif handle is not None:
            handle.stop()


@contextmanager
def with_progress(progress: Callable[[str], None] | None = None) -> Iterator[None]:
    """Report the block's progress to `progress`, or else in a status line."""
    if progress is None and current_task() is not None:  # the page follows it already
        yield
        return
    with status_line() as show, Task(progress or show).active():
        yield
