"""Symbolic shape inference, mended where it takes a Slice, a Loop or a broadcast for simpler."""

import contextlib
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import onnx_ir as ir
from onnx import ModelProto
from onnx_shape_inference import broadcast_shapes, infer_symbolic_shapes, registry

from gdebug.backends.onnx.graph.convert import declared_types
from gdebug.backends.onnx.model import protos
from gdebug.backends.quiet import quiet
from gdebug.graph.sizes import evaluate

_TO_THE_END = 1 << 24  # converters write 10**9 and the like
_LARGE_POWER = re.compile(r"\*\*(?!\s*\d(?!\d))|\*\*.*\*\*", re.DOTALL)
_sizes: ContextVar[Mapping[str, int] | None] = ContextVar("sizes", default=None)


def with_symbolic_shapes(model: ModelProto, dims: Mapping[str, int]) -> ModelProto:
    kinds = {kind for g in protos.graphs(model.graph) for kind in declared_types(g).values()}
    if any(_LARGE_POWER.search(str(dim)) for _, shape in kinds for dim in shape or ()):
        return model  # sympy would work out an axis that is called 9**9**9
    token = _sizes.set(dims)
    try:
        with quiet():
            inferred = ir.serde.deserialize_model(model)
            with contextlib.suppress(Exception):  # keep what it found before it gave up
                infer_symbolic_shapes(inferred, warn_on_missing=False, adopt_declared_symbols=False)
            return ir.serde.serialize_model(inferred)
    finally:
        _sizes.reset(token)


registry.collect()
_unclamped = registry.get("", "Slice", version=10)
_run_once = registry.get("", "Loop", version=1)


def _slice(context: Any, node: Any) -> None:
    """The library takes a constant end to lie within a symbolic axis. Its other users keep that."""
    _unclamped(context, node)
    dims, whole, result = _sizes.get(), node.inputs[0].shape, node.outputs[0]
    starts, ends, axes, steps = (_known(context, v) for v in (*node.inputs[1:], None, None)[:4])
    if dims is None or whole is None or result.shape is None or not starts or not ends:
        return
    if not all(isinstance(item, int) for item in (*starts, *(axes or ()), *(steps or ()))):
        return
    if [] in (axes, steps):  # given, but not known: the library has assumed the defaults
        result.shape = ir.Shape([context.new_symbolic_dim() for _ in whole])
        return
    shape = list(result.shape)
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        dim = whole[axis]
        is_assumed = isinstance(end, int) and step > 0 and min(start, end) >= 0
        if isinstance(dim, int) or not is_assumed:
            continue
        size = None if dim.value is None else evaluate(dim.value, dims)
        if end <= (1 if size is None else size):
            continue
        if dim.value is None or (size is None and end < _TO_THE_END):
            shape[axis] = context.new_symbolic_dim()
        elif size is not None and start > size:
            shape[axis] = 0
        else:
            stop = dim if end >= _TO_THE_END else ir.SymbolicDim(f"Min({dim.value}, {end})")
            shape[axis] = stop if (start, step) == (0, 1) else (stop - start + step - 1) // step
    result.shape = ir.Shape(shape)


def _known(context: Any, value: Any) -> list[Any] | None:
    if value is None:
        return None
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return list(constant.numpy().ravel().tolist())
    return list(context.get_symbolic_value(value) or ())


def _loop(context: Any, node: Any) -> None:
    """The library takes one iteration's shapes for the last one's, and never ends a loop early."""
    if _sizes.get() is None:
        _run_once(context, node)
        return
    start = node.inputs[1]
    node.replace_input_with(1, start or ir.Value(name=""))  # it insists on this optional input
    _run_once(context, node)
    node.replace_input_with(1, start)
    first = node.inputs[2:]
    carried, scanned = node.outputs[: len(first)], node.outputs[len(first) :]
    if any(old is None or old.shape != new.shape for old, new in zip(first, carried, strict=True)):
        changing = (*carried, *_from_the_last_turn(node.attributes["body"].value))
        for value in changing:
            if value.shape is not None:
                value.shape = ir.Shape([context.new_symbolic_dim() for _ in value.shape])
    if not _runs_to_its_count(context, node):
        for value in (value for value in scanned if value.shape):
            value.shape = ir.Shape([context.new_symbolic_dim(), *value.shape[1:]])


def _from_the_last_turn(body: ir.Graph) -> list[ir.Value]:
    found = dict.fromkeys(body.inputs[2:])
    for node in ir.traversal.RecursiveGraphIterator(body):
        graphs = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
        if graphs or not found.keys().isdisjoint(node.inputs):
            found |= dict.fromkeys((*node.outputs, *(v for graph in graphs for v in graph.inputs)))
    return list(found)


def _runs_to_its_count(context: Any, loop: Any) -> bool:
    body, start = loop.attributes["body"].value, loop.inputs[1]
    goes_on = body.outputs[0]
    while (maker := goes_on.producer()) and maker.op_type == "Identity":
        goes_on = maker.inputs[0]
    is_true = goes_on is body.inputs[1] or _known(context, goes_on) == [True]
    return is_true and _known(context, start) in (None, [True])


def _broadcast_by_size(shape1: Any, shape2: Any) -> Any:
    """Of two named axes the library takes the first, though that one may be the one of size 1."""
    result, dims = broadcast_shapes(shape1, shape2), _sizes.get()
    if result is None or dims is None:
        return result
    axes = list(result)
    for at in range(-min(len(shape1), len(shape2)), 0):
        first, second = (evaluate(str(shape[at]), dims) for shape in (shape1, shape2))
        if first == 1 != second:
            axes[at] = shape2[at]
    return ir.Shape(axes)


broadcast_shapes.__globals__["broadcast_shapes"] = _broadcast_by_size  # where its ops look it up
registry.register("", "Loop", since_version=1)(_loop)
registry.register("", "Slice", since_version=10)(_slice)
