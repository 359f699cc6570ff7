"""The session's own copy of the inputs that the user gives."""

import os
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from gdebug.backend.config import GivenInputs
from gdebug.backend.request import OpenRequest
from gdebug.backends.arrays import copied, read_file
from gdebug.backends.mapped import leaves, note_files_behind
from gdebug.errors import InputError
from gdebug.limits import Limits, how_to_raise, over
from gdebug.tables import quoted_few

_COPIED = (
    "An input is the model's own {}, or a view of it, and the model was given a copy. A write, a "
    "gradient or a test by `is` that links the two was not checked."
)


def given_inputs(request: OpenRequest, inputs: Any) -> GivenInputs:
    """A PyTorch model's are copied now: a loop may fill the same buffer with its next batch before
    another target is opened or the session is saved. An ONNX model's are copied as they are bound,
    which checks a file's shapes before it is read."""
    note_files_behind(inputs)
    _check_broadcasts(inputs, request.limits)
    if request.is_onnx:
        return GivenInputs(inputs)
    if isinstance(inputs, str | os.PathLike):
        return GivenInputs(read_file(inputs, request.limits))
    shared = _shared_tensors(request.model, inputs)
    return GivenInputs(copied(inputs), _COPIED.format(quoted_few(shared)) if shared else "")


def _shared_tensors(model: Any, inputs: Any) -> list[str]:
    """Those of a module that lie in the same storage as an input."""
    given = set(map(_storage_of, leaves(inputs))) - {0}
    is_module = hasattr(type(model), "named_modules")
    return [
        f"{path}.{name}".lstrip(".")
        for path, part in (model.named_modules() if is_module else ())
        for name, held in chain(
            part.named_parameters(recurse=False),
            part.named_buffers(recurse=False),
            vars(part).items(),
        )
        if _storage_of(held) in given
    ]


def _storage_of(item: Any) -> int:
    with suppress(RuntimeError, ValueError):  # it has no storage of its own
        if hasattr(type(item), "untyped_storage") and not item.is_meta:
            return int(item.untyped_storage().data_ptr())
    return 0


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
