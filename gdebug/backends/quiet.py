"""Silence for libraries that log and warn as they work."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

import numpy as np

_LOGGERS = ("onnx_ir", "onnxscript", "onnx_shape_inference")


@contextlib.contextmanager
def quiet(*names: str) -> Iterator[None]:
    """Keep a library's advice out of the user's notebook."""
    loggers = [logging.getLogger(name) for name in (*_LOGGERS, *names)]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        # Warning filters are global: restoring them from a job would undo a cell's own changes.
        in_cell = threading.current_thread() is threading.main_thread()
        with warnings.catch_warnings(action="ignore") if in_cell else np.errstate(all="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            if level <= logging.CRITICAL:  # else another thread's silence was recorded
                logger.setLevel(level)
