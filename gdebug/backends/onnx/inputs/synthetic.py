"""Inputs in the sizes that `dims` asks for: seeded ones, or the user's repeated or cut."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto

from gdebug.backends.onnx.inputs.constraints import Demands
from gdebug.backends.onnx.inputs.decoders import Decoder, Shapes, find_decoder
from gdebug.backends.onnx.inputs.feeds import Feeds, axes_of, check_names, required, sizes_of
from gdebug.backends.onnx.model import protos
from gdebug.graph.sizes import bits_of, evaluate, is_float
from gdebug.limits import Limits, check_inputs
from gdebug.tensors.arrays import CHUNK, Array, numpy_dtype

_SEQUENCE_LENGTH = 2
_FACTORS = re.compile(r"scales?$|speed|temperature|penalty")


def make_up(model: ModelProto, dims: Mapping[str, int], limits: Limits) -> Feeds:
    axes, demands = axes_of(model), Demands(model.graph)
    decoder = find_decoder(model, axes)
    sizes = _open_sizes(model, dims, demands, decoder)
    shapes = {}
    for name, proto in required(model).items():
        shape = protos.read_type(_innermost(proto))[1] or ()
        shapes[name] = [4 if (size := evaluate(dim, sizes)) is None else size for dim in shape]
    if decoder:
        decoder.agree(shapes, dims)
    _check_size(model, shapes, limits)
    maker = _InputMaker(model, demands, shapes, decoder.values(shapes) if decoder else {})
    return {name: maker.made(name, proto) for name, proto in required(model).items()}


def resize(model: ModelProto, inputs: Feeds, dims: Mapping[str, int], limits: Limits) -> Feeds:
    axes, had = axes_of(model), sizes_of(model, inputs)
    check_names(dims, had)
    if all(had[name] == size for name, size in dims.items()):
        return inputs
    plain = {name: size for name, size in had.items() if name.isidentifier()}
    # A size such as `2*seq` follows its parts.
    sizes = {n: size for n, size in had.items() if n in plain or evaluate(n, plain) != size}
    shapes = {
        name: [
            old if (size := evaluate(dim, {**sizes, **dims})) is None else size
            for dim, old in zip(shape, inputs[name].shape, strict=True)
        ]
        for name, shape in axes.items()
    }
    if decoder := find_decoder(model, axes):
        decoder.agree(shapes, dims)
    changed = {name: shape for name, shape in shapes.items() if shape != [*inputs[name].shape]}
    _check_size(model, changed, limits)
    return dict(inputs) | {name: _wrapped(inputs[name], shape) for name, shape in changed.items()}


def _wrapped(array: Array, shape: Sequence[int]) -> Array:
    if not array.size:
        return np.zeros(shape, array.dtype)
    array = array[tuple(slice(size) for size in shape)]
    grown = [(0, size - had) for size, had in zip(shape, array.shape, strict=True)]
    return np.pad(array, grown, "wrap") if array.size else np.zeros(shape, array.dtype)


def _open_sizes(
    model: ModelProto, dims: Mapping[str, int], demands: Demands, decoder: Decoder | None
) -> dict[str, int]:
    """What the graph demands; else 1 for a batch, 3 for channels, 64 for a picture, or 16."""
    caches = {**decoder.caches, **decoder.encoder_axes} if decoder else {}
    types, usual, demanded = required(model), dict[str, int](), dict[str, int]()
    for name, shape in axes_of(model).items():
        free = [(axis, dim) for axis, dim in enumerate(shape) if isinstance(dim, str)]
        is_signal = is_float(protos.read_type(types[name])[0]) and name not in caches
        wants = demands.sizes(name, len(shape)) if is_signal and any(a for a, _ in free) else {}
        for axis, dim in free:
            is_picture = len(shape) == 4 and "seq" not in dim.lower() and name not in caches
            is_batch = "batch" in dim.lower() or (axis == 0 and len(shape) > 1)
            usual.setdefault(dim, 1 if is_batch else (1, 3, 64, 64)[axis] if is_picture else 16)
            if axis in wants and "batch" not in dim.lower():
                demanded.setdefault(dim, wants[axis])
    check_names(dims, list(usual))
    sizes = {**demanded, **(decoder.preferred_sizes() if decoder else {}), **dims}
    for dim in sorted(usual, key=lambda dim: not dim.isidentifier()):
        sizes.setdefault(dim, usual[dim] if (size := evaluate(dim, sizes)) is None else size)
    return sizes


def _innermost(proto: TypeProto) -> TypeProto:
    kind = proto.WhichOneof("value")
    is_wrapper = kind in ("optional_type", "sequence_type")
    return _innermost(getattr(proto, str(kind)).elem_type) if is_wrapper else proto


def _check_size(model: ModelProto, shapes: Shapes, limits: Limits) -> None:
    def nbytes(name: str) -> int:
        copies = _SEQUENCE_LENGTH ** str(protos.read_type(types[name])[0]).count("sequence")
        bits = bits_of(protos.read_type(_innermost(types[name]))[0]) or 64
        # numpy refuses a huge shape even if one of its axes is empty.
        return int(copies * math.prod(max(size, 1) for size in shapes[name]) * -(-bits // 8))

    types = required(model)
    check_inputs({name: (shape, nbytes(name)) for name, shape in shapes.items()}, limits)


class _InputMaker:
    def __init__(
        self, model: ModelProto, demands: Demands, shapes: Shapes, known: Mapping[str, Any]
    ) -> None:
        self._model, self._demands, self._shapes, self._known = model, demands, shapes, known
        self._random = np.random.default_rng(0)

    def made(self, name: str, proto: TypeProto) -> Any:
        if proto.HasField("optional_type"):
            return self.made(name, proto.optional_type.elem_type)
        if proto.HasField("sequence_type"):
            return [self.made(name, proto.sequence_type.elem_type) for _ in range(_SEQUENCE_LENGTH)]
        if proto.HasField("map_type"):
            return self._map(name, proto)
        dtype, shape = protos.read_type(proto)[0], self._shapes[name]
        if dtype is None:
            return None  # the graph still draws, and the runtime names the type that it lacks
        array = np.empty(shape, numpy_dtype(dtype))
        if (fixed := self._fixed(name, dtype, shape)) is not None:
            array[...] = fixed
            return array
        rows = None if is_float(dtype) else self._demands.rows(name)
        flat = array.reshape(-1)
        for start in range(0, flat.size, CHUNK):  # drawn whole, wider numbers would pass the limit
            part = flat[start : start + CHUNK]
            part[:] = self._drawn(dtype, part.size, rows, flat.size == 1)
        return array

    def _fixed(self, name: str, dtype: str, shape: Sequence[int]) -> Any:
        """The value of an input that random numbers would make meaningless."""
        folded = name.lower()
        if dtype == "string" or name in self._known:
            return self._known.get(name)
        if "mask" in folded or (dtype == "bool" and not shape):
            return 1
        if len(shape) > 1:
            return None
        if is_float(dtype):
            return 1 if _FACTORS.search(folded) else None
        if dtype in ("int32", "int64") and re.search(r"len(gth)?s?$", folded):
            return self._length_meant_by(folded)
        return 16_000 if dtype == "int64" and folded in ("sr", "sample_rate") else None

    def _length_meant_by(self, name: str) -> int | None:
        """`input_lengths` tells how much of `input` counts: all of its open axis."""
        axes = axes_of(self._model)
        wide = [other for other, shape in axes.items() if len(shape) > 1]
        for other in sorted(wide, key=lambda other: not name.startswith(other.lower()))[:1]:
            free = [axis for axis, dim in enumerate(axes[other]) if axis and isinstance(dim, str)]
            return self._shapes[other][free[0] if free else 1]
        return None

    def _drawn(self, dtype: str, count: int, rows: int | None, is_alone: bool) -> Any:
        if dtype == "string":
            return np.array(["a", "b", "c"], object)[self._random.integers(0, 3, count)]
        if is_float(dtype):
            return self._random.standard_normal(count, np.float32)
        if rows:
            return self._random.integers(0, min(rows, 2 ** ((bits_of(dtype) or 8) - 1)), count)
        if dtype in ("uint8", "int8"):
            return self._random.integers(0, 128, count)
        # A lone integer is usually a count or a length, and others are valid indices if small.
        return self._random.integers(0, 2, count) + (2 if is_alone and dtype != "bool" else 0)

    def _map(self, name: str, proto: TypeProto) -> dict[Any, Any]:
        readers = (node for node in self._model.graph.node if name in node.input)
        words = (a for node in readers for a in node.attribute if a.name.endswith("_vocabulary"))
        keys = [key for a in words for key in (*a.ints, *(word.decode() for word in a.strings))]
        keys = keys or ["a" if protos.dtype_name(proto.map_type.key_type) == "string" else 0]
        dtype = protos.read_type(proto.map_type.value_type)[0] or "float32"
        return dict(zip(keys, self._drawn(dtype, len(keys), None, False).tolist(), strict=True))
