import operator

from torch import fx

from gdebug.backends.aten.passes.context import Context, calls, replace
from gdebug.backends.aten.shapes import attribute
from gdebug.backends.pytorch import ops


def inline(module: fx.GraphModule, context: Context) -> bool:
    """Replaces no_grad regions by their bodies. Autocast regions and branches are kept."""
    regions = [
        node for node in calls(module) if ops.name_of(node.target) == "wrap_with_set_grad_enabled"
    ]
    for node in regions:
        body = attribute(module, node.args[1])  # type: ignore[arg-type]
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[2:], strict=True))
        with module.graph.inserting_before(node):
            results = module.graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
        for inner in body.graph.find_nodes(op="get_attr"):
            copy = copies[inner]
            assert isinstance(copy, fx.Node)
            copy.target = f"{node.name}_{inner.target}"
            setattr(module, copy.target, attribute(body, inner))
        for user in list(node.users):
            assert user.target is operator.getitem
            replace(user, results[user.args[1]])  # type: ignore[index,arg-type]
        module.graph.erase_node(node)
    return bool(regions)
