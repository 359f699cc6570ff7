"""An ONNX model as a `Graph`."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from gdebug.backends.onnx.graph.metadata import scope_and_source
from gdebug.backends.onnx.graph.ops import attribute_value, defaults_of, traits_of
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.weights import dense
from gdebug.graph.drafts import made
from gdebug.graph.model import Graph, Kind, Node, ShapeOrigin, Trait, Value
from gdebug.graph.sizes import Dim, concrete

Type = tuple[str | None, tuple[Dim, ...] | None]
Types = Mapping[str, tuple[Type, ShapeOrigin]]
_LITERAL_ELEMENTS = 8
_INT8_ACTIVATIONS = 4
_BODY_TYPES = AttributeProto.GRAPH, AttributeProto.GRAPHS


def to_graph(model: ModelProto, dims: Mapping[str, int], types: Types, name: str) -> Graph:
    """`types` adds to what the model states."""
    return _ProtoConverter(model, dims, types).graph(model.graph, name, False, {}, "")


def declared_types(graph: GraphProto) -> dict[str, Type]:
    infos = (*graph.value_info, *graph.output, *graph.input)
    return {info.name: protos.read_type(info.type) for info in infos}


def _literal(tensor: TensorProto) -> str | None:
    if (
        math.prod(tensor.dims[:]) > _LITERAL_ELEMENTS
        or tensor.data_location == TensorProto.EXTERNAL
    ):
        return None
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        return None
    items = [
        f"{item:.6g}" if isinstance(item, float) else str(item) for item in array.ravel().tolist()
    ]
    return items[0][:80] if array.ndim == 0 else f"[{', '.join(items)[:160]}]"


def constant_tensor(node: NodeProto, with_data: bool = True) -> TensorProto | None:
    """The value of a Constant node, in whichever attribute it is stated.

    Without `with_data`, a sparse one is not filled in.
    """
    if len(node.attribute) != 1 or node.attribute[0].ref_attr_name:
        return None
    attribute = node.attribute[0]
    if attribute.type == AttributeProto.TENSOR:
        tensor: TensorProto = attribute.t
        return tensor
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        sparse = attribute.sparse_tensor
        return onnx.numpy_helper.from_array(dense(sparse)) if with_data else protos.shell_of(sparse)
    kinds = {"value_int": np.int64, "value_float": np.float32, "value_string": object}
    dtype = kinds.get(attribute.name.removesuffix("s"))
    if dtype is None:
        return None
    return onnx.numpy_helper.from_array(np.array(attribute_value(attribute), dtype))


class _ProtoConverter:
    def __init__(self, model: ModelProto, dims: Mapping[str, int], types: Types) -> None:
        self.dims, self.types = dims, types
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._concrete = cache(partial(concrete, dims=dims))
        self.calls: list[Hashable] = []
        self._read: dict[Hashable, tuple[dict[str, Any], Hashable]] = {}
        """Most nodes have the attributes of an earlier one."""

    def graph(
        self,
        proto: GraphProto,
        name: str,
        is_body: bool,
        outer: Mapping[str, Value],
        prefix: str,
    ) -> Graph:
        declared = declared_types(proto)
        outputs = tuple(value.name for value in proto.output)
        ends = set(outputs)
        values = {t.name: self._stored(t.name, t, "weight") for t in proto.initializer}
        for sparse in proto.sparse_initializer:
            shell = protos.shell_of(sparse)
            values[sparse.values.name] = self._stored(sparse.values.name, shell, "weight")
        inputs = tuple(value.name for value in proto.input if is_body or value.name not in values)
        values.update({name: self._computed(name, "input", declared) for name in inputs})
        values.update({name: value for name, value in outer.items() if name not in values})
        nodes = []
        for at, node in enumerate(proto.node):
            tensor = constant_tensor(node, False) if node.op_type == "Constant" else None
            for result in filter(None, node.output[:]):
                kind: Kind = "output" if result in ends else "activation"
                values[result] = (
                    self._computed(result, kind, declared)
                    if tensor is None
                    else self._stored(result, tensor, "constant")
                )
            label = f"{prefix}{node.op_type}_{at}" if prefix else node.name
            nodes.append(self._node(node, label, values, bool(prefix)))
        return Graph(tuple(nodes), values, inputs, outputs, name, self.dims)

    def _stored(self, name: str, tensor: TensorProto, kind: Kind) -> Value:
        shape, dtype = tuple(tensor.dims[:]), protos.dtype_name(tensor.data_type)
        literal = _literal(tensor)
        return made(Value, name, dtype, shape, kind, shape, "model", None, name, None, literal)

    def _computed(self, name: str, kind: Kind, declared: Mapping[str, Type]) -> Value:
        (dtype, shape), origin = declared.get(name, (None, None)), "model"
        if name in self.types and not self.calls and self._concrete(shape) is None:
            (better_dtype, better), better_origin = self.types[name]
            dtype = dtype or better_dtype
            if better is not None and better != shape:
                shape, origin = better, better_origin
        sizes = self._concrete(shape)
        shape_from = None if shape is None else origin
        return made(Value, name, dtype, shape, kind, sizes, shape_from, None, name)

    def _node(
        self,
        proto: NodeProto,
        name: str,
        values: Mapping[str, Value],
        in_function: bool,
    ) -> Node:
        op, domain = proto.op_type, proto.domain
        inputs = tuple(proto.input[:])
        scope, source = scope_and_source(proto)
        attributes: dict[str, Any] = {}
        signature: Hashable = ()
        captures: tuple[str, ...] = ()
        subgraphs: dict[str, Graph] = {}
        plain = stated = proto.attribute[:]
        if protos.may_have_bodies(op, domain):
            plain = [attribute for attribute in stated if attribute.type not in _BODY_TYPES]
        if plain:
            form = op, domain, *map(AttributeProto.SerializeToString, plain)
            if form not in self._read:
                self._read[form] = self._attributes(plain, op, domain)
            attributes, signature = self._read[form]
        if len(plain) < len(stated):
            captures = tuple(protos.captures(proto))
            seen = {name: values[name] for name in captures if name in values}
            subgraphs = {
                key: self.graph(body, key, True, seen, f"{name}/{key}/" if in_function else "")
                for key, body in protos.bodies(proto)
            }
        if self.functions and not subgraphs:
            subgraphs = self._function_body(proto, name)
        traits = traits_of(op)
        if _drops_out(op, inputs, values) or any(
            Trait.RANDOM in inner.traits for body in subgraphs.values() for inner in body.nodes
        ):
            traits |= Trait.RANDOM
        if op == "MatMulNBits" and attributes.get("accuracy_level") == _INT8_ACTIVATIONS:
            traits |= Trait.QUANTIZES
        return made(
            Node,
            name,
            op,
            inputs,
            tuple(proto.output[:]),
            domain,
            dict(attributes),
            scope,
            source,
            subgraphs,
            captures,
            (name,),
            traits,
            (op, domain, proto.overload, signature),
        )

    def _function_body(self, call: NodeProto, name: str) -> dict[str, Graph]:
        key = (call.domain, call.op_type, call.overload)
        if key not in self.functions:
            return {}
        function = self.functions[key]
        body = GraphProto(node=function.node, value_info=function.value_info)
        body.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
        body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
        self.calls.append(key)
        graph = self.graph(body, "function", True, {}, f"{name}/")
        self.calls.pop()
        return {"function": graph}

    def _attributes(
        self, protos_: Iterable[AttributeProto], op: str, domain: str
    ) -> tuple[dict[str, Any], Hashable]:
        shown: dict[str, Any] = {}
        signature = []
        defaults = defaults_of(op, domain, self.opsets.get(domain, 1))
        for proto in protos_:
            exact: Any
            if proto.ref_attr_name:
                value = exact = f"@{proto.ref_attr_name}"
            elif proto.type == AttributeProto.TENSOR:
                tensor = proto.t
                described = f"{protos.dtype_name(tensor.data_type)}{list(tensor.dims)}"
                value = _literal(tensor) or described
                exact = (described, value)
            else:
                value = attribute_value(proto)
                sample = next(iter(value), 0) if isinstance(value, list) else value
                value = value if isinstance(sample, int | float | str) else str(value)[:200]
                exact = tuple(value) if isinstance(value, list) else value
            shown[proto.name] = value
            if defaults.get(proto.name) != value:
                signature.append((proto.name, exact))
        return shown, tuple(sorted(signature, key=lambda pair: pair[0]))


def _drops_out(op: str, inputs: Sequence[str], values: Mapping[str, Value]) -> bool:
    at = {"Dropout": 2, "BiasDropout": 4}.get(op)
    if at is None or len(inputs) <= at or inputs[at] not in values:
        return False
    return values[inputs[at]].literal != "False"
