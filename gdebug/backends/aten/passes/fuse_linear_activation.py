from torch import fx

from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.passes.fusion import fuse_chains
from gdebug.backends.pytorch import ops

_LAYERS = ("linear", "addmm", "conv1d", "conv2d", "conv3d")
_ACTIVATIONS = ("relu", "relu6", "gelu", "silu", "tanh", "sigmoid", "hardswish", "leaky_relu")


def fuse_linear_activation(module: fx.GraphModule, context: Context) -> bool:
    """Makes one node of a linear layer or convolution and its activation, in one buffer."""
    return fuse_chains(
        module,
        context,
        lambda node: ops.name_of(node.target) in _LAYERS,
        lambda node: ops.name_of(node.target) in _ACTIVATIONS,
    )
