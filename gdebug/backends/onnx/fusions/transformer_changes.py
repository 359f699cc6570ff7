"""What each fusion of the transformer optimizer did, from the model before and after it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from gdebug.backend.optimized import TRANSFORMERS, Effect, NearMiss
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes

_ASK_ONLY_FOR_SIZES = ("Shape", "Size")
_Wiring = Mapping[tuple[str, str], tuple[tuple[str, ...], tuple[str, ...]]]
"""a node's name and op → its inputs and outputs"""


@dataclass
class Changes:
    """The nodes are named as in `Rewritten`."""

    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    makers: dict[str, str] = field(default_factory=dict)
    removers: dict[str, str] = field(default_factory=dict)
    effects: dict[str, Effect] = field(default_factory=dict)
    misses: dict[str, list[tuple[int, NearMiss]]] = field(default_factory=dict)


def _nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in protos.graphs(model.graph) for node in graph.node]


def _wiring(model: ModelProto) -> _Wiring:
    return {(n.name, n.op_type): (tuple(n.input), tuple(n.output)) for n in _nodes(model)}


class _Change:
    """One fusion's work. It gives a fused node the old result's name, or rewires the readers."""

    def __init__(self, before: _Wiring, now: _Wiring) -> None:
        self._before, self._now = before, now
        self._makers = {value: key for key, (_, made) in before.items() for value in made if value}
        self._was = {
            new: old
            for key, (inputs, _) in now.items()
            if key in before and len(before[key][0]) == len(inputs)
            for old, new in zip(before[key][0], inputs, strict=True)
            if new not in self._makers
        }

    def replaced_by(self, key: tuple[str, str]) -> Collection[tuple[str, str]]:
        """The nodes that are gone, between a new node's inputs and its results."""
        inputs, outputs = ([self._was.get(v, v) for v in ends if v] for ends in self._now[key])
        region: dict[tuple[str, str], None] = {}
        stack = list(outputs)
        while stack:
            old = self._makers.get(value := stack.pop())
            is_replaced = value in outputs or (old not in self._now and value not in inputs)
            if old and old not in region and is_replaced:
                region[old] = None
                stack += self._before[old][0]
        # What only fed them from the side, such as a mask, was pruned and not fused.
        region = {old: None for old in region if old[1] not in _ASK_ONLY_FOR_SIZES}
        fed, inside = set(inputs), list[tuple[str, str]]()
        while more := [old for old in region if not fed.isdisjoint(self._before[old][0])]:
            for old in more:
                del region[old]
                fed.update(self._before[old][1])
            inside += more
        return inside or [old for old in map(self._makers.get, outputs) if old]


class ChangeLog:
    def __init__(self, model: ModelProto) -> None:
        self.changes = Changes()
        self._last = self._first = _wiring(model)
        self._producers = {value: node.name for node in _nodes(model) for value in node.output}
        self._order = {name: at for at, (name, _) in enumerate(self._first)}
        self._counts: dict[str, Counter[str]] = {}

    def settle(self, model: ModelProto, name: str, is_pass: bool = True) -> None:
        """Put all that has changed since the last call down to `name`."""
        name_nodes(model)
        before, now = self._last, _wiring(model)
        self._last = now
        if now == before:
            return
        if before.items() <= now.items():  # it gave up halfway, and nothing reads what it added
            name, is_pass = TRANSFORMERS, False
        count = self._counts.setdefault(name, Counter())
        for key in (key for key in before if key not in now):
            count[key[1]] -= 1
            self.changes.makers.pop(key[0], None)
            if key in self._first:
                self.changes.removers.setdefault(key[0], name)
        origins, step = self.changes.origins, _Change(before, now)
        found = {}
        for node, op in (key for key in now if key not in before):
            count[op] += 1
            self.changes.makers[node] = name
            earlier = (o for old in step.replaced_by((node, op)) for o in self._origins_of(old))
            found[node] = tuple(sorted(set(earlier), key=self._order.__getitem__))
        for node, _ in before.keys() - now.keys():
            origins.pop(node, None)
        origins.update({node: names for node, names in found.items() if names})
        if is_pass:
            note = "rewrites without adding or removing ops"
            self.changes.effects[name] = Effect(dict(-count), dict(+count), note)

    def _origins_of(self, key: tuple[str, str]) -> tuple[str, ...]:
        return self.changes.origins.get(key[0], key[:1] if key in self._first else ())

    def given(self, node: NodeProto) -> str | None:
        """The node of the given model that this one is, or whose result it has taken over."""
        if (node.name, node.op_type) in self._first and node.name not in self.changes.makers:
            return str(node.name)
        return next(filter(None, map(self._producers.get, filter(None, node.output))), None)
