"""How long eager mode holds each storage, which is often past its last use.

A Python variable lives until its function returns. Autograd unpacks all that a derivative formula
saved before the formula starts, and frees it only when the formula ends.
"""

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.program import AtenProgram
from gdebug.graph.model import Graph, Node

_ORDER, _HELD, _UNPACKED = "gdebug_order", "gdebug_held", "gdebug_unpacked"
KEPT = "gdebug_kept"
"""In a node's meta: the indices of those results that no plan can take from their holder."""


@dataclass
class _Maker:
    """The op that last wrote to a storage, and which of its results that is."""

    node: fx.Node
    index: int

    def note(self, kind: str, *facts: int) -> None:
        self.node.meta.setdefault(kind, set()).add((self.index, *facts))


class Lifetimes:
    """Notes in the meta of each op when its results died, as the count of ops run by then."""

    def __init__(self) -> None:
        self._order = 0
        self._makers: weakref.WeakKeyDictionary[Any, _Maker] = weakref.WeakKeyDictionary()
        self._alive: dict[int, tuple[Any, _Maker, bool]] = {}

    def ran(self, node: fx.Node, result: Any, inputs: Sequence[torch.Tensor], writes: bool) -> None:
        self._order += 1
        node.meta[_ORDER] = self._order
        given = [t.untyped_storage() for t in inputs if t.layout == torch.strided]
        for index, tensor in enumerate(result if isinstance(result, list | tuple) else [result]):
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                continue
            storage = tensor.untyped_storage()
            if not any(storage is other for other in given):
                self._makers[storage] = _Maker(node, index)
            elif writes and (maker := self._makers.get(storage)):
                maker.node, maker.index = node, index
            self.follow(tensor)

    def _maker_of(self, tensor: torch.Tensor) -> _Maker | None:
        is_dense = tensor.layout == torch.strided
        return self._makers.get(tensor.untyped_storage()) if is_dense else None

    def follow(self, tensor: torch.Tensor, is_saved: bool = False) -> None:
        if (maker := self._maker_of(tensor)) and (key := id(tensor)) not in self._alive:
            self._alive[key] = weakref.ref(tensor, lambda _: self._died(key)), maker, is_saved

    def _died(self, key: int) -> None:
        if found := self._alive.pop(key, None):
            found[1].note(_HELD, self._order)

    def keep(self, tensor: torch.Tensor) -> None:
        if maker := self._maker_of(tensor):
            maker.note(KEPT)

    def unpacked(self, tensor: torch.Tensor) -> None:
        if maker := self._maker_of(tensor):
            maker.note(_UNPACKED, self._order + 1)

    def begin_backward(self) -> None:
        """What the model itself still holds, such as an attribute, cannot be dropped."""
        for _, maker, is_saved in list(self._alive.values()):
            if not is_saved:
                maker.note(KEPT)

    def end(self) -> None:
        for key in list(self._alive):
            self._died(key)


def with_holds(graph: Graph) -> tuple[Node, ...]:
    """The nodes, each with the values that are alive during it only because eager holds them."""
    program: AtenProgram = graph.program
    nodes, bases = graph.nodes, graph.bases
    steps = [program.steps[node.name] for node in nodes]
    places = [at for at, step in enumerate(steps) if _ORDER in step.meta]
    orders = [steps[at].meta[_ORDER] for at in places]
    uses: dict[tuple[str, str], list[int]] = {}
    for at, node in enumerate(nodes):
        for name in node.reads + node.writes:
            uses.setdefault((bases.get(name, name), node.phase), []).append(at)
    held: dict[tuple[str, str], list[int]] = {}
    for made, step in enumerate(steps):
        found = [(i, bisect_right(orders, order) - 1) for i, order in step.meta.get(_HELD, ())]
        found += [(i, bisect_left(orders, order)) for i, order in step.meta.get(_UNPACKED, ())]
        for index, at in found:  # a user's pass may have moved or changed the nodes
            if index < len(step.results) and 0 <= at < len(places) and places[at] >= made:
                key = bases[step.results[index]], nodes[places[at]].phase
                held.setdefault(key, []).append(places[at])
    holds: dict[int, list[str]] = {}
    for (name, phase), found_at in sorted(held.items()):
        used = uses.get((name, phase), [])
        is_saved = phase == "backward" and (name, "forward") in uses
        ends = {max(found_at)} if not used or max(found_at) > used[-1] else set()
        if is_saved and (not used or min(found_at) < used[0]):
            ends.add(min(found_at))
        for at in ends:
            holds.setdefault(at, []).append(name)
    return tuple(
        replace(n, holds=tuple(holds[at])) if at in holds else n for at, n in enumerate(nodes)
    )
