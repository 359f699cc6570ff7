from torch import fx

from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.shapes import written_by


def remove_dead_code(module: fx.GraphModule, context: Context) -> bool:
    """Removes nodes that no output depends on, unless they write or draw random numbers."""
    unused = [node for node in module.graph.nodes if node.op == "call_function" and not node.users]
    return bool(unused) and bool(
        module.graph.eliminate_dead_code(lambda node: node.is_impure() or bool(written_by(node)))
    )
