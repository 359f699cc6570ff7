"""Following values through ONNX Runtime's layout changes, which rename all of them.

A blocked (NCHWc) node is named after the value that the node it replaces gave. A channels-last
node keeps that node's name, with a suffix. Either may then absorb a residual Add and an activation.
"""

import re
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from gdebug.backends.onnx.convert import Type
from gdebug.graph.model import Graph, Node

NCHWC, NHWC = "com.microsoft.nchwc", "com.ms.internal.nhwc"


@dataclass
class Layouts:
    twins: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)
    types: dict[str, Type] = field(default_factory=dict)


def follow_layouts(before: Graph, model: ModelProto) -> Layouts:
    found = Layouts()
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        result = next(iter(node.output), "")
        layout = _layout_of(node, found.layouts)
        old = _replaced(node, before)
        if old is not None and old.name != node.name:
            found.pairs[node.name] = old.name
        if layout is None or result in before.values:
            continue
        found.layouts[result] = layout
        if old is not None:
            twin = _with_absorbed(node, old, before)
        elif node.op_type == "ReorderInput" and not any(a.i for a in node.attribute):
            twin = node.input[0]
        else:
            continue
        value = before.values.get(twin)
        if value is None:
            continue
        if old is not None:
            found.twins[result] = twin
        if value.shape is not None and len(value.shape) > 2:
            batch, channels, *space = value.shape
            if layout == "nhwc":
                found.types[result] = value.dtype, (batch, *space, channels)
                continue
            fed = found.types.get(node.input[0], (None, None))[1]
            if node.op_type == "Conv" and node.input[1] in weights:  # padded to whole blocks
                channels = weights[node.input[1]][0]
            elif fed and node.op_type != "Concat":
                channels = fed[1]
            elif not isinstance(channels, int) or channels % 8:
                continue
            found.types[result] = value.dtype, (batch, channels, *space)
    return found


def _layout_of(node: NodeProto, layouts: dict[str, str]) -> str | None:
    if node.op_type in ("ReorderOutput", "Transpose", "Reshape", "Shape"):
        return None
    if node.domain in (NCHWC, NHWC):
        return "nchwc" if node.domain == NCHWC else "nhwc"
    return next((layouts[name] for name in node.input if name in layouts), None)


def _replaced(node: NodeProto, before: Graph) -> Node | None:
    if node.domain == NCHWC:
        names = (re.sub(rf"{mark}_nchwc(_token_\d+)?$", "", node.name) for mark in ("", "_[a-z]+"))
        return next((before.producers[name] for name in names if name in before.producers), None)
    old = before.by_name.get(node.name) or before.by_name.get(re.sub(r"_token_\d+$", "", node.name))
    return old if old is not None and old.op == node.op_type else None


def _with_absorbed(node: NodeProto, old: Node, before: Graph) -> str:
    """The earlier value that a node gives once the Add and activation that it took are counted."""

    def followed_by(node: Node, *ops: str) -> Node:
        users = before.consumers.get(node.outputs[0], [])
        return users[0] if len(users) == 1 and users[0].op in ops else node

    if node.domain == NHWC:  # named before any fusion
        old = followed_by(old, "BatchNormalization") if _lost_norm(node, old) else old
    if node.op_type == "Conv" and len(node.input) > 3:
        old = followed_by(old, "Add", "Sum")
    activation = next((a.s.decode() for a in node.attribute if a.name == "activation"), None)
    if activation and old.op != activation:
        old = followed_by(old, activation)
    return old.outputs[0]


def _lost_norm(node: NodeProto, old: Node) -> bool:
    return node.op_type == "Conv" and node.input[1] != old.inputs[1] and "Bn" in node.input[1]
