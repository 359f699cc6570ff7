"""Keeping jobs that touch PyTorch's global state from overlapping a cell."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from gdebug.progress import holding

_TURN = threading.Lock()


class _Cells:
    """Holds the turn while a cell runs."""

    def __init__(self) -> None:
        self._has_turn = False

    def begin(self, _info: Any = None) -> None:
        self._has_turn = self._has_turn or _TURN.acquire()

    def end(self, _result: Any = None) -> None:
        if self._has_turn:
            self._has_turn = False
            _TURN.release()


@cache
def watch_cells() -> None:
    shell: Any = get_ipython()
    if hasattr(shell, "kernel"):
        cells = _Cells()
        if shell.kernel.get_parent().get("header", {}).get("msg_type") == "execute_request":
            cells.begin()
        shell.events.register("pre_run_cell", cells.begin)
        shell.events.register("post_run_cell", cells.end)


@contextmanager
def between_cells() -> Iterator[None]:
    """Wait for the running cell to end, and make the next one wait."""
    with holding(_TURN):
        yield
