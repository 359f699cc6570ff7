"""What the nodes that read an input demand of it, where its type leaves that open."""

import math
from collections.abc import Sequence
from functools import cached_property

from onnx import GraphProto, NodeProto

_KEEP_VALUES = ("Cast", "Reshape", "Unsqueeze", "Squeeze", "Identity", "Flatten", "Slice", "Expand")
_WINDOWED = ("Conv", "ConvInteger", "FusedConv", "MaxPool", "AveragePool")
_FRAMES = 16


def _ints(node: NodeProto, name: str) -> Sequence[int]:
    return next((a.ints or [a.i] for a in node.attribute if a.name == name), ())


class Demands:
    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph

    @cached_property
    def _weights(self) -> dict[str, Sequence[int]]:
        found: dict[str, Sequence[int]] = {t.name: t.dims for t in self._graph.initializer}
        for node in self._graph.node:
            if node.op_type == "Constant" and node.attribute:
                found[node.output[0]] = node.attribute[0].t.dims
            elif node.op_type in ("DequantizeLinear", "Cast", "Identity"):
                found.update((node.output[0], found[n]) for n in node.input[:1] if n in found)
        return found

    @cached_property
    def _readers(self) -> dict[str, list[NodeProto]]:
        found: dict[str, list[NodeProto]] = {}
        for node in self._graph.node:
            for name in node.input:
                found.setdefault(name, []).append(node)
        return found

    def _uses(self, name: str, through: Sequence[str]) -> list[tuple[NodeProto, int]]:
        """The nodes that read a value or a mere rearrangement of it, and in which slot."""
        uses, same = [], [name]
        for value in same:
            for node in self._readers.get(value, []):
                if node.op_type in through and node.input[0] == value:
                    same += node.output[:1]
                else:
                    uses.append((node, list(node.input).index(value)))
        return uses

    def rows(self, name: str) -> int | None:
        """The length of the smallest table that this input picks rows of."""
        rows = []
        for node, slot in self._uses(name, _KEEP_VALUES):
            table = self._weights.get(node.input[0])
            if node.op_type in ("Gather", "GatherBlockQuantized") and slot == 1 and table:
                rows.append(table[next(iter(_ints(node, "axis")), 0)])
        return min(rows, default=None)

    def sizes(self, name: str, rank: int) -> dict[int, int]:
        """By axis: the channels and features that weights fix, and room for the convolutions."""
        found = {}
        for node, slot in self._uses(name, ("Cast", "QuantizeLinear", "DequantizeLinear")):
            weight = self._weights.get(node.input[1]) if not slot and node.input[1:] else None
            if weight and node.op_type == "Conv" and len(weight) == rank:
                found[1] = weight[1] * next(iter(_ints(node, "group")), 1)
            elif weight and node.op_type in ("MatMul", "Gemm") and len(weight) == 2:
                found[rank - 1] = weight[any(_ints(node, "transB"))]
        spatial = range(2, rank) if rank > 2 else range(1, rank)
        side = self._side(name, len(spatial)) if spatial else None
        return (dict.fromkeys(spatial, side) if side else {}) | found

    def _side(self, name: str, axes: int) -> int | None:
        """The length of a signal, or the side of a picture, from the windows that slide over it."""
        reach = {name: (1, 1)}  # the input's elements for one result, and from one to the next
        for node in self._graph.node:
            fed = [reach[value] for value in node.input if value in reach]
            if not fed or node.op_type in ("Shape", "Resize", "Upsample", "ConvTranspose"):
                continue
            field, jump = max(fed, key=lambda pair: pair[::-1])
            weight = next((self._weights[v] for v in node.input[:2] if v in self._weights), ())
            if node.op_type in _WINDOWED and (kernel := _ints(node, "kernel_shape") or weight[2:]):
                pads = _ints(node, "pads") or [0, 0]
                span = (kernel[-1] - 1) * (_ints(node, "dilations") or [1])[-1]
                field += max(0, span - pads[-1] - pads[len(pads) // 2 - 1]) * jump
                jump *= max(1, (_ints(node, "strides") or [1])[-1])
            elif node.op_type == "Add" and jump > 1 and _is_table(weight) and axes <= 2:
                return (weight[-2] if axes == 1 else math.isqrt(weight[-2])) * jump  # positions
            reach |= dict.fromkeys(node.output, (field, jump))
        field, jump = map(max, zip(*reach.values(), strict=True))
        if axes == 1:
            return field + (_FRAMES - 1) * jump if field > 1 or jump > 1 else None
        least = -(-field // jump) * jump
        return least if least > 64 else None


def _is_table(dims: Sequence[int]) -> bool:
    return len(dims) in (2, 3) and min(dims[-2:]) > 1 and math.prod(dims[:-2]) == 1
