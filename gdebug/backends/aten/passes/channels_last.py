import torch
from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, stored
from gdebug.backends.aten.shapes import form_of, mutated_groups, storage_groups
from gdebug.backends.pytorch import ops

_ORDER = (1, 3, 2, 0)
_NEEDS_STRIDES = ("view", "_unsafe_view", "view_as", "as_strided", "view_as_complex")


def use_channels_last(module: fx.GraphModule, context: Context) -> bool:
    """Runs 2-D convolutions channels-last, converting where that layout begins and must end."""
    owners = storage_groups(module.graph)
    viewed = {
        owners[node]
        for node in calls(module)
        if ops.may_alias(node.target) and not ops.written(node.target, node.args, node.kwargs)
    }
    if viewed & mutated_groups(owners):  # a view that became a copy would miss the write
        return False
    before = {node: form_of(node) for node in owners}
    changed = False

    def convert(node: fx.Node, given: fx.Node, layout: torch.memory_format) -> None:
        nonlocal changed
        if (weight := stored(module, given)) is not None:
            tensor = context.compute(
                layout, [weight], lambda: weight.contiguous(memory_format=layout)
            )
            converted = context.store(module, node, f"{given.name}_last", tensor, is_weight=True)
        else:
            converted = context.insert(
                module, node, torch.ops.aten.contiguous.default, given, memory_format=layout
            )
        node.replace_input_with(given, converted)
        changed = True

    for node in [*calls(module), *module.graph.find_nodes(op="output")]:
        name = ops.name_of(node.target)
        for given in node.all_input_nodes[:2] if name in ("conv2d", "convolution") else ():
            if (form := form_of(given)) and len(form.shape) == 4 and not form.is_contiguous(_ORDER):
                convert(node, given, torch.channels_last)
        for given in node.all_input_nodes if name in _NEEDS_STRIDES or node.op == "output" else ():
            was, now = before.get(given), form_of(given)
            if was and now and was.stride != now.stride and not now.is_contiguous():
                convert(node, given, torch.contiguous_format)
        context.shapes.update(module, node)
    return changed
