"""What gdebug knows about single ONNX ops."""

import re
from functools import lru_cache
from typing import Any

import onnx

from gdebug.graph.model import Trait

VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "ExpandDims"})
_MOVES = (
    "Transpose Slice Gather GatherND GatherElements Expand Tile Concat Split Pad DepthToSpace "
    f"SpaceToDepth ReorderInput ReorderOutput MaxPool GlobalMaxPool Relu {' '.join(VIEWS)}"
)
_TRAITS = {
    Trait.CONSTANT: "Constant",
    Trait.RANDOM: "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Multinomial "
    "Bernoulli",
    Trait.MOVES: _MOVES,
    Trait.CASTS: "Cast CastLike",
    Trait.QUANTIZES: "QuantizeLinear DynamicQuantizeLinear DynamicQuantizeMatMul QAttention "
    "DynamicQuantizeLSTM QGemm",
    Trait.DEQUANTIZES: "DequantizeLinear",
    Trait.SUMS: "Add Sub Sum Mean ReduceSum ReduceMean GlobalAveragePool BatchNormalization",
    Trait.MASKS: f"Add Sum Mul Div Where Cast CastLike Trilu Min Max {_MOVES}",
    Trait.SOFTMAX: "Softmax LogSoftmax BiasSoftmax Attention MultiHeadAttention",
    Trait.TESTS_NAN: "IsNaN IsInf Equal Greater GreaterOrEqual Less LessOrEqual Shape Size",
    Trait.SELECTS: "Where Trilu ScatterND ScatterElements",
    Trait.FILLS: "Constant ConstantOfShape",
    Trait.COPIES: "MemcpyFromHost MemcpyToHost",
}
_FAMILIES = {
    Trait.QUANTIZES: "^QLinear",
    Trait.MULTIPLIES: "MatMul|Gemm|Einsum|Attention|MoE",
    Trait.CONVOLVES: "Conv|LSTM|GRU|RNN",
}


@lru_cache(maxsize=1024)
def traits_of(op: str) -> Trait:
    traits = Trait.NONE
    for trait, pattern in _FAMILIES.items():
        if re.search(pattern, op):
            traits |= trait
    for trait, ops in _TRAITS.items():
        if op in ops.split():
            traits |= trait
    return traits


@lru_cache(maxsize=1024)
def defaults_of(op: str, domain: str, opset: int) -> dict[str, Any]:
    """ONNX Runtime writes default attributes out, which is no change."""
    try:
        attributes = onnx.defs.get_schema(op, opset, domain).attributes
    except (onnx.defs.SchemaError, TypeError):
        return {}
    defaults = {name: attribute.default_value for name, attribute in attributes.items()}
    return {name: attribute_value(proto) for name, proto in defaults.items() if proto.type}


def attribute_value(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, list):
        return [
            item.decode(errors="replace") if isinstance(item, bytes) else item for item in value
        ]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
