"""What a model returns, whatever its classes are: the tensors in it, and its loss."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gdebug.errors import UsageError

Loss = Callable[[Any], Any]
_SHARED = (torch.nn.Module, type, types.ModuleType, types.FunctionType)


def tensors_of(output: Any) -> list[torch.Tensor]:
    """Each tensor in it once, in containers and in the attributes of objects."""
    found: list[torch.Tensor] = []
    _visit(output, found, {})
    return found


def _visit(item: Any, found: list[torch.Tensor], seen: dict[int, Any]) -> None:
    if id(item) in seen or isinstance(item, _SHARED):
        return
    seen[id(item)] = item
    if isinstance(item, torch.Tensor):
        found.append(item)
        return
    values = item.values() if isinstance(item, Mapping) else ()
    for inner in item if isinstance(item, list | tuple) else values:
        _visit(inner, found, seen)
    for name in (*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())):
        _visit(getattr(item, name, None), found, seen)


def loss_of(output: Any, loss: Loss | None) -> torch.Tensor:
    """`loss(output)`; without one, the output's `.loss` or its only scalar."""
    if loss is not None:
        found = loss(output)
    else:
        found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        tensors = tensors_of(output)
        scalars = [t for t in tensors if t.numel() == 1 and t.is_floating_point()]
        if found is None and len(scalars) != 1:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:6]) or "no tensor"
            raise UsageError(
                f"A training step needs a loss, and the model returns {shapes}: no .loss, and "
                "not exactly one scalar. Pass loss=, a function from the outputs to a scalar, "
                "or give the model its labels. To plan memory, gdebug.stand_in_loss will do."
            )
        found = scalars[0] if found is None else found
    if not isinstance(found, torch.Tensor) or found.numel() != 1:
        is_tensor = isinstance(found, torch.Tensor)
        what = f"has the shape {list(found.shape)}" if is_tensor else f"is {type(found).__name__}"
        raise UsageError(f"The loss must be a scalar tensor, and it {what}. Try .mean().")
    return found
