from functools import partial

from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from gdebug.backends.aten.passes.context import Context, calls, replace, stored
from gdebug.backends.aten.shapes import form_of, mutated_groups, storage_groups
from gdebug.backends.pytorch import ops

_CONVS = ("conv1d", "conv2d", "conv3d")
_STATISTICS = ("running_mean", "running_var", "weight", "bias")


def fold_batch_norm(module: fx.GraphModule, context: Context) -> bool:
    """Folds an eval batch norm into the weights of the convolution before it."""
    changed, mutated = False, mutated_groups(storage_groups(module.graph))
    for norm in (node for node in calls(module) if ops.name_of(node.target) == "batch_norm"):
        given = ops.by_name(norm.target, norm.args, norm.kwargs)
        conv = given["input"]
        if given["training"] or ops.name_of(conv.target) not in _CONVS or len(conv.users) > 1:
            continue
        settings = ops.by_name(conv.target, conv.args, conv.kwargs)
        parts = [settings["weight"], settings.get("bias"), *(given[name] for name in _STATISTICS)]
        if any(
            part is not None and (stored(module, part) is None or part in mutated) for part in parts
        ):
            continue
        weight, bias, mean, variance, scale, shift = (stored(module, part) for part in parts)
        form = form_of(conv)
        if weight is None or form is None or len(form.shape) != weight.ndim:  # it has no batch axis
            continue
        inputs = weight, bias, mean, variance, given["eps"], scale, shift
        folded = context.compute("batch norm", inputs, partial(fuse_conv_bn_weights, *inputs))  # type: ignore[arg-type]
        held = [
            context.store(module, conv, f"{conv.name}_{role}", tensor, is_weight=True)
            for role, tensor in zip(("weight", "bias"), folded, strict=True)
        ]
        replace(
            norm, context.insert(module, conv, conv.target, conv.args[0], *held, *conv.args[3:])
        )
        module.graph.erase_node(conv)
        changed = True
    return changed
