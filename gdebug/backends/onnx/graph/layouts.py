"""Following values through ONNX Runtime's layout changes, which rename all of them.

A blocked (NCHWc) node is named after the value that the node it replaces gave. A channels-last
node keeps that node's name, with a suffix. Either may then absorb a residual Add and an activation.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from onnx import ModelProto, NodeProto

from gdebug.backends.onnx.graph.convert import Type
from gdebug.backends.onnx.ort.worker.settings import WIDENED
from gdebug.graph.model import Graph, Node
from gdebug.graph.sizes import Dim

NCHWC, NHWC = "com.microsoft.nchwc", "com.ms.internal.nhwc"
_TOKENS = re.compile(r"_token_\d+(_token_\d+)*$")


@dataclass
class Layouts:
    counterparts: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)
    types: dict[str, Type] = field(default_factory=dict)


def follow_layouts(before: Graph, model: ModelProto) -> Layouts:
    found = Layouts()
    weights = cache(lambda: {tensor.name: tensor.dims for tensor in model.graph.initializer})
    present = cache(lambda: {name for node in model.graph.node for name in node.output[:]})
    for node in model.graph.node:
        result = next(iter(node.output), "")
        if result in before.values and node.name in before.by_name and node.domain != NCHWC:
            continue
        old = _replaced(node, before)
        if old is not None and old.name != node.name:
            found.pairs[node.name] = old.name
        if result in before.values:
            continue
        if (layout := _layout_of(node, found.layouts)) is None:
            narrow = result.removeprefix(WIDENED)
            if narrow in before.producers and narrow not in present():
                found.counterparts[result] = narrow
            continue
        found.layouts[result] = layout
        if old is not None:
            found.counterparts[result] = _with_absorbed(node, old, before)
        reorders = node.op_type == "ReorderInput" and not any(a.i for a in node.attribute)
        counterpart = (
            node.input[0].removeprefix(WIDENED) if reorders else found.counterparts.get(result, "")
        )
        value = before.values.get(counterpart)
        if value is None or value.shape is None or len(value.shape) < 3:
            continue
        batch, channels, *space = value.shape
        if layout == "nhwc":
            found.types[result] = value.dtype, (batch, *space, channels)
        elif padded := _padded_channels(node, channels, weights(), found.types):
            found.types[result] = "float32", (batch, padded, *space)
    return found


def _padded_channels(
    node: NodeProto, channels: Dim, weights: Mapping[str, Sequence[int]], types: Mapping[str, Type]
) -> Dim | None:
    """The blocked layout rounds channels up to whole blocks, whose size depends on the CPU."""
    if node.op_type == "Conv" and node.input[1] in weights:
        return weights[node.input[1]][0]
    fed = types.get(node.input[0], (None, None))[1]
    if fed and node.op_type != "Concat":
        return fed[1]
    return channels if isinstance(channels, int) and channels % 16 == 0 else None


def _layout_of(node: NodeProto, layouts: Mapping[str, str]) -> str | None:
    if node.op_type in ("ReorderOutput", "Transpose", "Reshape", "Flatten", "Shape"):
        return None
    if node.domain == NCHWC:
        return "nchwc"
    is_last = any(a.name == "channels_last" and a.i for a in node.attribute[:])
    if is_last or node.domain == NHWC or node.op_type.startswith("Nhwc"):
        return "nhwc"
    return next((layouts[name] for name in node.input[:] if name in layouts), None)


def _replaced(node: NodeProto, before: Graph) -> Node | None:
    if node.domain == NCHWC:
        stem = node.name.removeprefix(WIDENED)
        names = (re.sub(rf"{mark}_nchwc(_token_\d+)?$", "", stem) for mark in ("", "_[a-z]+"))
        return next((before.producers[name] for name in names if name in before.producers), None)
    old = before.by_name.get(node.name) or before.by_name.get(_TOKENS.sub("", node.name))
    return old if old is not None and old.op in node.op_type else None


def _with_absorbed(node: NodeProto, old: Node, before: Graph) -> str:
    """The earlier value that a node gives, once the nodes that it absorbed are counted."""

    def followed_by(node: Node, *ops: str) -> Node:
        users = before.consumers.get(node.outputs[0], [])
        return users[0] if len(users) == 1 and users[0].op in ops else node

    fed = before.producers.get(old.inputs[0]) if old.inputs else None
    is_fused_pool = node.op_type == "NhwcMaxPool" and fed and fed.op == "DequantizeLinear"
    if node.op_type != old.op and (node.op_type.startswith("QLinear") or is_fused_pool):
        return followed_by(followed_by(old, "Relu", "Clip"), "QuantizeLinear").outputs[0]
    if node.op_type == "Conv" and node.domain == NHWC and "ConvBn" in node.input[1]:
        old = followed_by(old, "BatchNormalization")
    if node.op_type == "Conv" and len(node.input) > 3:
        old = followed_by(old, "Add", "Sum")
    activation = next((a.s.decode() for a in node.attribute if a.name == "activation"), None)
    if activation and old.op != activation:
        old = followed_by(old, activation)
    return old.outputs[0]
