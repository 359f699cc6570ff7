import math
from functools import partial
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, replace, stored
from gdebug.backends.aten.shapes import form_of, mutated_groups, storage_groups
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import schema_of

_MOST_NEW_ELEMENTS = 1 << 22


def propagate_constants(module: fx.GraphModule, context: Context) -> bool:
    """Computes ahead of time what depends on no input and no weight, such as masks and ranges."""
    return fold(module, context, with_weights=False)


def fold(module: fx.GraphModule, context: Context, with_weights: bool) -> bool:
    owners, changed = storage_groups(module.graph), False
    mutated = mutated_groups(owners)
    returned = {owners[node] for node in module.graph.output_node().all_input_nodes}
    for node in calls(module):
        form, inputs = form_of(node), node.all_input_nodes
        tensors = [stored(module, given) for given in inputs]
        is_weight = any(n.meta.get("gdebug_path") or n.meta.get("gdebug_weight") for n in inputs)
        if (
            form is None
            or not node.users
            or owners[node] in returned  # the caller may write to it
            or any(tensor is None for tensor in tensors)
            or is_weight != with_weights
            or schema_of(node.target) is None
            or "empty" in ops.name_of(node.target)
            or ops.is_random(node.target, node.args, node.kwargs)
            or any(owners.get(other) in mutated for other in (node, *inputs))
            or math.prod(form.shape)
            > max([_MOST_NEW_ELEMENTS, *(t.numel() for t in tensors if t is not None)])
        ):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), partial(stored, module))
        target: Any = node.target
        call = target, repr(fx.map_arg((node.args, node.kwargs), inputs.index))
        try:
            result = context.compute(call, tensors, partial(target, *args, **kwargs))
        except (RuntimeError, IndexError):  # it fails when the graph runs too, at its own node
            continue
        assert isinstance(result, torch.Tensor)
        replace(node, context.store(module, node, f"{node.name}_folded", result, with_weights))
        changed = True
    return changed
