"""int4 weights in blocks, for MatMulNBits."""

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

from gdebug.backends.onnx.precision.recipes.gemm import transpose_weights


def convert(
    model: onnx.ModelProto,
    target: str,
    keep: list[str],
    op_types: list[str],
    block_size: int,
    symmetric: bool,
    accuracy_level: int,
    external_data: bool,
) -> None:
    transpose_weights(model.graph)
    ONNXModel(model).replace_gemm_with_matmul()  # the quantizer knows no Gemm
    quantizer = MatMulNBitsQuantizer(
        model,
        block_size=block_size,
        is_symmetric=symmetric,
        accuracy_level=accuracy_level or None,
        nodes_to_exclude=[*keep, *(f"{name}_MatMul" for name in keep)],
        op_types_to_quantize=tuple(op_types) or None,
    )
    quantizer.process()
    quantizer.model.save_model_to_file(target, external_data)
