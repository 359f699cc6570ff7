"""A tokenizer's output as the inputs of a model, which often takes more or fewer than it has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto

from gdebug.backends.arrays import to_array
from gdebug.backends.onnx.inputs import decoders
from gdebug.backends.onnx.model import protos
from gdebug.errors import InputError
from gdebug.tensors.arrays import numpy_dtype

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def is_encoding(given: Any) -> bool:
    """Of transformers or of tokenizers, neither of which need be installed."""
    first = given[0] if isinstance(given, list) and given else given
    classes = {kind.__name__ for kind in type(given).__mro__}
    return bool(classes & {"BatchEncoding", "BatchFeature"}) or hasattr(first, "type_ids")


def inputs_from(given: Any, model: ModelProto, wanted: Mapping[str, TypeProto]) -> dict[str, Any]:
    """What the model does not take is left out. What follows from the tokens is added."""
    if not isinstance(given, Mapping):
        batch = given if isinstance(given, list) else [given]
        given = {name: [getattr(one, field) for one in batch] for name, field in _FIELDS.items()}
    types = {name: protos.read_type(proto) for name, proto in wanted.items()}
    if len(wanted) == 1 and not given.keys() & wanted.keys() and "input_ids" in given:
        given = dict.fromkeys(wanted, given["input_ids"])
    inputs = {name: _batched(name, given[name], types[name][1]) for name in wanted if name in given}
    if "input_ids" not in inputs or inputs["input_ids"].ndim != 2:
        return inputs or dict(given)
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", np.ones_like(ids))
    derived = {
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.maximum(mask.cumsum(-1) - 1, 0),
        "cache_position": np.arange(ids.shape[1]),
        "use_cache_branch": False,
    }
    for name, axis in decoders.cache_axes(model).items():
        dtype, shape = types[name]
        sizes = [dim if isinstance(dim, int) else len(ids) for dim in shape or ()]
        sizes[axis] = 0
        derived[name] = np.zeros(sizes, numpy_dtype(str(dtype)))
    return {name: derived[name] for name in wanted if name in derived} | inputs


def _batched(name: str, data: Any, shape: tuple[Any, ...] | None) -> Any:
    try:
        array = to_array(data)
    except ValueError:
        raise InputError(
            f'The rows of "{name}" differ in length. Call the tokenizer with padding=True.'
        ) from None
    return array[None] if shape is not None and len(shape) == array.ndim + 1 else array
