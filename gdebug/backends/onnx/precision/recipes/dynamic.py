"""int8 weights, with activations quantized as the model runs."""

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic

from gdebug.backends.onnx.precision.recipes.gemm import transpose_weights


def convert(
    model: onnx.ModelProto,
    target: str,
    keep: list[str],
    op_types: list[str],
    weight_type: str,
    per_channel: bool,
    reduce_range: bool,
    external_data: bool,
) -> None:
    transpose_weights(model.graph)
    quantize_dynamic(
        model,
        target,
        op_types_to_quantize=op_types,
        per_channel=per_channel,
        reduce_range=reduce_range,
        weight_type=QuantType[weight_type],
        # The quantizer first rewrites a Gemm as a MatMul, under a new name.
        nodes_to_exclude=[*keep, *(f"{name}_MatMul" for name in keep)],
        use_external_data_format=external_data,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True},
    )
