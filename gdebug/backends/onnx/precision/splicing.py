"""Trial models: float32 nodes put back into a quantized model, with no weight written anew.

None means that the quantizer must make that model itself.
"""

from collections.abc import Collection, Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gdebug.backends.onnx.model import protos

FOLLOWERS = frozenset(
    {
        *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Pad"),
        *("Resize", "MaxPool", "AveragePool", "TopK", "Relu", "Clip", "Gather", "GatherElements"),
    }
)
"""These are quantized only where their first input is, or is a weight."""
_SHIELDED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
"""As in the recipe."""
_FLOAT = " (float32)"


def replaced_nodes(
    source: ModelProto, quantized: ModelProto, keep: Collection[str]
) -> ModelProto | None:
    """For a quantizer that puts other nodes in a node's place, and keeps its results' names."""
    kept = [node for node in source.graph.node if node.name in keep]
    results = {name for node in kept for name in node.output if name}
    others = [node for node in quantized.graph.node if results.isdisjoint(node.output)]
    made = {name for node in others for name in node.output} | results
    missing = [node for node in source.graph.node if made.isdisjoint(node.output)]
    stored = {tensor.name for tensor in source.graph.initializer}
    own = [_reading(node, {n: n + _FLOAT for n in node.input if n in stored}) for node in kept]
    model = _assembled(source, quantized, [*missing, *others, *own])
    # A quantized node can read another's integers, and so keep it alive.
    names = {node.name for node in model.graph.node}
    twins = (f"{node.name}{end}" for node in kept for end in ("_quant", "_MatMul_quant"))
    is_exact = len(names) == len(model.graph.node) and names.isdisjoint(twins)
    return model if is_exact else None


def bypassed_pairs(
    source: ModelProto, quantized: ModelProto, keep: Collection[str], op_types: Collection[str]
) -> ModelProto:
    """For QDQ: a value keeps its pair only if a node that is still quantized touches it.

    A pair that borrowed the scale of a value now in float32 keeps it, where the quantizer would
    take a finer one. So a trial can be a little worse than the real model.
    """
    stored = {tensor.name for tensor in source.graph.initializer}
    makers = {name: node for node in quantized.graph.node for name in node.output}
    twins = {node.name: node for node in quantized.graph.node}
    wanted: set[str] = set()
    for node in source.graph.node:
        if node.name in keep or node.op_type not in op_types:
            continue
        if node.op_type not in FOLLOWERS:
            wanted.update(node.input, node.output)
        elif node.input[0] in wanted or (node.op_type == "Gather" and node.input[0] in stored):
            wanted.update(node.input[:1], node.output)

    outputs = {value.name for value in source.graph.output}
    pairs: dict[str, str] = {}
    nodes = []
    for name in sorted(wanted - stored):
        up = makers.get(name if name in outputs else f"{name}_DequantizeLinear_Output")
        down = makers.get(up.input[0]) if up and up.op_type == "DequantizeLinear" else None
        if up and down and down.op_type == "QuantizeLinear":
            pairs[name] = up.output[0]
            nodes += [down, up]
    unrounded = {name: f"{name}_QuantizeLinear_Input" for name in outputs if name in pairs}
    for node in source.graph.node:
        reads = {name: pairs[name] for name in node.input if name in pairs}
        twin = twins.get(node.name)
        for at, name in enumerate(node.input):
            up = makers.get(twin.input[at]) if twin and at < len(twin.input) else None
            if name in stored and name in wanted and up and up.op_type == "DequantizeLinear":
                reads[name] = up.output[0]
                nodes.append(up)
            elif name in stored:
                reads[name] = name + _FLOAT
        nodes.append(own := _reading(node, reads))
        own.output[:] = [unrounded.get(name, name) for name in own.output]
        if node.name in keep and node.op_type in _SHIELDED and node.input[0] in pairs:
            nodes.append(helper.make_node("Sum", own.input[:1], [f"{node.output[0]} (input)"]))
            own.input[0] = nodes[-1].output[0]
    return _assembled(source, quantized, nodes)


def _reading(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [names.get(name, name) for name in node.input]
    return copy


def _assembled(source: ModelProto, quantized: ModelProto, nodes: Iterable[NodeProto]) -> ModelProto:
    """Of `nodes`, those that the outputs need, in an order that runs. The last maker counts."""
    makers = {name: node for node in nodes for name in node.output if name}
    weights = {t.name + end: t for t in source.graph.initializer for end in ("", _FLOAT)}
    weights |= {tensor.name: tensor for tensor in quantized.graph.initializer}
    model = ModelProto(
        ir_version=max(quantized.ir_version, 4),
        opset_import=quantized.opset_import,
        functions=source.functions,
        graph=GraphProto(name=source.graph.name, output=source.graph.output),
    )
    graph = model.graph
    graph.input.extend(value for value in source.graph.input if value.name not in weights)
    graph.sparse_initializer.extend(source.graph.sparse_initializer)
    done, stack = {""}, [value.name for value in graph.output]
    while stack:
        name, node = stack[-1], makers.get(stack[-1])
        reads = [*node.input, *protos.captures(node)] if node and name not in done else []
        if waiting := [read for read in reads if read not in done]:
            stack += waiting
            continue
        stack.pop()
        if name not in done and node:
            graph.node.append(node)
            done.update(node.output)
        elif name not in done and name in weights:
            graph.initializer.append(weights[name])
            graph.initializer[-1].name = name
        done.add(name)
    computed = done & makers.keys()
    graph.value_info.extend(v for v in quantized.graph.value_info if v.name in computed)
    return model


def with_weights(model: ModelProto, source: ModelProto, converted: ModelProto) -> ModelProto | None:
    """`model` with each stand-in replaced by the float32 or the float16 weight that it names."""
    constants = (node for node in source.graph.node if node.op_type == "Constant")
    wide = {node.output[0]: node.attribute[0].t for node in constants}
    wide |= {tensor.name: tensor for tensor in source.graph.initializer}
    narrow = {tensor.name: tensor for tensor in converted.graph.initializer}
    for tensor in model.graph.initializer:
        if (name := tensor.doc_string.removeprefix("stands for ")) == tensor.doc_string:
            continue
        weight = (narrow if tensor.data_type == TensorProto.FLOAT16 else wide).get(name)
        if weight is None or weight.data_type != tensor.data_type:
            return None
        name = tensor.name
        tensor.CopyFrom(weight)
        tensor.name = name
    return model


def with_rounding(model: ModelProto) -> ModelProto:
    """A copy that stores each float16 value as float16 even on the CPU, with optimization off.

    That provider runs a chain of float16 ops in float32, and a lone Identity too. Two stay.
    """
    model = protos.copy_of(model)
    graphs = list(protos.graphs(model.graph))
    halves = {
        value.name
        for graph in graphs
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16
    }
    for graph in reversed(graphs):
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for at, name in enumerate(node.output):
                if name in halves:
                    node.output[at] = f"{name} (unrounded)"
                    nodes.append(
                        helper.make_node("Identity", [node.output[at]], [f"{name} (half)"])
                    )
                    nodes.append(helper.make_node("Identity", [f"{name} (half)"], [name]))
        listed = GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(listed.node)
    return model
