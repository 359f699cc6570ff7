"""What plain autograd gives for one step, from the random state of this moment."""

from typing import Any

import torch

from gdebug.backends.arrays import to_array
from gdebug.backends.torch.modules import Call, borrowed
from gdebug.backends.torch.private import without_checkpoints
from gdebug.backends.torch.training.calls import Unfused
from gdebug.backends.torch.training.outputs import Loss, loss_of


def autograd_step(
    module: torch.nn.Module,
    call: Call,
    loss: Loss | None,
    device: torch.device,
    autocast: torch.dtype | None,
) -> tuple[Any, dict[str, Any]] | None:
    """The loss, and the gradients by name. None if the module is on another device."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trained or any(t.device != device for t in (*trained.values(), *call.tensors())):
        return None
    call = call.copy()
    with borrowed(module, train=True), without_checkpoints(lambda: None), torch.enable_grad():
        with torch.autocast(device.type, autocast, autocast is not None), Unfused():
            value = loss_of(module(*call.args, **call.kwargs), loss)
        found: Any = torch.autograd.grad(value, list(trained.values()), allow_unused=True)
    pairs = zip(trained, found, strict=True)
    return to_array(value), {name: to_array(data) for name, data in pairs if data is not None}
