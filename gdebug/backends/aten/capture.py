"""A module as a flat GraphModule of ATen ops, whose weights are borrowed attributes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.shapes import FORM, forms_of
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.private import pytree
from gdebug.backends.pytorch.state import is_plain

OF_ARGUMENT = "gdebug_argument"
"""In the meta of a stored tensor: it lies inside an argument, and is none of the model's."""


@dataclass(frozen=True)
class Captured:
    module: fx.GraphModule
    inputs: dict[str, Any]
    """By the name of their placeholder."""


def _place(tensor: Any) -> Hashable:
    if isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel():
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def from_program(program: Any, call: Call, device: torch.device) -> Captured:
    graph, root, inputs = fx.Graph(), torch.nn.Module(), {}
    given = iter(pytree.tree_leaves((call.args, call.kwargs)))
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    stored = {**program.state_dict, **program.constants}
    copies: dict[fx.Node, Any] = {}
    idle = (specs[n.name].target for n in program.graph.find_nodes(op="placeholder") if not n.users)
    unread = {_place(stored[path]): path for path in idle if path in stored}
    tensors = (t for t in (*stored.values(), *call.tensors()) if isinstance(t, torch.Tensor))
    homes = {tensor.device for tensor in tensors} or {torch.device("cpu")}

    def moved(item: Any) -> Any:
        """A device that the model was not on was named on purpose."""
        return device if isinstance(item, torch.device) and item in homes else item

    for node in program.graph.nodes:
        if node.op == "placeholder" and specs[node.name].target in stored:
            path = specs[node.name].target
            tensor = stored[path]
            # A buffer that the model reaches only through a helper object is lifted once more.
            path = unread.get(_place(tensor), path) if "lifted_tensor" in path else path
            copies[node] = hold(graph, root, node.name, tensor.to(device), path)
        elif node.op == "placeholder":
            data = copies[node] = next(given)
            if isinstance(data, torch.Tensor):
                copies[node] = graph.placeholder(node.name + "_" * (node.name in stored))
                inputs[copies[node].name] = data.to(device)  # FX renames `input`
                copies[node].meta[FORM] = forms_of(inputs[copies[node].name], [])
        elif node.op == "output":
            ends = list(zip(node.args[0], program.graph_signature.output_specs, strict=True))
            results = [
                copies[r]
                for r, spec in ends
                if isinstance(r, fx.Node) and spec.kind.name == "USER_OUTPUT"
            ]
            targets = {specs[n.name].target or n.name: copies[n] for n in copies if n.name in specs}
            for r, spec in ends:  # a functional program returns what it would have written
                if spec.kind.name.endswith("_MUTATION"):
                    write = torch.ops.aten.copy_.default, (targets[spec.target], copies[r])
                    graph.call_function(*write).meta.update(r.meta)
            graph.output(tuple(result for result in results if isinstance(result, fx.Node)))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                setattr(root, node.target, getattr(program.graph_module, node.target))
            arguments = copies[node].args, copies[node].kwargs
            copies[node].args, copies[node].kwargs = fx.node.map_aggregate(arguments, moved)
    return Captured(fx.GraphModule(root, graph), inputs)


def hold(
    graph: fx.Graph, root: torch.nn.Module, name: str, tensor: torch.Tensor, path: str | None = None
) -> fx.Node:
    """A node for a stored tensor. `path` is a weight's name in the user's module."""
    node = graph.create_node("get_attr", name, name=name)
    node.target = node.name
    root.register_buffer(node.name, tensor.detach())
    node.meta.update(
        {FORM: forms_of(tensor, []), "gdebug_path": path, "gdebug_grad": tensor.requires_grad}
    )
    return node
