from torch import fx

from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.shapes import written_by


def remove_dead_code(module: fx.GraphModule, context: Context) -> bool:
    """Removes nodes that no output depends on, unless they write or draw random numbers."""
    if all(node.users for node in module.graph.nodes if node.op == "call_function"):
        return False
    count = len(module.graph.nodes)
    # torch's own pass would also edit the bodies of regions, which the exported graph shares.
    for node in reversed(module.graph.nodes):
        if not (node.users or node.is_impure() or written_by(node)):
            module.graph.erase_node(node)
    return len(module.graph.nodes) < count
