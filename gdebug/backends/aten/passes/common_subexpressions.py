from torch import fx

from gdebug.backends.aten.passes.context import Context, calls
from gdebug.backends.aten.shapes import written_by
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import fx_graph_cse


def merge_common_subexpressions(module: fx.GraphModule, context: Context) -> bool:
    """Merges nodes that compute the same thing, in a graph with no writes and no random ops."""
    if any(written_by(n) or ops.is_random(n.target, n.args, n.kwargs) for n in calls(module)):
        return False
    kinds = [(node.target, *node.all_input_nodes, str(node.args)) for node in calls(module)]
    if len(set(kinds)) == len(kinds):  # torch's pass copies the graph even then
        return False
    merged = fx_graph_cse(module.graph)
    if len(merged.nodes) == len(module.graph.nodes):
        return False
    module.graph = merged
    return True
