"""The session's own copy of the inputs that the user gives."""

import os
from typing import Any

from gdebug.backend.config import GivenInputs
from gdebug.backend.request import OpenRequest
from gdebug.backends.arrays import copied, note_files_behind, read_file


def given_inputs(request: OpenRequest, inputs: Any) -> GivenInputs:
    """A PyTorch model's are copied now: a loop may fill the same buffer with its next batch before
    another target is opened or the session is saved. An ONNX model's are copied as they are bound,
    which checks a file's shapes before it is read."""
    note_files_behind(inputs)
    if request.is_onnx:
        return GivenInputs(inputs)
    is_file = isinstance(inputs, str | os.PathLike)
    return GivenInputs(read_file(inputs, request.limits) if is_file else copied(inputs))
