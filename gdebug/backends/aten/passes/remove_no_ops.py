from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, replace
from gdebug.backends.aten.shapes import form_of, storage_groups
from gdebug.backends.pytorch import ops

_VIEWS = "view _unsafe_view reshape expand alias detach detach_ contiguous to type_as flatten slice"


def remove_no_ops(module: fx.GraphModule, context: Context) -> bool:
    """Removes views and casts that change nothing, eval dropout, and checks of static types."""
    owners, changed = storage_groups(module.graph), False
    reshaped = {owners[node] for node in calls(module) if ops.changes_view(node.target)}
    # In mixed precision, a `.float()` that changes nothing now will have work to do.
    is_mixed = getattr(context.config.options, "precision", None) and not context.config.train
    for node in calls(module):
        name, source = ops.name_of(node.target), next(iter(node.args), None)
        was, now = form_of(source), form_of(node)
        if name == "_assert_tensor_metadata":
            module.graph.erase_node(node)
        elif (
            isinstance(source, fx.Node)
            and was is not None
            and now is not None
            and now.shares == 0
            and owners[node] not in reshaped  # `unsqueeze_` on an alias leaves its source alone
            and was.is_laid_out_as(now)
            and (name in _VIEWS.split() or "dropout" in name)
            and not (is_mixed and name in ("to", "type_as") and now.dtype.is_floating_point)
            and not ops.is_random(node.target, node.args, node.kwargs)
        ):
            replace(node, source)
        else:
            continue
        changed = True
    return changed
