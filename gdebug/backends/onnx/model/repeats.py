"""Refusing two different weights of one name.

ONNX Runtime takes the first or the last of them, by their size and by where their data is.
"""

from collections import Counter

from onnx import AttributeProto, GraphProto, ModelProto, TensorProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.validation import checked_array
from gdebug.backends.onnx.model.weights import Weights, extent_of
from gdebug.errors import ModelError


def check_repeats(model: ModelProto, weights: Weights) -> None:
    for graph in protos.graphs(model.graph):
        stored = _stored(graph)
        counts = Counter(name for name, _ in stored)
        for name in (name for name, count in counts.items() if count > 1):
            twins = GraphProto(initializer=[tensor for own, tensor in stored if own == name])
            if any(map(extent_of, twins.initializer)):
                twins = weights.embedded(ModelProto(graph=twins)).graph
            first, *rest = twins.initializer
            if any(_content(tensor) != _content(first) for tensor in rest):
                raise ModelError(
                    f'The model has {counts[name]} weights named "{name}", and they differ. Which '
                    "one a runtime takes is not defined: remove all but one."
                )


def _stored(graph: GraphProto) -> list[tuple[str, TensorProto]]:
    constants = (node for node in graph.node if node.op_type == "Constant" and node.output)
    return [(tensor.name, tensor) for tensor in graph.initializer] + [
        (node.output[0], attribute.t)
        for node in constants
        for attribute in node.attribute
        if attribute.type == AttributeProto.TENSOR
    ]


def _content(tensor: TensorProto) -> object:
    array = checked_array(tensor)
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()
