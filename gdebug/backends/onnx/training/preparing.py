"""Making a model fit for the gradient builder, which knows only what ORTModule's exporter wrote."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.ort.worker.settings import STOP_GRADIENT
from gdebug.errors import ModelError
from gdebug.graph.model import Graph
from gdebug.graph.sizes import is_float

STOP = "gdebug.stops_gradient"
"""In the metadata of an Identity node."""
NEWEST_OPSET = 21
_ATEN = "org.pytorch.aten"
_OUTPUTS = {"LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2, "Dropout": 2, "MaxPool": 2}
_STATISTICS = {"BatchNormalization": (3, 4), "Dropout": (1,), "Resize": (1, 2), "Clip": (1, 2)}
"""op → the float inputs that get no gradient"""


def lower_opset(model: ModelProto) -> ModelProto:
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 1)
    if opset > NEWEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, NEWEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ModelError(
                f"onnxruntime-training knows opsets up to {NEWEST_OPSET}, and this model's "
                f"{opset} does not convert: {str(error).rpartition('failed: ')[2]}"
            ) from None
    model.ir_version = min(model.ir_version, 10)
    return model


def as_inputs(model: ModelProto, names: Collection[str]) -> dict[str, TensorProto]:
    """Turn initializers into inputs, and return them. Folding would lose their gradients."""
    graph, taken = model.graph, {}
    declared = {value.name for value in graph.input}
    for at in reversed(range(len(graph.initializer))):
        if (name := graph.initializer[at].name) in names:
            taken[name] = TensorProto()
            taken[name].CopyFrom(graph.initializer[at])
            del graph.initializer[at]
    taken = dict(reversed(taken.items()))
    graph.input.extend(
        helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        for name, tensor in taken.items()
        if name not in declared
    )
    return taken


def as_initializers(model: ModelProto, weights: Mapping[str, TensorProto]) -> None:
    graph = model.graph
    for at in reversed(range(len(graph.input))):
        if graph.input[at].name in weights:
            graph.initializer.append(weights[graph.input[at].name])
            del graph.input[at]


def stopping_nodes(model: ModelProto) -> set[str]:
    return {n.name for n in model.graph.node if any(e.key == STOP for e in n.metadata_props)}


def hide_stops(model: ModelProto) -> None:
    """As an ATen node, which no optimizer removes and the builder can be told not to cross."""
    stops = stopping_nodes(model)
    for node in (node for node in model.graph.node if node.name in stops):
        node.op_type, node.domain = "ATen", _ATEN
        node.attribute.append(helper.make_attribute("operator", STOP_GRADIENT))
    if stops:
        model.opset_import.append(helper.make_opsetid(_ATEN, 1))


def show_stops(model: ModelProto) -> None:
    for node in model.graph.node:
        if node.domain == _ATEN and any(a.s == STOP_GRADIENT.encode() for a in node.attribute):
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]


def reached(graph: Graph) -> set[str]:
    """The values that a gradient of the loss flows back to."""
    found = {graph.outputs[0]}
    for node in reversed(graph.nodes):
        if node.domain != _ATEN and not found.isdisjoint(node.writes):
            inputs = (
                n for at, n in enumerate(node.inputs) if at not in _STATISTICS.get(node.op, ())
            )
            smooth = (
                n
                for n in (*inputs, *node.captures)
                if n and is_float(graph.values[n].dtype or "float")
            )
            found.update(list(smooth)[: 1 if node.op == "CastLike" else None])
    return found


def complete_outputs(model: ModelProto, exported: Graph) -> None:
    """Gradients read optional results. Those keep the names that they have in the export."""
    for node in model.graph.node:
        wanted = 0 if node.domain else _OUTPUTS.get(node.op_type, 0)
        node.output.extend([""] * (wanted - len(node.output)))
        old = exported.by_name.get(node.name)
        names = [*(old.outputs if old and old.op == node.op_type else ()), *[""] * wanted]
        for at in (at for at in range(wanted) if not node.output[at]):
            node.output[at] = names[at] or f"{node.output[0]}_saved{at}"


def for_builder(model: ModelProto, graph: Graph, parameters: Collection[str]) -> None:
    """`graph` describes `model`."""
    nodes: list[NodeProto] = []
    learned = set(parameters)
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not learned.isdisjoint(node.input):
            learned.update(node.output)
        if node.op_type == "Where":
            nodes += _expanded_branches(node, graph, learned)
        if node.op_type == "LayerNormalization" and not any(node.input[2:]):
            _add_zero_bias(model, node, graph)
        if node.op_type == "CastLike" and (dtype := graph.values[node.input[1]].dtype):
            node.op_type = "Cast"
            del node.input[1:], node.attribute[:]
            node.attribute.append(helper.make_attribute("to", protos.element_type(dtype)))
        if node.op_type == "Gelu" and not node.domain:
            _as_microsofts_gelu(model, node)
        is_frozen = node.op_type == "BatchNormalization" and len(node.output) == 1
        nodes += _frozen_norm(model, node, graph) if is_frozen else [node]
    listed = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(listed.node)


def _expanded_branches(node: NodeProto, graph: Graph, learned: Collection[str]) -> list[NodeProto]:
    """The gradient of Where does not undo broadcasting. That of Expand does."""
    given, nodes = list(node.input), []
    for at in (1, 2):
        shape = graph.values[given[at]].shape
        if given[at] not in learned or (shape and shape == graph.values[node.output[0]].shape):
            continue
        for other in (0, 3 - at):
            name = f"{node.name}_{at}_like_{other}"
            nodes += [
                helper.make_node("Shape", [given[other]], [f"{name}_shape"], f"{name}_shape"),
                helper.make_node("Expand", [node.input[at], f"{name}_shape"], [name], name),
            ]
            node.input[at] = name
    return nodes


def _add_zero_bias(model: ModelProto, node: NodeProto, graph: Graph) -> None:
    scale, name = graph.values[node.input[1]], f"{node.output[0]}_no_bias"
    if scale.sizes is not None:
        zeros = np.zeros(scale.sizes, scale.dtype)
        model.graph.initializer.append(numpy_helper.from_array(zeros, name))
        node.input[2:] = [name]


def _as_microsofts_gelu(model: ModelProto, node: NodeProto) -> None:
    is_approximate = any(attribute.s == b"tanh" for attribute in node.attribute)
    node.op_type, node.domain = "FastGelu" if is_approximate else "Gelu", "com.microsoft"
    del node.attribute[:]
    if all(entry.domain != node.domain for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(node.domain, 1))


def _frozen_norm(model: ModelProto, node: NodeProto, graph: Graph) -> list[NodeProto]:
    """As plain arithmetic, since the builder would switch it to the statistics of the batch."""
    x, scale, bias, mean, variance = node.input
    value, stem, nodes = graph.values[x], node.output[0], list[NodeProto]()
    epsilon = np.array(graph.node(node.name).attributes.get("epsilon", 1e-5), value.dtype)
    axes = np.array([-1] + [1] * (len(value.shape or "nchw") - 2))
    for name, data in (("epsilon", epsilon), ("axes", axes)):
        model.graph.initializer.append(numpy_helper.from_array(data, f"{stem}_{name}"))

    def add(op: str, *inputs: str) -> str:
        name = f"{node.name}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    factor = add("Div", scale, add("Sqrt", add("Add", variance, f"{stem}_epsilon")))
    shift = add("Sub", bias, add("Mul", mean, factor))
    scaled = add("Mul", x, add("Reshape", factor, f"{stem}_axes"))
    add("Add", scaled, add("Reshape", shift, f"{stem}_axes"))
    nodes[-1].output[0] = stem
    return nodes
