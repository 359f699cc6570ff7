"""The session's own copy of the inputs that the user gives."""

import copy
import os
from collections import UserDict
from typing import Any

import numpy as np

from gdebug.backend.config import GivenInputs
from gdebug.backend.request import OpenRequest
from gdebug.backends.arrays import note_files_behind, read_file


def given_inputs(request: OpenRequest, inputs: Any) -> GivenInputs:
    """A PyTorch model's are copied now: a loop may fill the same buffer with its next batch before
    another target is opened or the session is saved. An ONNX model's are copied as they are bound,
    which checks a file's shapes before it is read."""
    note_files_behind(inputs)
    if request.is_onnx:
        return GivenInputs(inputs)
    is_file = isinstance(inputs, str | os.PathLike)
    return GivenInputs(read_file(inputs, request.limits) if is_file else _copied(inputs))


def _copied(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.copy(order="K")
    if hasattr(item, "detach") and hasattr(item, "clone"):
        return item.detach().clone()
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    if isinstance(item, tuple) and hasattr(item, "_make"):
        return item._make(map(_copied, item))
    if isinstance(item, dict | UserDict):
        own = copy.copy(item)
        for key in item:
            own[key] = _copied(item[key])
        return own
    return item
