"""Carrying the names of Dynamo's nodes through the ATen graphs, in the nodes' metadata."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from gdebug.backends.compile.private.dynamo import example_of, hint_of
from gdebug.backends.compile.private.hooks import hook

ORIGINS, EQUALS = "gdebug_origins", "gdebug_equals"
"""The Dynamo nodes that a node came from, and the one whose result it is."""
BACKWARD = ".backward"
Form = tuple[torch.dtype, tuple[int | None, ...]]

fx.proxy._COPY_META_FIELDS.append(ORIGINS)


def origins_of(nodes: Iterable[fx.Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.meta.get(ORIGINS, ())))


def current_origins() -> tuple[str, ...]:
    """While AOTAutograd traces a forward node."""
    meta = fx.traceback.get_current_meta()
    return () if meta.get("in_grad_fn") else tuple(meta.get(ORIGINS, ()))


def form_of(node: fx.Node) -> Form | None:
    example = example_of(node)
    if not isinstance(example, torch.Tensor) or example.is_nested:
        return None
    return example.dtype, tuple(map(hint_of, example.shape))


def label_dynamo(module: fx.GraphModule) -> dict[str, Form | None]:
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            node.meta[ORIGINS] = (node.name,)
    return {node.name: form_of(node) for node in module.graph.nodes}


def label_aten(module: fx.GraphModule, forms: Mapping[str, Form | None]) -> None:
    """For a graph as AOTAutograd traced it. `forms` are those of the Dynamo nodes' results."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    backward = {node for node in calls if node.meta.get("partitioner_tag") == "is_backward"}
    forward: dict[Any, tuple[str, ...]] = {}
    for node in calls:
        if node not in backward:
            forward.setdefault(node.meta.get("seq_nr"), origins_of([node]))
        elif found := forward.get(node.meta.get("seq_nr", "none")):
            node.meta[ORIGINS] = tuple(name + BACKWARD for name in found)
        else:
            node.meta.pop(ORIGINS, None)
        is_write_back = node.target is torch.ops.aten.copy_.default
        if is_write_back or not node.meta.get(ORIGINS):
            node.meta[ORIGINS] = origins_of(node.all_input_nodes)[-1:]
    results = {}
    for node in (node for node in calls if node not in backward):
        for name in origins_of([node])[:1]:
            users = (user for user in node.users if user not in backward)
            leaves = any(user.op == "output" or origins_of([user]) != (name,) for user in users)
            if leaves and form_of(node) and form_of(node) == forms.get(name):
                results[name] = node
    for name, node in results.items():
        node.meta[EQUALS] = name


@hook(fx.Node, "replace_all_uses_with")
def _replace(original: Any, self: fx.Node, new: fx.Node, *args: Any, **kwargs: Any) -> Any:
    if EQUALS in self.meta and new.op == "call_function":
        new.meta.setdefault(EQUALS, self.meta[EQUALS])
    return original(self, new, *args, **kwargs)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With the same constants and fake tensors, which `deepcopy` would copy too."""
    own: fx.GraphModule = _LazyGraphModule(module, copy.deepcopy(module.graph))
    own.meta.update(module.meta)
    vars(own)["shape_env"] = getattr(module, "shape_env", None)
    for name, body in list(own.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(own, name, copy_of(body))
    return own
