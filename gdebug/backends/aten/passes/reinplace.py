from torch import fx

from gdebug.backends.aten.passes.context import Context, calls
from gdebug.backends.aten.shapes import form_of, storage_groups
from gdebug.backends.pytorch import ops


def reinplace(module: fx.GraphModule, context: Context) -> bool:
    """Lets an elementwise op write into its first input where nothing needs that afterwards."""
    owners, changed = storage_groups(module.graph), False
    last_use = {owners[given]: node for node in owners for given in node.all_input_nodes}
    for node in calls(module):
        source = next(iter(node.args), None)
        was, now = form_of(source), form_of(node)
        variant = ops.is_pointwise(node.target) and ops.in_place_variant(node.target)
        if not variant or not isinstance(source, fx.Node) or was is None or now is None:
            continue
        owner = owners[source]
        others = (given for given in node.all_input_nodes if given is not source)
        if (
            owner.op == "call_function"
            and last_use[owner] is node
            and now.shares is None
            and was.is_laid_out_as(now)
            and all(owners[given] is not owner for given in others)
            and not ops.is_random(node.target, node.args, node.kwargs)
        ):
            node.target, changed = variant, True
    return changed
