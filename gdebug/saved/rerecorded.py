"""A saved training step whose model now records as other nodes.

Version 1 recorded the step with `make_fx`. Its graphs have a marker at the gradient of each output,
have no in-place forms of some ops, and hold a CPU dropout as one node where eager runs four.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gdebug.engine.analyses import V1_MARKER
from gdebug.graph.model import Graph, Node
from gdebug.saved.contents import Contents

_DROPOUT = "native_dropout"
_EAGER_DROPOUT = ["bernoulli", "div", "mul"]


class _Unit(NamedTuple):
    """A node, or the nodes of one eager dropout."""

    node: Node
    op: str
    outputs: tuple[tuple[str, ...], ...]


def is_of_version_1(graph: Graph) -> bool:
    return any(node.op == V1_MARKER for node in graph.nodes)


def _units(graph: Graph) -> Iterator[_Unit]:
    nodes = [node for node in graph.nodes if node.op != V1_MARKER]
    at = 0
    while at < len(nodes):
        if [node.op.rstrip("_") for node in nodes[at + 1 : at + 4]] == _EAGER_DROPOUT:
            *mask, last = nodes[at : at + 4]
            yield _Unit(last, _DROPOUT, (last.outputs, tuple(n.outputs[0] for n in mask)))
            at += 4
        else:
            node = nodes[at]
            yield _Unit(node, node.op.rstrip("_"), tuple((name,) for name in node.outputs))
            at += 1


def _by_place(graph: Graph) -> dict[tuple[object, ...], _Unit]:
    seen: Counter[tuple[object, ...]] = Counter()
    found: dict[tuple[object, ...], _Unit] = {}
    for unit in _units(graph):
        kind = unit.node.phase, unit.node.scope, unit.op
        seen[kind] += 1
        found[*kind, seen[kind]] = unit
    return found


def _pairs(saved: Graph, live: Graph) -> list[tuple[_Unit, _Unit]]:
    new = _by_place(live)
    return [(unit, new[place]) for place, unit in _by_place(saved).items() if place in new]


def _computes(graph: Graph, unit: _Unit) -> bool:
    values = (graph.values[name] for name in unit.node.writes)
    is_view = not unit.node.op.endswith("_") and all(value.alias_of for value in values)
    return unit.node.phase == "forward" and not is_view


class Rerecorded:
    """Pairs the nodes of both recordings by module, op and order."""

    def __init__(self, exported: tuple[Graph, Graph], optimized: tuple[Graph, Graph]) -> None:
        """Each is the saved graph and the live one. The optimized graphs have no plan."""
        self._nodes = {
            a.node.name: b.node.name for a, b in (*_pairs(*optimized), *_pairs(*exported))
        }
        self._values = {
            name: names
            for a, b in _pairs(*optimized)
            for own, names in zip(a.outputs, b.outputs, strict=False)
            for name in own
        }
        saved, live = exported
        old, new = _by_place(saved), _by_place(live)
        self.other_ops = sorted(
            {u.op for place, u in old.items() if place not in new and _computes(saved, u)}
            | {u.op for place, u in new.items() if place not in old and _computes(live, u)}
        )
        """The ops of the forward pass that only one of them has."""
        self.is_same = [(n.name, n.op) for n in saved.nodes if n.op != V1_MARKER] == [
            (n.name, n.op) for n in live.nodes
        ]

    def _plan(self, plan: Iterable[str]) -> frozenset[str]:
        return frozenset(name for old in plan for name in self._values.get(old, ()))

    def carried(self, old: Contents) -> tuple[Contents, list[str]]:
        """In the live graph's names, and what has no place in that graph."""
        lost = [
            f"recomputing {name}" for name in sorted(old.config.recompute - self._values.keys())
        ]
        points = []
        for point in old.breakpoints:
            if point.node is None or point.node in self._nodes:
                points.append(replace(point, node=point.node and self._nodes[point.node]))
            else:
                lost.append(f"the breakpoint at {point.node}")
        selection = old.selection
        if selection and not self.is_same:
            name = self._nodes.get(selection.name) or self._nodes.get(selection.origin or "")
            selection = replace(selection, name=name, origin=name) if name else None
        settings = []
        for setting in old.settings:
            # A memory curve counts the markers among its steps.
            kept = tuple(r for r in setting.results if self.is_same and r.name != "memory")
            lost += [f"{result.name}()" for result in setting.results if result not in kept]
            settings.append(replace(setting, recompute=self._plan(setting.recompute), results=kept))
        new = replace(
            old,
            config=replace(old.config, recompute=self._plan(old.config.recompute)),
            selection=selection,
            breakpoints=tuple(points),
            settings=tuple(settings),
        )
        return new, list(dict.fromkeys(lost))
