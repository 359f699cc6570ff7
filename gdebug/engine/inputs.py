"""The session's own copy of the inputs that the user gives."""

import os
from typing import Any

import numpy as np

from gdebug.backend.config import GivenInputs
from gdebug.backend.request import OpenRequest
from gdebug.backends.arrays import copied, read_file
from gdebug.backends.mapped import leaves, note_files_behind
from gdebug.errors import InputError
from gdebug.limits import Limits, how_to_raise, over


def given_inputs(request: OpenRequest, inputs: Any) -> GivenInputs:
    """A PyTorch model's are copied now: a loop may fill the same buffer with its next batch before
    another target is opened or the session is saved. An ONNX model's are copied as they are bound,
    which checks a file's shapes before it is read."""
    note_files_behind(inputs)
    _check_broadcasts(inputs, request.limits)
    if request.is_onnx:
        return GivenInputs(inputs)
    is_file = isinstance(inputs, str | os.PathLike)
    return GivenInputs(read_file(inputs, request.limits) if is_file else copied(inputs))


def _check_broadcasts(inputs: Any, limits: Limits) -> None:
    """A broadcast view takes no memory until it is copied."""
    for item in leaves(inputs):
        has_layout = hasattr(type(item), "layout")
        is_tensor = has_layout and str(item.layout) == "torch.strided" and not item.is_nested
        strides = (
            item.stride() if is_tensor else item.strides if isinstance(item, np.ndarray) else ()
        )
        if 0 in strides and item.nbytes > limits.input_bytes:
            raise InputError(
                f"A copy of the broadcast input of shape {list(item.shape)} would take "
                f"{over(item.nbytes, limits.input_bytes)}. {how_to_raise('input_bytes')}"
            )
