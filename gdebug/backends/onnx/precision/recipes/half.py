"""float16 inside, with float32 inputs and outputs."""

import math
import os
from collections.abc import Iterator

import numpy as np
import onnx
import onnxruntime as ort
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16


def convert(model: ModelProto, target: str, keep: list[str], external_data: bool) -> None:
    prepare(model)
    to_float16(model, keep)
    location = os.path.basename(target) + ".data"
    onnx.save(model, target, save_as_external_data=external_data, location=location)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs(body)


def prepare(model: ModelProto) -> None:
    """The converter needs the type of every value, and each constant as a plain initializer."""
    graph, outputs = model.graph, {value.name for value in model.graph.output}
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        value = helper.get_attribute_value(node.attribute[0])
        if node.attribute[0].name.startswith("value_float"):
            value = numpy_helper.from_array(np.array(value, np.float32))
        if getattr(value, "data_type", 0) == TensorProto.FLOAT and node.output[0] not in outputs:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
    read = outputs | {name for each in graphs(graph) for node in each.node for name in node.input}
    for node in (node for node in graph.node if node.op_type.endswith("LayerNormalization")):
        for at, name in enumerate(node.output[1:3], 1):  # these statistics are always float32
            node.output[at] = name if name in read else ""
    stored = {tensor.name for tensor in graph.initializer}
    model.ir_version = max(model.ir_version, 4)
    for values in (graph.input, graph.value_info):
        for value in [value for value in values if value.name in stored]:
            values.remove(value)

    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    light.functions.extend(model.functions)
    for field in ("node", "input", "output", "value_info"):
        getattr(light.graph, field).extend(getattr(graph, field))
    for tensor in graph.initializer:  # without the weights, which may exceed a message's 2 GiB
        if math.prod(tensor.dims) < 128:
            light.graph.initializer.append(tensor)
        else:
            light.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    light = onnx.shape_inference.infer_shapes(light)
    known = {"", *outputs, *(v.name for v in light.graph.value_info if v.type.ByteSize())}
    if untyped := [name for node in graph.node for name in node.output if name not in known]:
        light.graph.output.extend(onnx.ValueInfoProto(name=name) for name in untyped)
        options = ort.SessionOptions()  # ONNX Runtime knows the types behind its own ops
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(light.SerializeToString(), options, ["CPUExecutionProvider"])
        del light.graph.output[len(graph.output) :]
        for value in session.get_outputs()[len(graph.output) :]:
            if kind := getattr(TensorProto, value.type.removeprefix("tensor(")[:-1].upper(), 0):
                light.graph.value_info.append(helper.make_tensor_value_info(value.name, kind, None))
        light = onnx.shape_inference.infer_shapes(light)
    typed = {
        v.name: v for v in light.graph.value_info if v.type.ByteSize() and v.name not in stored
    }
    del graph.node[:], graph.value_info[:]
    graph.node.extend(light.graph.node)
    graph.value_info.extend(typed.values())
    drop_idle_casts(graph)


def drop_idle_casts(graph: GraphProto) -> None:
    """One from float32 to float32 would round, and in a chain of casts breaks ONNX Runtime."""
    values = (*graph.input, *graph.value_info)
    floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    outputs, direct = {value.name for value in graph.output}, dict[str, str]()
    for node in [node for node in graph.node if casts_to(node, TensorProto.FLOAT)]:
        if node.input[0] in floats and node.output[0] not in outputs:
            direct[node.output[0]] = direct.get(node.input[0], node.input[0])
            graph.node.remove(node)
    rewire(graph, direct)


def rewire(graph: GraphProto, direct: dict[str, str]) -> None:
    for node in (node for each in graphs(graph) for node in each.node):
        node.input[:] = [direct.get(name, name) for name in node.input]


def to_float16(model: ModelProto, keep: list[str]) -> None:
    graph = model.graph
    nodes = [node for each in graphs(graph) for node in each.node]
    kept = {*keep, *DEFAULT_OP_BLOCK_LIST}
    # The converter rounds a constant for all its readers if one of them is in float16.
    halved = {name for n in nodes if kept.isdisjoint((n.name, n.op_type)) for name in n.input}
    shared = {t.name: t for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    shared = {name: tensor for name, tensor in shared.items() if name in halved}
    copied = set()
    for node in (node for node in nodes if not kept.isdisjoint((node.name, node.op_type))):
        for at, name in enumerate(node.input):
            if name in shared:
                node.input[at] = f"{name}_fp32"
                copied.add(name)
    for name in sorted(copied):
        graph.initializer.append(shared[name])
        graph.initializer[-1].name = f"{name}_fp32"
    own = {node.name for node in nodes}
    convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=keep
    )
    casts = {node.output[0]: node for node in graph.node if node.name not in own}
    drop_cast_pairs(graph, casts)
    place_casts(graph, casts)


def casts_to(node: NodeProto, to: int) -> bool:
    return node.op_type == "Cast" and any(a.name == "to" and a.i == to for a in node.attribute)


def drop_cast_pairs(graph: GraphProto, casts: dict[str, NodeProto]) -> None:
    """Between two float32 nodes the converter goes down to float16 and up again, and overflows."""
    down = {name: n.input[0] for name, n in casts.items() if casts_to(n, TensorProto.FLOAT16)}
    outputs, direct = {value.name for value in graph.output}, {}
    for result, cast in casts.items():
        if casts_to(cast, TensorProto.FLOAT) and cast.input[0] in down:
            direct[result] = cast.input[0] = down[cast.input[0]]
            if result in outputs:
                cast.op_type = "Identity"
                del cast.attribute[:]
    rewire(graph, direct)


def place_casts(graph: GraphProto, casts: dict[str, NodeProto]) -> None:
    """The converter puts them all at the end. Each that is still read goes behind its input."""
    behind: dict[str, list[NodeProto]] = {}
    for cast in casts.values():
        behind.setdefault(cast.input[0], []).append(cast)

    def following(names: list[str]) -> Iterator[NodeProto]:
        for cast in (cast for name in names for cast in behind.get(name, [])):
            yield cast
            yield from following(cast.output[:])

    for each in reversed(list(graphs(graph))):
        nodes = list(following([value.name for value in (*each.input, *each.initializer)]))
        for node in each.node:
            if casts.keys().isdisjoint(node.output):
                nodes += [node, *following(node.output[:])]
        read = {value.name for value in each.output}
        for body in list(graphs(each))[1:]:
            read.update(value.name for value in body.output)
            read.update(name for node in body.node for name in node.input)
        needed = []
        for node in reversed(nodes):
            if node.op_type != "Cast" or node.output[0] in read:
                needed.append(node)
                read.update(node.input)
        ordered = GraphProto(node=reversed(needed))
        del each.node[:]
        each.node.extend(ordered.node)
