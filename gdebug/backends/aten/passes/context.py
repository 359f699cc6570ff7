"""What the passes share: the setting, shapes, and ways to rewrite a graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gdebug.backend.config import Config
from gdebug.backends.aten.capture import hold
from gdebug.backends.aten.shapes import Shapes, attribute
from gdebug.backends.pytorch.private import version_of

REPLACES = "gdebug_replaces"


@dataclass
class Context:
    config: Config
    shapes: Shapes
    folded: dict[Hashable, Any]
    """Tensors computed from weights. All settings share them, so a cached graph costs little."""

    def compute(self, what: Hashable, inputs: Sequence[Any], make: Callable[[], Any]) -> Any:
        key = (
            what,
            tuple((id(t), version_of(t)) if isinstance(t, torch.Tensor) else t for t in inputs),
        )
        if key not in self.folded:
            with torch.no_grad():
                self.folded[key] = make(), inputs  # held, so that their ids stay theirs
        return self.folded[key][0]

    def insert(
        self, module: fx.GraphModule, before: fx.Node, target: Any, *args: Any, **kwargs: Any
    ) -> fx.Node:
        with module.graph.inserting_before(before):
            node = module.graph.call_function(target, args, kwargs)
        self.shapes.update(module, node)
        return node

    def store(
        self,
        module: fx.GraphModule,
        before: fx.Node,
        name: str,
        tensor: torch.Tensor,
        is_weight: bool,
    ) -> fx.Node:
        with module.graph.inserting_before(before):
            node = hold(module.graph, module, name, tensor)
        setattr(module, node.name, tensor)  # the same object, which keys what is folded from it
        node.meta["gdebug_weight"] = is_weight
        return node


def stored(module: fx.GraphModule, node: Any) -> torch.Tensor | None:
    """The tensor of a weight or a constant."""
    found = attribute(module, node) if isinstance(node, fx.Node) and node.op == "get_attr" else None
    return found if isinstance(found, torch.Tensor) else None


def calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


def replace(node: fx.Node, other: fx.Node) -> None:
    other.meta.setdefault(REPLACES, node.name)
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)
