"""Autograd adds a tensor's gradients in place where it can, but never under a dispatch mode.

So a recording has a plain `add`. Here its result gets the storage that it has in eager mode.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from gdebug.backends.pytorch import private
from gdebug.graph.model import Graph

SUM = "gdebug_sum"
"""In a node's meta: it is made in its first input, unless something else still needs that."""


class GradientSums:
    """Tells autograd's own sums from those within a derivative formula: they come after it."""

    def __init__(self) -> None:
        self._ended: int | None = None

    def follow(self, loss: torch.Tensor) -> None:
        nodes = [loss.grad_fn] if loss.grad_fn else []
        seen = set(nodes)
        for node in nodes:
            node.register_hook(self._end)
            fresh = {after for after, _ in node.next_functions if after} - seen
            seen |= fresh
            nodes += fresh

    def _end(self, *_: Any) -> None:
        self._ended = private.running_autograd_node()

    def pass_over(self) -> None:
        """The ops that follow are those of a tensor subclass, which is never added in place."""
        self._ended = None

    def is_in_place(self, func: Any, args: Sequence[Any]) -> bool:
        if func is not torch.ops.aten.add.Tensor or self._ended is None:
            return False
        is_dense = all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in args)
        is_autograds = self._ended == private.running_autograd_node()
        return is_dense and is_autograds and private.fills_own_storage(args[0])


def summed_in_place(graph: Graph, sums: Collection[str]) -> Graph:
    """`sums` are the nodes that have `SUM`."""
    bases, values = graph.bases, dict(graph.values)
    last = {bases.get(name): node.name for node in graph.nodes for name in node.reads + node.holds}
    last |= {bases.get(name): "" for name in graph.outputs}
    for node in (node for node in graph.nodes if node.name in sums and node.op == "add"):
        old, *others = (bases.get(name, name) for name in node.inputs)
        maker, made = graph.producers.get(old), values[node.outputs[0]]
        is_free = last.get(old) == node.name and old not in others
        if is_free and maker and maker.phase == "backward" and values[old].nbytes == made.nbytes:
            values[made.name] = replace(made, alias_of=node.inputs[0])
    return replace(graph, values=values)
