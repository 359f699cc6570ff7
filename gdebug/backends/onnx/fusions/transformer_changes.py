"""What each fusion of the transformer optimizer did, from the model before and after it."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from onnx import ModelProto, NodeProto

from gdebug.backend.optimized import Effect, NearMiss
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes


@dataclass
class Changes:
    """The nodes are named as in `Rewritten`."""

    makers: dict[str, str] = field(default_factory=dict)
    removers: dict[str, str] = field(default_factory=dict)
    effects: dict[str, Effect] = field(default_factory=dict)
    misses: dict[str, list[tuple[int, NearMiss]]] = field(default_factory=dict)


def _nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in protos.graphs(model.graph) for node in graph.node]


def _wiring(model: ModelProto) -> dict[tuple[str, str], Hashable]:
    return {(n.name, n.op_type): (tuple(n.input), tuple(n.output)) for n in _nodes(model)}


class ChangeLog:
    def __init__(self, model: ModelProto) -> None:
        self.changes = Changes()
        self._last = self._first = _wiring(model)
        self._producers = {value: node.name for node in _nodes(model) for value in node.output}
        self._counts: dict[str, Counter[str]] = {}

    def settle(self, model: ModelProto, name: str, is_pass: bool = True) -> None:
        """Put all that has changed since the last call down to `name`."""
        name_nodes(model)
        before, now = self._last, _wiring(model)
        self._last = now
        if now == before:
            return
        count = self._counts.setdefault(name, Counter())
        for key in (key for key in before if key not in now):
            count[key[1]] -= 1
            self.changes.makers.pop(key[0], None)
            if key in self._first:
                self.changes.removers.setdefault(key[0], name)
        for node, op in (key for key in now if key not in before):
            count[op] += 1
            self.changes.makers[node] = name
        if is_pass:
            note = "rewrites without adding or removing ops"
            self.changes.effects[name] = Effect(dict(-count), dict(+count), note)

    def given(self, node: NodeProto) -> str | None:
        """The node of the given model that this one is, or whose result it has taken over."""
        if (node.name, node.op_type) in self._first and node.name not in self.changes.makers:
            return str(node.name)
        return next(filter(None, map(self._producers.get, filter(None, node.output))), None)
