"""Built-in ONNX models, with seeded weights."""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def constant(self, name: str, data: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(data, np.float32), name))
        return name

    def weight(self, name: str, *shape: int) -> str:
        return self.constant(name, self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    def op(self, scope: str, op: str, *inputs: str, **attributes: Any) -> str:
        result = f"{scope.replace('/', '.')}.{op.lower()}"
        self.nodes.append(helper.make_node(op, inputs, [result], f"/{scope}/{op}", **attributes))
        return result

    def model(
        self, name: str, shape: list[Any], output: str, output_shape: list[Any]
    ) -> ModelProto:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(output, TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self.nodes, name, [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def small_cnn() -> ModelProto:
    """A residual network of four blocks, with much to fuse."""
    b = _Builder()

    def conv(scope: str, x: str, channels: int) -> str:
        stem = scope.replace("/", ".")
        y = b.op(scope, "Conv", x, b.weight(f"{stem}.weight", 16, channels, 3, 3), pads=[1] * 4)
        stats = (
            b.constant(f"{stem}.{n}", b.random.uniform(0.5, 1, 16))
            for n in ("scale", "bias", "mean", "var")
        )
        return b.op(scope, "BatchNormalization", y, *stats)

    x = b.op("stem", "Relu", conv("stem", "x", 3))
    for block in (f"block.{at}" for at in range(4)):
        y = b.op(f"{block}/first", "Relu", conv(f"{block}/first", x, 16))
        x = b.op(block, "Relu", b.op(block, "Add", conv(f"{block}/second", y, 16), x))
    x = b.op("head", "Flatten", b.op("head", "GlobalAveragePool", x))
    x = b.op(
        "head",
        "Add",
        b.op("head", "MatMul", x, b.weight("head.weight", 16, 10)),
        b.weight("head.bias", 10),
    )
    return b.model("small_cnn", ["batch", 3, 32, 32], x, ["batch", 10])


def hidden_nan() -> ModelProto:
    """Three layers. The second takes the root of a variance that lacks its square."""
    b, x = _Builder(), "x"
    for at in range(3):
        layer = f"layer.{at}"
        x = b.op(layer, "MatMul", x, b.weight(f"{layer}.weight", 32, 32))
        power = x if at == 1 else b.op(f"{layer}/norm", "Mul", x, x)
        scale = b.op(f"{layer}/norm", "Sqrt", b.op(f"{layer}/norm", "ReduceMean", power, axes=[-1]))
        x = b.op(layer, "Tanh", b.op(f"{layer}/norm", "Div", x, scale))
    return b.model("hidden_nan", [8, 32], x, [8, 32])


def outlier_layer() -> ModelProto:
    """Six residual blocks. The fourth has one huge channel, as trained transformers do."""
    b, x = _Builder(), "x"
    for at in range(6):
        block, bias, down = f"block.{at}", np.zeros(512), b.random.standard_normal((512, 256)) / 40
        if at == 3:
            bias[7], down[7] = 900, down[7] / 900
        up = b.op(f"{block}/up", "MatMul", x, b.weight(f"{block}.up.weight", 256, 512))
        up = b.op(f"{block}/up", "Add", up, b.constant(f"{block}.up.bias", bias))
        hidden = b.op(block, "Relu", up)
        y = b.op(f"{block}/down", "MatMul", hidden, b.constant(f"{block}.down.weight", down))
        x = b.op(block, "Add", x, y)
    return b.model("outlier_layer", ["batch", 256], x, ["batch", 256])


def faulty_fusion() -> ModelProto:
    """A guard against dividing by zero, which onnxscript 0.7 takes for an addition of zero."""
    b = _Builder()
    x = b.op("encode", "Relu", b.op("encode", "MatMul", "x", b.weight("encode.weight", 16, 16)))
    guarded = b.op("gate", "Add", x, b.constant("gate.epsilon", 1e-12))
    x = b.op("decode", "MatMul", b.op("gate", "Div", x, guarded), b.weight("decode.weight", 16, 4))
    return b.model("faulty_fusion", [4, 16], b.op("decode", "Tanh", x), [4, 4])
