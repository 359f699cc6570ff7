from torch import fx

from gdebug.backends.aten.passes.constant_propagation import fold
from gdebug.backends.aten.passes.context import Context


def freeze(module: fx.GraphModule, context: Context) -> bool:
    """Takes weights as constants, and computes ahead of time what depends only on them."""
    return fold(module, context, with_weights=True)
