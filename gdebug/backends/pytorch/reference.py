"""What plain autograd gives for one step, from the present random state or a pinned one."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gdebug.backend.capabilities import Unavailable
from gdebug.backends.arrays import to_array
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call, borrowed
from gdebug.backends.pytorch.moment import Moment, as_at
from gdebug.backends.pytorch.outputs import Loss, loss_of
from gdebug.backends.pytorch.private import without_checkpoints


def autograd_step(
    module: torch.nn.Module,
    call: Call,
    loss: Loss | None,
    device: torch.device,
    autocast: torch.dtype | None,
    moment: Moment | None = None,
) -> tuple[Any, dict[str, Any]] | None:
    """The loss, and the gradients by name. None if the module is on another device."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trained or any(t.device != device for t in (*trained.values(), *call.tensors())):
        return None
    call = call.copy()
    with (
        borrowed(module, train=True),
        as_at(moment),
        without_checkpoints(lambda: None),
        torch.enable_grad(),
    ):
        with torch.autocast(device.type, autocast, autocast is not None), Unfused():
            value = loss_of(module(*call.args, **call.kwargs), loss)
        found: Any = torch.autograd.grad(value, list(trained.values()), allow_unused=True)
    pairs = zip(trained, found, strict=True)
    return to_array(value), {name: to_array(data) for name, data in pairs if data is not None}


NOT_ON_THE_DEVICE = Unavailable("The module is on another device, or has nothing to train.")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Unfused(TorchFunctionMode):
    """Recurrent layers and batch norms without cuDNN, which draws and rounds in its own way."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_fused = getattr(func, "__name__", "") in (*_RECURRENT, "batch_norm")
        with private.without_fused_layers() if is_fused else nullcontext():
            return func(*args, **(kwargs or {}))
