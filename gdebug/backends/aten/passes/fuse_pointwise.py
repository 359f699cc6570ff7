from torch import fx

from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.passes.fusion import fuse_chains
from gdebug.backends.pytorch import ops


def fuse_pointwise(module: fx.GraphModule, context: Context) -> bool:
    """Makes one node of a chain of elementwise ops, in one buffer."""

    def is_pointwise(node: fx.Node) -> bool:
        return ops.is_pointwise(node.target)

    return fuse_chains(module, context, is_pointwise, is_pointwise)
