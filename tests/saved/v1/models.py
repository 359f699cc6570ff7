"""The models of the files in this folder. The files hold their hashes, so never change one.

Weights come from integer arithmetic, and are the same on every machine.
"""

import math

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn


def numbers(seed, *shape):
    """Multiples of 1/64 between -0.5 and 0.5, none of them zero."""
    index = np.arange(math.prod(shape), dtype=np.int64) + 17 * seed
    return ((2 * ((index * index + 7 * index) % 31) - 31) / 64).astype(np.float32).reshape(shape)


def gated(change=0.0):
    """`x / (relu(xw + b) + 1e-9)`. onnxscript takes the 1e-9 for zero, which gives Inf."""
    weights = {"w": numbers(1, 8, 8), "b": numbers(2, 8) + np.float32(change)}
    weights["epsilon"] = np.float32(1e-9)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "/dense/MatMul"),
        helper.make_node("Add", ["product", "b"], ["biased"], "/dense/Add"),
        helper.make_node("Relu", ["biased"], ["active"], "/dense/Relu"),
        helper.make_node("Identity", ["active"], ["same"], "/gate/Identity"),
        helper.make_node("Add", ["same", "epsilon"], ["positive"], "/gate/Add"),
        helper.make_node("Div", ["x", "positive"], ["y"], "/gate/Div"),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", 8]) for n in "xy")
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "gated", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Network(nn.Module):
    def __init__(self, change=0.0):
        super().__init__()
        self.layer = nn.ModuleList([Block(), Block()])
        with torch.no_grad():
            for seed, parameter in enumerate(self.parameters()):
                parameter.copy_(torch.from_numpy(numbers(seed, *parameter.shape)) + change)

    def forward(self, x):
        for block in self.layer:
            x = block(x)
        return x.tanh()


def dropping(change=0.0, activation=nn.GELU):
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Dropout(), activation())
    model.append(nn.Linear(32, 8))
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.from_numpy(numbers(seed, *parameter.shape)) + change)
    return model


def loss(output):
    return output.square().mean()


def arguments(name, change=0.0):
    """The model of a file, and what else `load` needs to make it live."""
    if name in ("onnx", "resaved", "resized"):
        return gated(change), {}
    if name == "pair":
        return gated(change), {"against": gated(0.25)}
    if name == "aten_dropout":
        return dropping(change), {"loss": loss}
    if name.endswith("training"):
        return Network(change), {"loss": loss}
    return Network(change).eval(), {}
