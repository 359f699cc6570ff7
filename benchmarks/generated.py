"""Large models that are built in code, so that their size can be chosen."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WIDTH = 16


def _model(
    nodes: list[onnx.NodeProto], weights: list[TensorProto], first: str, shape: list[int | str]
) -> onnx.ModelProto:
    ends = (first, nodes[-1].output[0])
    given, made = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ends)
    graph = helper.make_graph(nodes, "generated", [given], [made], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def transformer(length: int, scopes: bool) -> onnx.ModelProto:
    """Layers of 20 nodes, each with weights of its own and with nodes that the optimizer fuses."""
    numbers = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[TensorProto] = []

    def weight(*shape: int) -> str:
        data = numbers.standard_normal(shape, np.float32) / _WIDTH
        weights.append(numpy_helper.from_array(data, f"w{len(weights)}"))
        return str(weights[-1].name)

    def add(scope: str, op: str, *inputs: str) -> str:
        name = f"/layers.{len(nodes) // 20}/{scope}/" * scopes + f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], name))
        return str(nodes[-1].output[0])

    def linear(scope: str, x: str) -> str:
        return add(scope, "Add", add(scope, "MatMul", x, weight(_WIDTH, _WIDTH)), weight(_WIDTH))

    x = "x"
    for _ in range(length // 20):
        h = add("norm1", "LayerNormalization", x, weight(_WIDTH), weight(_WIDTH))
        q, k, v = (linear(f"attention/{part}", h) for part in "qkv")
        scores = add("attention", "MatMul", q, add("attention", "Transpose", k))
        mixed = add("attention", "MatMul", add("attention", "Softmax", scores), v)
        x = add("attention", "Add", x, add("attention", "Identity", mixed))
        h = add("norm2", "LayerNormalization", x, weight(_WIDTH), weight(_WIDTH))
        x = add("mlp", "Add", x, linear("mlp/down", add("mlp", "Relu", linear("mlp/up", h))))
    return _model(nodes, weights, "x", ["tokens", _WIDTH])


def tangle(length: int) -> onnx.ModelProto:
    """No names and no repeats. Each node reads the last value, and many an earlier one too."""
    chance, nodes = random.Random(0), []
    for at in range(length):
        inputs = [f"v{at}"]
        op = chance.choice(("Sin", "Tanh", "Relu", "Neg", "Identity", "Add", "Mul", "Sub"))
        if op in ("Add", "Mul", "Sub"):
            inputs.append(f"v{max(0, at - int(chance.expovariate(1 / 20)))}")
        nodes.append(helper.make_node(op, inputs, [f"v{at + 1}"]))
    return _model(nodes, [], "v0", [4, _WIDTH])


def wide(length: int) -> onnx.ModelProto:
    """Every branch reads the input, and all are alive until one node joins them."""
    nodes, weights = [], []
    for at in range(length // 2):
        weights.append(numpy_helper.from_array(np.array(at + 2, np.float32), f"w{at}"))
        nodes.append(helper.make_node("Mul", ["x", f"w{at}"], [f"a{at}"]))
        nodes.append(helper.make_node("Sin", [f"a{at}"], [f"b{at}"]))
    nodes.append(helper.make_node("Max", [f"b{at}" for at in range(length // 2)], ["y"]))
    return _model(nodes, weights, "x", [4, _WIDTH])


def looping(length: int) -> onnx.ModelProto:
    """A Loop over two nodes, which so runs `length` of them."""
    body = onnx.parser.parse_graph(
        "body (int64 i, bool go, float[4] a) => (bool on, float[4] b) "
        "{ on = Identity(go) b = Tanh(a) }"
    )
    turns = numpy_helper.from_array(np.array(length // 2), "turns")
    loop = helper.make_node("Loop", ["turns", "", "x"], ["y"], body=body)
    return _model([loop], [turns], "x", [4])


def long_graph(length: int) -> onnx.ModelProto:
    """Residual blocks that widen by a random factor, so that buffers differ in size and life."""
    chance, nodes = random.Random(0), []
    for at in range(length // 5):
        x, copies = f"x{at}", chance.randint(1, 4)
        nodes += [
            helper.make_node("Concat", [x] * copies, [f"wide{at}"], axis=0),
            helper.make_node("Sin", [f"wide{at}"], [f"wave{at}"]),
            helper.make_node("Mul", [f"wide{at}", f"wave{at}"], [f"both{at}"]),
            helper.make_node("ReduceMax", [f"both{at}"], [f"most{at}"], axes=[0]),
            helper.make_node("Sub", [x, f"most{at}"], [f"x{at + 1}"]),
        ]
    first, last = (helper.make_tensor_value_info(f"x{at}", 1, [4, 64]) for at in (0, length // 5))
    graph = helper.make_graph(nodes, "long", [first], [last])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def with_fault(model: onnx.ModelProto) -> onnx.ModelProto:
    """It ends in a guard against dividing by zero, which onnxscript takes for adding zero."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array(1e-12, np.float32), "epsilon"))
    for op, inputs, output in (
        ("Sub", [graph.output[0].name] * 2, "zero"),
        ("Add", ["zero", "epsilon"], "guarded"),
        ("Div", ["zero", "guarded"], "ratio"),
        ("Add", ["ratio", graph.output[0].name], "result"),
    ):
        graph.node.append(helper.make_node(op, inputs, [output]))
    graph.output[0].name = "result"
    return model


LARGE: dict[str, Callable[[int], onnx.ModelProto]] = {
    "scoped": partial(transformer, scopes=True),
    "unscoped": partial(transformer, scopes=False),
    "tangle": tangle,
}


def heavy(folder: Path, transposes: bool, layers: int = 45, width: int = 4096) -> Path:
    """A perceptron with 3 GB of weights. With `transposes`, the optimizer rewrites them all."""
    data = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    nodes, weights = [], []
    with (folder / "heavy.data").open("wb") as file:
        for at in range(layers):
            weight = TensorProto(name=f"w{at}", data_type=TensorProto.FLOAT, dims=data.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": "heavy.data", "offset": file.tell(), "length": data.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            file.write(np.roll(data, at, 0).data)
            weights += [weight, numpy_helper.from_array(data[at], f"b{at}")]
            if transposes:
                nodes.append(helper.make_node("Transpose", [f"w{at}"], [f"t{at}"]))
            nodes += [
                helper.make_node("MatMul", [f"x{at}", f"{'wt'[transposes]}{at}"], [f"p{at}"]),
                helper.make_node("Add", [f"p{at}", f"b{at}"], [f"s{at}"]),
                helper.make_node("Relu", [f"s{at}"], [f"x{at + 1}"]),
            ]
    onnx.save(_model(nodes, weights, "x0", [8, width]), folder / "heavy.onnx")
    return folder / "heavy.onnx"
