"""int8 weights, with activations quantized as the model runs."""

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic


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
    # Before 1.31, the quantizer transposes a Gemm's weight, and then trips over its stated shape.
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.value_info if value.name in weights]:
        model.graph.value_info.remove(value)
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
