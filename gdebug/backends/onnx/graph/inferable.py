"""Leaving out the nodes about which ONNX's inference can say nothing.

It does not know the runtime's fused ops. So in an optimized graph most nodes have an input without
a type, and it raises and catches an exception for each of them.
"""

from functools import cache

import onnx
from onnx import GraphProto, ModelProto


def inferable_part(model: ModelProto) -> ModelProto:
    """A model with the same inferred types. `model` has no bodies."""
    graph = model.graph
    if model.functions or not any(node.domain for node in graph.node):
        return model
    stated = {value.name for value in (*graph.value_info, *graph.output)}
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    kept, untyped = [], set[str]()
    for node in graph.node:
        domain, outputs = node.domain, node.output[:]
        follows = _results_that_follow(node.op_type, domain, opsets.get(domain, 1))
        is_lost = follows is None or (
            follows >= len(outputs) and not untyped.isdisjoint(node.input[:1])
        )
        if is_lost and stated.isdisjoint(outputs):
            untyped.update(filter(None, outputs))
        else:
            kept.append(node)
    if 2 * len(kept) > len(graph.node):
        return model
    read = {name for node in kept for name in node.input[:]}
    part = GraphProto(
        node=kept,
        input=graph.input,
        output=graph.output,
        value_info=graph.value_info,
        initializer=[tensor for tensor in graph.initializer if tensor.name in read],
        sparse_initializer=graph.sparse_initializer,
    )
    return ModelProto(graph=part, ir_version=model.ir_version, opset_import=model.opset_import)


@cache
def _results_that_follow(op: str, domain: str, opset: int) -> int | None:
    """How many of its first results take their type from its first input, and from nothing else.
    None for an op that ONNX does not know."""
    if not onnx.defs.has(op, opset, domain):
        return None
    schema = onnx.defs.get_schema(op, opset, domain)
    first = [each.type_str for each in schema.inputs[:1] if len(each.types) > 1 and not domain]
    others = (at for at, each in enumerate(schema.outputs) if [each.type_str] != first)
    return next(others, len(schema.outputs))
