"""Walking ONNX protos."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import onnx
from msgspec.msgpack import encode
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
)

from gdebug.graph.sizes import UNKNOWN, Dim, nbytes_of
from gdebug.tensors.arrays import numpy_dtype

_GRAPH, _GRAPHS = AttributeProto.GRAPH, AttributeProto.GRAPHS  # slow to look up


def bodies(node: NodeProto) -> Iterator[tuple[str, GraphProto]]:
    for attribute in node.attribute[:]:  # a slice is quicker to go through than the field
        if (kind := attribute.type) == _GRAPH:
            yield attribute.name, attribute.g
        elif kind == _GRAPHS:
            yield from ((f"{attribute.name}.{at}", g) for at, g in enumerate(attribute.graphs))


@lru_cache(maxsize=1024)
def may_have_bodies(op: str, domain: str) -> bool:
    """Asking the schema is quicker than going through each node's attributes."""
    if domain or not onnx.defs.has(op):
        return True
    kinds, attributes = onnx.defs.OpSchema.AttrType, onnx.defs.get_schema(op).attributes
    return any(each.type in (kinds.GRAPH, kinds.GRAPHS) for each in attributes.values())


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and every subgraph in it."""
    yield graph
    for node in graph.node:
        if node.attribute and may_have_bodies(node.op_type, node.domain):
            for _, body in bodies(node):
                yield from graphs(body)


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node, in bodies and functions too."""

    def within(siblings: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in siblings:
            yield node
            for _, body in bodies(node) if node.attribute else ():
                yield from within(body.node)

    for owner in (model.graph, *model.functions):
        yield from within(owner.node)


def opset_of(model: ModelProto) -> int:
    return next((int(opset.version) for opset in model.opset_import if not opset.domain), 1)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every dense tensor: the main graph's initializers first, then the rest at any depth."""
    for holder in _holders(model):
        if isinstance(holder, GraphProto):
            yield from holder.initializer
        elif holder.type == AttributeProto.TENSOR and not holder.ref_attr_name:
            yield holder.t


def sparse_tensors(model: ModelProto) -> Iterator[SparseTensorProto]:
    for holder in _holders(model):
        if isinstance(holder, GraphProto):
            yield from holder.sparse_initializer
        elif holder.type == AttributeProto.SPARSE_TENSORS:
            yield from holder.sparse_tensors
        elif holder.type == AttributeProto.SPARSE_TENSOR and not holder.ref_attr_name:
            yield holder.sparse_tensor


def rare_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The parts of sparse tensors, and lists of tensors. These always stay in the model."""
    for sparse in sparse_tensors(model):
        yield from (sparse.values, sparse.indices)
    for holder in _holders(model):
        if isinstance(holder, AttributeProto) and holder.type == AttributeProto.TENSORS:
            yield from holder.tensors


def shell_of(sparse: SparseTensorProto) -> TensorProto:
    """The dense tensor without its data."""
    return TensorProto(dims=sparse.dims, data_type=sparse.values.data_type)


def _holders(model: ModelProto) -> Iterator[GraphProto | AttributeProto]:
    def within(nodes: Iterable[NodeProto]) -> Iterator[GraphProto | AttributeProto]:
        for node in nodes:
            if node.attribute:
                yield from node.attribute
                for _, body in bodies(node):
                    yield body
                    yield from within(body.node)

    yield model.graph
    yield from within(model.graph.node)
    for function in model.functions:
        yield from function.attribute_proto
        yield from within(function.node)


def stored_names(graph: GraphProto) -> set[str]:
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    return {tensor.name for tensor in graph.initializer} | sparse


def captures(node: NodeProto) -> list[str]:
    """The outer values that a node's subgraphs read."""
    found: dict[str, None] = {}
    for _, body in bodies(node):
        own = {value.name for value in body.input} | stored_names(body) | {""}
        own.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in (*inner.input, *captures(inner))]
        read += [value.name for value in body.output]
        found.update(dict.fromkeys(name for name in read if name not in own))
    return list(found)


@lru_cache(maxsize=64)
def dtype_name(element_type: int) -> str | None:
    if element_type == TensorProto.STRING:
        return "string"
    try:
        return str(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)
    except KeyError:
        return None


@lru_cache(maxsize=64)
def element_type(dtype: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)))


def read_type(proto: TypeProto) -> tuple[str | None, tuple[Dim, ...] | None]:
    """dtype and shape. A sequence has the dtype `sequence<float32>`, and no shape."""
    return _read_type(proto.SerializeToString())


@lru_cache(maxsize=4096)
def _read_type(serialized: bytes) -> tuple[str | None, tuple[Dim, ...] | None]:
    proto = TypeProto.FromString(serialized)
    match proto.WhichOneof("value"):
        case "tensor_type":
            tensor = proto.tensor_type
            shape = tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
            return dtype_name(tensor.elem_type), shape
        case "sequence_type":
            return f"sequence<{read_type(proto.sequence_type.elem_type)[0]}>", None
        case "optional_type":
            return f"optional<{read_type(proto.optional_type.elem_type)[0]}>", None
        case "map_type":
            return "map", None
    return None, None


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return str(dim.dim_param) or UNKNOWN


def make_type(dtype: str, shape: Iterable[Dim | None] | None) -> TypeProto:
    """The inverse of `read_type`."""
    wrapper, _, inner = dtype.partition("<")
    if inner:
        helper = onnx.helper
        wrap = {"sequence": helper.make_sequence_type_proto}.get(wrapper)
        return (wrap or helper.make_optional_type_proto)(make_type(inner[:-1], None))
    dims = None if shape is None else [None if dim == UNKNOWN else dim for dim in shape]
    return onnx.helper.make_tensor_type_proto(element_type(dtype), dims)


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def without_raw_data(model: ModelProto, least: int) -> tuple[ModelProto, list[int]]:
    """A copy whose larger initializers lack their `raw_data`, and the positions of those."""

    def fields(message: Any, but: str) -> dict[str, Any]:
        return {field.name: item for field, item in message.ListFields() if field.name != but}

    copy = ModelProto(**fields(model, "graph"))
    copy.graph.CopyFrom(GraphProto(**fields(model.graph, "initializer")))
    emptied = []
    for at, tensor in enumerate(model.graph.initializer):
        if tensor.HasField("raw_data") and size_of(tensor) >= least:
            copy.graph.initializer.add(**fields(tensor, "raw_data"))
            emptied.append(at)
        else:
            copy.graph.initializer.append(tensor)
    return copy, emptied


def size_of(tensor: TensorProto) -> int:
    return nbytes_of(dtype_name(tensor.data_type), tensor.dims[:]) or 0


def fingerprint(model: ModelProto) -> str:
    """Equal for models that differ only in the names and order of nodes, as two builds may."""
    parts, pending = [], [model.graph]
    for graph in pending:
        for node in graph.node:
            op, domain, plain = node.op_type, node.domain, node.attribute[:]
            if may_have_bodies(op, domain):
                plain = [attribute for attribute in plain if attribute.type != _GRAPH]
                pending += [body for _, body in bodies(node)]
            settings = sorted(map(AttributeProto.SerializeToString, plain))
            parts.append(encode((op, domain, node.input[:], node.output[:], settings)))
        parts += [encode((t.name, t.dims[:], t.raw_data)) for t in graph.initializer]
    return hashlib.sha1(b"".join(sorted(parts)), usedforsecurity=False).hexdigest()
