"""What plain autograd gives for one step, from the present random state or a pinned one."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from gdebug.backend.capabilities import Unavailable
from gdebug.backends.arrays import to_array
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.modules import Call, borrowed, cause_of
from gdebug.backends.pytorch.outputs import Loss, loss_of
from gdebug.backends.pytorch.watching.moment import Moment, as_at
from gdebug.errors import GdebugError

Found = TypeVar("Found")


class EagerStep(NamedTuple):
    loss: Any
    gradients: dict[str, Any]
    """By parameter."""
    written: list[str]
    """The buffers that it wrote to."""


def autograd_step(
    module: torch.nn.Module,
    call: Call,
    loss: Loss | None,
    device: torch.device,
    autocast: torch.dtype | None,
    moment: Moment | None = None,
    written: Collection[str] = (),
) -> EagerStep | Unavailable:
    """The user's own `checkpoint` calls stay in: a misuse of them changes the gradients."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if not trained or any(t.device != device for t in (*trained.values(), *call.tensors())):
        return _NOT_ON_THE_DEVICE
    step, changed = _Step(module, loss, device, autocast), list[str]()

    def once(work: Callable[[Call], Found]) -> Found:
        with (
            torch.inference_mode(False),
            borrowed(module, call, True, written) as before,
            as_at(moment),
            torch.enable_grad(),
            asserts.checking(module, call.tensors()),
        ):
            found = work(call.copy())
            changed[:] = before.written_since(module)
            return found

    def by_grad(own: Call) -> tuple[Any, Sequence[Any]] | None:
        value = step.loss(own)
        if has_reentrant_checkpoint(value):
            return None
        if not value.requires_grad:
            return value, [None] * len(trained)
        return value, torch.autograd.grad(value, list(trained.values()), allow_unused=True)

    def by_backward(own: Call) -> tuple[Any, Sequence[Any]]:
        """On stand-ins for the parameters, so that the user's gradients and hooks stay out."""
        leaves = {f"module.{name}": p.detach().requires_grad_() for name, p in trained.items()}
        value = torch.func.functional_call(step, leaves, (own,))
        return value, [leaf.grad for leaf in leaves.values()]

    try:
        value, found = once(by_grad) or once(by_backward)
    except GdebugError:
        raise
    except Exception as error:  # a step is recorded without data, so it may fail only now
        return Unavailable(f"The step fails on these inputs in PyTorch. {cause_of(error)}")
    # A gradient that eager mode does not give is zero, so that one in the graph is a difference.
    gradients = {
        name: to_array(torch.zeros_like(parameter) if data is None else data)
        for (name, parameter), data in zip(trained.items(), found, strict=True)
    }
    return EagerStep(to_array(value), gradients, changed)


class _Step(torch.nn.Module):
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Loss | None,
        device: torch.device,
        autocast: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.module, self._settings = module, (loss, device.type, autocast)

    def loss(self, call: Call) -> torch.Tensor:
        loss, kind, autocast = self._settings
        with torch.autocast(kind, autocast, autocast is not None), Unfused():
            return loss_of(self.module(*call.args, **call.kwargs), loss)

    def forward(self, call: Call) -> torch.Tensor:
        value = self.loss(call)
        torch.autograd.backward(value)
        return value


def has_reentrant_checkpoint(loss: torch.Tensor) -> bool:
    """It works only under `backward()`."""
    queue, seen = [loss.grad_fn], set()
    for function in queue:
        if function is not None and function not in seen:
            if "Checkpoint" in function.name():
                return True
            seen.add(function)
            queue += [earlier for earlier, _ in function.next_functions]
    return False


_NOT_ON_THE_DEVICE = Unavailable("The module is on another device, or has nothing to train.")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Unfused(TorchFunctionMode):
    """Recurrent layers and batch norms without cuDNN, which draws and rounds in its own way."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_fused = getattr(func, "__name__", "") in (*_RECURRENT, "batch_norm")
        with private.without_fused_layers() if is_fused else nullcontext():
            return func(*args, **(kwargs or {}))
