"""Checking the user's inputs against the model."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto

from gdebug.backend.samples import DimensionError
from gdebug.backends.arrays import StoredArray, to_array
from gdebug.backends.onnx.inputs import tokenizer
from gdebug.backends.onnx.inputs.files import read_inputs
from gdebug.backends.onnx.model import protos
from gdebug.errors import InputError, suggestion
from gdebug.graph.sizes import UNKNOWN, Dim, is_float
from gdebug.limits import Limits
from gdebug.tensors.arrays import Array, dtype_name, numpy_dtype

_MOST_LISTED = 12
_REAL = ("bool", "int", "uint", "float", "bfloat")
Feeds = Mapping[str, Any]


def required(model: ModelProto) -> dict[str, TypeProto]:
    stored = protos.stored_names(model.graph)
    return {value.name: value.type for value in model.graph.input if value.name not in stored}


def _signature(model: ModelProto) -> str:
    def one(name: str, proto: TypeProto) -> str:
        dtype, shape = protos.read_type(proto)
        return f"{name} ({dtype}{'' if shape is None else f'''[{', '.join(map(str, shape))}]'''})"

    return _listed([one(*pair) for pair in required(model).items()]) or "no inputs"


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def bind(model: ModelProto, given: Any, limits: Limits | None = None) -> Feeds:
    """The user's inputs by name, as copies, checked against the model."""
    wanted, limits = required(model), limits or Limits()
    if isinstance(given, str | os.PathLike):
        given = read_inputs(given, wanted, limits)
    elif tokenizer.is_encoding(given):
        given = tokenizer.inputs_from(given, model, wanted)
    if not isinstance(given, Mapping):
        several = isinstance(given, tuple) or _lists_the_inputs(given, wanted)
        items = given if several else (given,)
        if len(items) != len(wanted):
            raise InputError(f"The model takes {_signature(model)}; you gave {len(items)}.")
        given = dict(zip(wanted, items, strict=True))
    known = {value.name: value.type for value in model.graph.input}
    extra = [str(name) for name in given if name not in known]
    missing = [n for n, t in wanted.items() if n not in given and not t.HasField("optional_type")]
    if missing or extra:
        what = f'"{missing[0]}" is missing' if missing else f'"{extra[0]}" is not in the model'
        near = suggestion(extra[0], missing or wanted) if extra else ""
        raise InputError(
            f"The input {what}. The model takes {_signature(model)}; "
            f"you gave {_listed(list(map(str, given))) or 'nothing'}.{near}"
        )
    if model.ir_version < 4 and (fixed := [name for name in given if name not in wanted]):
        raise InputError(
            f'"{fixed[0]}" is a weight, and before IR version 4 ONNX Runtime takes no other value '
            "for one. Leave it out, or set `model.ir_version = 4`."
        )
    bound = {name: _convert(name, data, known[name], limits) for name, data in given.items()}
    return dict.fromkeys(wanted) | bound


def _lists_the_inputs(given: Any, wanted: Mapping[str, TypeProto]) -> bool:
    """For a model of one input, `[x]` is that input unless `x` alone has the right rank."""
    if not isinstance(given, list) or len(wanted) != 1:
        return isinstance(given, list)
    shape = protos.read_type(next(iter(wanted.values())))[1]
    return len(given) == 1 and shape is not None and getattr(given[0], "ndim", None) == len(shape)


def _convert(name: str, data: Any, proto: TypeProto, limits: Limits) -> Any:
    is_text = protos.read_type(proto)[0] == "string"
    if isinstance(data, os.PathLike) or (isinstance(data, str) and not is_text and _is_file(data)):
        data = read_inputs(data, {name: proto}, limits)
        if isinstance(data, dict) and name not in data:
            raise InputError(f'The file for the input "{name}" holds only {_listed(list(data))}.')
        data = data[name] if isinstance(data, dict) else data
    if proto.HasField("optional_type"):
        return None if data is None else _convert(name, data, proto.optional_type.elem_type, limits)
    if proto.HasField("sequence_type"):
        if not isinstance(data, list | tuple):
            raise InputError(f'The input "{name}" is a sequence: give a list of arrays.')
        element = TypeProto()
        element.CopyFrom(proto.sequence_type.elem_type)
        if element.HasField("tensor_type"):
            element.tensor_type.ClearField("shape")  # ONNX Runtime does not hold items to it
        return [_convert(name, item, element, limits) for item in data]
    dtype, shape = protos.read_type(proto)
    if isinstance(data, StoredArray):
        _check_shape(name, data.shape, shape)
        data = data.read()
    if dtype in (None, "map"):
        return data
    try:
        array = to_array(data)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise InputError(f'The input "{name}" is not an array: {error}') from None
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InputError(f'The input "{name}" is {type(data).__name__}, not an array of {dtype}.')
    is_literal = type(data) in (list, tuple, float) and not _holds_arrays(data)
    array = _cast(name, array, str(dtype), is_literal)
    if np.isscalar(data) and shape and all(dim == 1 for dim in shape):
        array = array.reshape([1] * len(shape))
    _check_shape(name, array.shape, shape)
    return array


def _check_shape(name: str, sizes: Sequence[int], shape: Sequence[Dim] | None) -> None:
    if shape is not None and (
        len(shape) != len(sizes)
        or any(isinstance(dim, int) and dim != n for dim, n in zip(shape, sizes, strict=True))
    ):
        raise InputError(
            f'The input "{name}" has the shape {list(sizes)}, but the model takes '
            f"[{', '.join(map(str, shape))}]."
        )


def _is_file(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz", ".pb"))


def _holds_arrays(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")


def _cast(name: str, array: Array, dtype: str, literal: bool) -> Array:
    had = dtype_name(array)
    if had == dtype == "string":
        try:
            texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        except UnicodeDecodeError:
            raise InputError(f'The input "{name}" holds bytes that are not UTF-8 text.') from None
        return np.array(texts, object).reshape(array.shape)
    if had == dtype:
        return array.astype(numpy_dtype(dtype), copy=False)  # in this machine's byte order
    if "string" not in (had, dtype) and had.startswith(_REAL):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            cast = array.astype(numpy_dtype(dtype))
            back = cast.astype(array.dtype)
            same = ((back == array) | (back != back) & (array != array)).all()
            same = same and ((cast < 0) == (array < 0)).all()
            # A Python float has no dtype to lose, so it may round, but not overflow.
            rounds = literal and is_float(had) and is_float(dtype)
            if same or (rounds and (np.isfinite(back) == np.isfinite(array)).all()):
                return cast
    raise InputError(
        f'The input "{name}" is {had}, but the model takes {dtype}, and converting it would '
        "change its values. Convert it yourself if that is what you want."
    )


def axes_of(model: ModelProto) -> dict[str, tuple[Dim, ...]]:
    shapes = {name: protos.read_type(proto)[1] for name, proto in required(model).items()}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def name_open_axes(model: ModelProto) -> ModelProto:
    """A model whose open input axes all have names, so that sizes can be worked out from them."""
    if not any(UNKNOWN in shape for shape in axes_of(model).values()):
        return model
    named = protos.copy_of(model)
    for position, proto in enumerate(required(named).values()):
        for axis, dim in enumerate(proto.tensor_type.shape.dim):
            if protos.read_type(proto)[1][axis] == UNKNOWN:  # type: ignore[index]
                dim.dim_param = f"input{position}_axis{axis}"
    return named


def sizes_of(model: ModelProto, inputs: Feeds) -> dict[str, int]:
    """The size that each symbolic dimension has in these inputs."""
    sizes: dict[str, int] = {}
    torn = set()
    for name, shape in axes_of(model).items():
        for dim, size in zip(shape, np.shape(inputs[name]), strict=False):
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                torn.add(dim)  # the runtime allows it, but the name then tells no size
    return {dim: size for dim, size in sizes.items() if dim not in torn}


def check_names(dims: Mapping[str, int], known: Mapping[str, int] | Sequence[str]) -> None:
    for name in dims:
        if name not in known:
            has = f"It has {', '.join(known)}." if known else "All its sizes are fixed."
            raise DimensionError(
                f'dims names "{name}", but the model has no such dimension. {has}'
                + suggestion(name, known)
            )
