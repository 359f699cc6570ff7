"""The inputs of a run: taking the user's, making some up, and changing their sizes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto

from gdebug.backends.arrays import read_file, to_array
from gdebug.backends.onnx import protos
from gdebug.errors import InputError, suggestion
from gdebug.graph.sizes import UNKNOWN, Dim, evaluate, is_float, nbytes_of
from gdebug.tables import format_bytes
from gdebug.tensors.arrays import Array, dtype_name, numpy_dtype

_MOST_MADE_UP_BYTES = 4 << 30
Inputs = dict[str, Any]


def required(model: ModelProto) -> dict[str, TypeProto]:
    stored = protos.stored_names(model.graph)
    return {value.name: value.type for value in model.graph.input if value.name not in stored}


def _signature(model: ModelProto) -> str:
    def one(name: str, proto: TypeProto) -> str:
        dtype, shape = protos.read_type(proto)
        return f"{name} ({dtype}{'' if shape is None else f'''[{', '.join(map(str, shape))}]'''})"

    return ", ".join(one(*pair) for pair in required(model).items()) or "no inputs"


def bind(model: ModelProto, given: Any) -> Inputs:
    """The user's inputs by name, as copies, checked against the model."""
    wanted = required(model)
    if isinstance(given, str | os.PathLike):
        given = read_file(given)
        if isinstance(given, dict) and list(given) == [f"arr_{i}" for i in range(len(given))]:
            given = given if given.keys() & wanted.keys() else tuple(given.values())
    if not isinstance(given, Mapping):
        several = isinstance(given, tuple) or (isinstance(given, list) and len(wanted) > 1)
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
            f"you gave {', '.join(map(str, given)) or 'nothing'}.{near}"
        )
    bound = {name: _convert(name, data, known[name]) for name, data in given.items()}
    return dict.fromkeys(wanted) | bound


def _convert(name: str, data: Any, proto: TypeProto) -> Any:
    if proto.HasField("optional_type"):
        return None if data is None else _convert(name, data, proto.optional_type.elem_type)
    if proto.HasField("sequence_type"):
        if not isinstance(data, list | tuple):
            raise InputError(f'The input "{name}" is a sequence: give a list of arrays.')
        element = TypeProto()
        element.CopyFrom(proto.sequence_type.elem_type)
        if element.HasField("tensor_type"):
            element.tensor_type.ClearField("shape")  # ONNX Runtime does not hold items to it
        return [_convert(name, item, element) for item in data]
    dtype, shape = protos.read_type(proto)
    if dtype in (None, "map"):
        return data
    try:
        array = to_array(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f'The input "{name}" is not an array: {error}') from None
    array = _cast(name, array, str(dtype), literal=isinstance(data, list | tuple | float))
    if shape is not None and (
        len(shape) != array.ndim
        or any(isinstance(dim, int) and dim != n for dim, n in zip(shape, array.shape, strict=True))
    ):
        raise InputError(
            f'The input "{name}" has the shape {list(array.shape)}, but the model takes '
            f"[{', '.join(map(str, shape))}]."
        )
    return array


def _cast(name: str, array: Array, dtype: str, literal: bool) -> Array:
    had = dtype_name(array)
    if had == dtype == "string" and all(isinstance(item, str | bytes) for item in array.flat):
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    if "string" not in (had, dtype) and (array.dtype.kind != "c" or had == dtype):
        with np.errstate(all="ignore"):
            cast = array.astype(numpy_dtype(dtype), copy=False)
            back = cast.astype(array.dtype, copy=False)
            same = had == dtype or (((back == array) | (back != back) & (array != array)).all())
            same = same and (had == dtype or bool(((cast < 0) == (array < 0)).all()))
        if same or (literal and is_float(dtype)):  # a Python float has no dtype to lose
            return cast
    raise InputError(
        f'The input "{name}" is {had}, but the model takes {dtype}, and converting it would '
        "change its values. Convert it yourself if that is what you want."
    )


def _axes(model: ModelProto) -> dict[str, tuple[Dim, ...]]:
    shapes = {name: protos.read_type(proto)[1] for name, proto in required(model).items()}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def name_open_axes(model: ModelProto) -> ModelProto:
    """A model whose open input axes all have names, so that sizes can be worked out from them."""
    if not any(UNKNOWN in shape for shape in _axes(model).values()):
        return model
    named = protos.copy_of(model)
    for position, proto in enumerate(required(named).values()):
        for axis, dim in enumerate(proto.tensor_type.shape.dim):
            if protos.read_type(proto)[1][axis] == UNKNOWN:  # type: ignore[index]
                dim.dim_param = f"input{position}_axis{axis}"
    return named


def sizes_of(model: ModelProto, inputs: Inputs) -> dict[str, int]:
    """The size that each symbolic dimension has in these inputs."""
    sizes: dict[str, int] = {}
    torn = set()
    for name, shape in _axes(model).items():
        for dim, size in zip(shape, np.shape(inputs[name]), strict=False):
            if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                torn.add(dim)  # the runtime allows it, but the name then tells no size
    return {dim: size for dim, size in sizes.items() if dim not in torn}


def check_names(dims: Mapping[str, int], known: Mapping[str, int] | Sequence[str]) -> None:
    for name in dims:
        if name not in known:
            has = f"It has {', '.join(known)}." if known else "All its sizes are fixed."
            raise InputError(
                f'dims names "{name}", but the model has no such dimension. {has}'
                + suggestion(name, known)
            )


def resize(model: ModelProto, inputs: Inputs, dims: Mapping[str, int]) -> Inputs:
    """The inputs, repeated or cut along their symbolic axes."""
    resized = dict(inputs)
    for name, shape in _axes(model).items():
        for axis, dim in enumerate(shape):
            size, array = evaluate(dim, dims), resized[name]
            if size is not None and size != array.shape[axis]:
                sizes = [*array.shape[:axis], size, *array.shape[axis + 1 :]]
                _check_size(name, dtype_name(array), sizes)
                resized[name] = (
                    np.take(array, np.arange(size), axis, mode="wrap")
                    if array.shape[axis]
                    else np.zeros(sizes, array.dtype)
                )
    return resized


def make_up(model: ModelProto, dims: Mapping[str, int]) -> Inputs:
    """Seeded inputs. Open sizes are 1 for a batch, 3 for channels, 64 for a picture, else 16."""
    open_axes = [
        (dim, axis, len(shape))
        for shape in _axes(model).values()
        for axis, dim in enumerate(shape)
        if isinstance(dim, str)
    ]
    check_names(dims, list(dict.fromkeys(dim for dim, _, _ in open_axes)))
    sizes = dict(dims)
    for dim, axis, rank in sorted(open_axes, key=lambda item: not item[0].isidentifier()):
        usual = (1, 3, 64, 64)[axis] if rank == 4 and "seq" not in dim.lower() else 16
        usual = 1 if "batch" in dim.lower() or (axis == 0 and rank > 1) else usual
        sizes.setdefault(dim, evaluate(dim, sizes) or usual)
    random = np.random.default_rng(0)
    return {
        name: _made(model, name, proto, sizes, random) for name, proto in required(model).items()
    }


def _check_size(name: str, dtype: str, sizes: Sequence[int]) -> None:
    if (size := nbytes_of(dtype, sizes) or 0) > _MOST_MADE_UP_BYTES:
        raise InputError(
            f'An input "{name}" of shape {list(sizes)} would take {format_bytes(size)}. '
            "Pass smaller dims=, or inputs of your own."
        )


def _made(
    model: ModelProto, name: str, proto: TypeProto, dims: Mapping[str, int], random: Any
) -> Any:
    if proto.HasField("optional_type"):
        return _made(model, name, proto.optional_type.elem_type, dims, random)
    if proto.HasField("sequence_type"):
        return [_made(model, name, proto.sequence_type.elem_type, dims, random) for _ in range(2)]
    dtype, shape = protos.read_type(proto)
    if dtype is None or dtype == "map":
        raise InputError(f'Cannot make up the input "{name}", which is no tensor. Pass inputs=.')
    sizes = [4 if (size := evaluate(dim, dims)) is None else size for dim in shape or ()]
    _check_size(name, dtype, sizes)
    if dtype == "string":
        return np.array(random.choice(["a", "b", "c"], sizes), object)
    data: Any
    if "mask" in name.lower() or (dtype == "bool" and not sizes):
        data = np.ones(sizes)
    elif is_float(dtype):
        data = random.standard_normal(sizes, np.float32)
    elif rows := _rows_indexed_by(model, name):
        data = random.integers(0, rows, sizes)
    else:  # a lone integer is usually a count or a length, and others are valid indices if small
        data = random.integers(0, 2, sizes) + (2 if np.prod(sizes) == 1 and dtype != "bool" else 0)
        data = random.integers(0, 128, sizes) if dtype in ("uint8", "int8") else data
    return np.array(data).astype(numpy_dtype(dtype))


def _rows_indexed_by(model: ModelProto, name: str) -> int | None:
    """The length of the smallest table that this input picks rows of."""
    tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    same, rows = {name}, []
    for node in model.graph.node:
        if node.op_type in ("Cast", "Reshape", "Unsqueeze", "Squeeze") and node.input[0] in same:
            same.update(node.output)
        elif node.op_type == "Gather" and node.input[1] in same and tables.get(node.input[0]):
            rows.append(tables[node.input[0]][next((a.i for a in node.attribute), 0)])
    return min(rows, default=None)
