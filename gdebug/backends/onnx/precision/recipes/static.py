"""int8 weights and activations, as QuantizeLinear and DequantizeLinear pairs."""

import numpy as np
import onnx
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry


def convert(
    model: onnx.ModelProto,
    target: str,
    keep: list[str],
    op_types: list[str],
    weight_type: str,
    activation_type: str,
    per_channel: bool,
    reduce_range: bool,
    ranges: dict[str, tuple[float, float]],
    external_data: bool,
) -> None:
    """What `quantize_static` does once it has calibrated. `ranges` are what it found."""
    calibrated = {
        name: tuple(np.array([end], np.float32) for end in ends) for name, ends in ranges.items()
    }
    quantizer = QDQQuantizer(
        model,
        per_channel,
        reduce_range,
        QuantType[weight_type],
        QuantType[activation_type],
        TensorsData(CalibrationMethod.MinMax, calibrated),
        [],
        keep,
        op_types or [*QDQRegistry, *QLinearOpsRegistry],
        {},
    )
    quantizer.quantize_model()
    shield(quantizer.model.model.graph, keep)
    quantizer.model.save_model_to_file(target, external_data)


def shield(graph: onnx.GraphProto, keep: list[str]) -> None:
    """A session quantizes a product that reads a DequantizeLinear, unless an op lies between."""
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in [node for node in graph.node if node.name in keep]:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.input[0] in rounded:
            copy = f"{node.output[0]}_input"
            graph.node.append(onnx.helper.make_node("Sum", node.input[:1], [copy], copy))
            node.input[0] = copy
