"""Mixed precision as autocast writes it: casts around each product, for the runtime to move."""

from collections.abc import Collection

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from gdebug.backends.onnx.model import protos
from gdebug.graph.model import Graph

LOW_OPS = frozenset({"MatMul", "Gemm", "Conv"})


def with_casts(model: ModelProto, graph: Graph, ops: Collection[str]) -> ModelProto:
    """A copy that runs these ops in float16. `graph` describes `model`."""
    model, nodes, lowered = protos.copy_of(model), list[NodeProto](), set[str]()

    def cast(source: str, result: str, to: int, beside: NodeProto) -> NodeProto:
        node = helper.make_node("Cast", [source], [result], f"cast_{result}", to=to)
        node.metadata_props.extend(beside.metadata_props)
        return node

    for node in model.graph.node:
        floats = [name for name in node.input if name and graph.values[name].dtype == "float32"]
        if node.op_type not in ops or node.domain or not floats:
            nodes.append(node)
            continue
        for name in (name for name in floats if name not in lowered):
            lowered.add(name)
            nodes.append(cast(name, f"{name}_fp16", TensorProto.FLOAT16, node))
        node.input[:] = [f"{name}_fp16" if name in floats else name for name in node.input]
        result, node.output[0] = node.output[0], f"{node.output[0]}_low"
        nodes += [node, cast(node.output[0], result, TensorProto.FLOAT, node)]
    listed = onnx.GraphProto(node=nodes)
    del model.graph.node[:]
    model.graph.node.extend(listed.node)
    return model
