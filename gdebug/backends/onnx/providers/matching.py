"""A session's assignment, in the names of the graph that the CPU makes of the same file.

The two differ where the CPU spells out an op that the provider takes whole, and where inlining a
function leaves nodes without names.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto

from gdebug.backends.onnx.ort.passes import required_maker
from gdebug.backends.onnx.ort.worker.settings import Group
from gdebug.graph.model import Graph, Node

ON_CPU = -1


@dataclass(frozen=True)
class Matched:
    groups: Mapping[str, int]
    """node → the number of the provider's group that has it, or ON_CPU"""
    native: Sequence[tuple[NodeProto, frozenset[str]]]
    """Each node that the provider takes whole, with those that stand for it in the graph."""
    is_certain: bool


def match(handed: Graph, given: GraphProto, groups: Sequence[Group], device: str) -> Matched | None:
    """None if they do not fit together."""
    originals = {node.name: node for node in given.node}
    values = {name for node in given.node for name in node.output}
    found: dict[str, int] = {}
    native, unnamed, count = [], Counter[tuple[str, int]](), 0
    for group in groups:
        number = count if group.device == device else ON_CPU
        count += group.device == device
        for name, op in group.nodes:
            # A provider that wants another layout has its nodes made anew, under numbered names.
            name = name if name in handed.by_name else re.sub(r"_token_\d+$", "", name)
            if name in handed.by_name:
                found[name] = number
            elif name in originals:
                inner = _spelled_out(handed, originals[name], values)
                found = dict.fromkeys((node.name for node in inner), number) | found
                if {n for node in inner for n in node.reads} >= set(originals[name].input) - {""}:
                    native.append((originals[name], frozenset(node.name for node in inner)))
            else:
                unnamed[op, number] += 1
    is_certain = _place_by_op(handed, found, unnamed)
    return None if is_certain is None else Matched(found, native, is_certain)


def _spelled_out(handed: Graph, original: NodeProto, outer: set[str]) -> list[Node]:
    found: dict[str, Node] = {}
    waiting = list(original.output)
    while waiting:
        node = handed.producers.get(waiting.pop())
        if node is not None and node.name not in found:
            found[node.name] = node
            waiting += (name for name in node.reads if name not in outer)
    return list(found.values())


def _place_by_op(
    handed: Graph, found: dict[str, int], free: Counter[tuple[str, int]]
) -> bool | None:
    """Give each other node a group that has such an op to spare: a neighbour's if there are
    several. Returns whether there never were, or None if the ops do not add up."""
    numbers = sorted({number for _, number in free}, key=lambda number: number == ON_CPU)
    left: dict[str, frozenset[int]] = {}  # the groups that a path has left, and so cannot reenter
    is_certain, has_spare = True, False
    for node in handed.nodes:
        makers = [handed.producers[name].name for name in node.reads if name in handed.producers]
        behind = frozenset[int]().union(*(left[maker] for maker in makers))
        before = {found[maker] for maker in makers}
        users = (user.name for name in node.writes for user in handed.consumers.get(name, ()))
        near = [found[name] for name in (*makers, *users) if name in found]
        if node.name not in found and required_maker(node.op, node.inputs + node.outputs):
            found[node.name] = next(iter(near), ON_CPU)  # the session has no such node
        elif node.name not in found:
            open_ = [number for number in numbers if free[node.op, number] and number not in behind]
            is_certain, has_spare = is_certain and len(open_) <= 1, has_spare or not open_
            found[node.name] = min(open_, key=lambda number: number not in near, default=ON_CPU)
            free[node.op, found[node.name]] -= 1
        left[node.name] = behind | (before - {found[node.name], ON_CPU})
    # A float16 node that nothing takes is not listed: it gets casts, and runs on the CPU.
    is_missing = any(count > 0 for (_, number), count in free.items() if number != ON_CPU)
    return None if has_spare and is_missing else is_certain
