"""For the recipes whose tool rewrites a Gemm as a MatMul."""

from onnx import GraphProto, numpy_helper


def transpose_weights(graph: GraphProto) -> None:
    """Before 1.31, the tool does it in place, whatever else reads the weight or its shape."""
    nodes = list(graph.node)
    for node in nodes:
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    weights, turned = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in nodes:
        given = {attribute.name: attribute for attribute in node.attribute}
        is_turned = node.op_type == "Gemm" and "transB" in given and given["transB"].i
        if is_turned and (name := node.input[1]) in weights:
            node.input[1], given["transB"].i = f"{name} (transposed)", 0
            if name not in turned:
                turned.add(name)
                data = numpy_helper.to_array(weights[name]).T
                graph.initializer.append(numpy_helper.from_array(data, node.input[1]))
    turned -= {*(name for node in nodes for name in node.input), *(v.name for v in graph.output)}
    for values in (graph.initializer, graph.input, graph.value_info):
        for at in reversed(range(len(values))):
            if values[at].name in turned:
                del values[at]
