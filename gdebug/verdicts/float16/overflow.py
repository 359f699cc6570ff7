"""The float16 overflow that a whole run hides.

ONNX Runtime's CPU provider computes a chain of float16 ops in float32. A stepped run stores each
value in its stated type, as a float16 device does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdebug.backend.executor import Executor, Handle
from gdebug.errors import RunError
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.execution.nonfinite import fresh_nonfinite
from gdebug.graph.model import Graph, Node, Trait


@dataclass(frozen=True)
class Overflow:
    value: str | None
    """By the exported graph's name, where it has one. None if float16 fails in another way, as
    where a small number becomes zero."""
    op: str | None
    error: float
    """The outputs' relative error with every value stored in its stated type."""
    is_fault: bool = False
    """A stage brought it in, and it puts the outputs out of bounds."""

    def __str__(self) -> str:
        what = f'"{self.value}" ({self.op}) overflows'
        what = what if self.value else "Some values are rounded too coarsely, or vanish, in"
        return (
            f"{what} float16. This device hides that by computing in float32; on a real float16 "
            f"device the relative error would be {self.error:.3g}."
        )


def has_float16(graph: Graph) -> bool:
    return any(graph.values[name].dtype == "float16" for name in graph.producers)


def stepped_outputs(graph: Graph, executor: Executor) -> dict[str, Any]:
    """By their names in the exported graph."""
    evaluation = Evaluation(graph, executor, graph.outputs)
    return {
        graph.values[name].origin or name: executor.fetch(evaluation.take(name))
        for name in graph.outputs
    }


def first_overflow(graph: Graph, executor: Executor) -> tuple[str, str] | None:
    """The first value with an Inf that float32 would not have and the next ops do not absorb, and
    its op."""
    needed = {node.name for node in ancestors(graph, graph.outputs)}
    nodes = [node for node in graph.nodes if node.name in needed]
    evaluation = Evaluation(graph, executor, [name for node in nodes for name in node.writes])
    for node in nodes:
        values = {name: evaluation.peek(name) for name in node.reads}
        values |= {name: evaluation.take(name) for name in node.writes}
        if _overflows(graph, node, executor, values) and not _saturates(graph, node):
            return _users_value(graph, node)
    return None


def _overflows(graph: Graph, node: Node, executor: Executor, values: Mapping[str, Handle]) -> bool:
    halves = [name for name in node.writes if values[name].dtype == "float16"]
    if not any(any(executor.nonfinite(values[name])) for name in halves):
        return False
    if not fresh_nonfinite(graph, node, lambda name: executor.nonfinite(values[name])):
        return False
    if Trait.CASTS in node.traits:
        return True
    wide = {
        name: executor.put(executor.fetch(values[name]).astype(np.float32))
        if values[name].dtype == "float16"
        else values[name]
        for name in node.reads
    }
    try:
        return not any(any(executor.nonfinite(each)) for each in executor.run_node(node, wide))
    except RunError:  # its body or its attributes are bound to float16
        return True


def _saturates(graph: Graph, node: Node) -> bool:
    """An Exp in a sigmoid, or a cube in a GELU's tanh: Inf gives what a large number would."""
    users, is_exp = [node], node.op.lower() == "exp"
    for _ in range(4):
        users = [u for n in users for name in n.writes for u in graph.consumers.get(name, [])]
        if len(users) != 1:
            return False
        op = users[0].op.lower()
        if op in ("tanh", "sigmoid", "erf") or (is_exp and op in ("reciprocal", "div")):
            return True
    return False


def _users_value(graph: Graph, node: Node) -> tuple[str, str]:
    """A converter's Cast overflows on behalf of the op before it."""
    name = node.writes[0]
    while Trait.CASTS in node.traits and node.reads[0] in graph.producers:
        if node.name in node.origins:  # the model's own
            break
        name, node = node.reads[0], graph.producers[node.reads[0]]
    return graph.values[name].origin or name, node.op
