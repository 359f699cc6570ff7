"""What a model returns, whatever its classes are: the tensors in it, and its loss."""

import copy
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gdebug.errors import UsageError

Loss = Callable[[Any], Any]
_SHARED = (torch.nn.Module, type, types.ModuleType, types.FunctionType)


class Template:
    """An output that can be built again around other tensors."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._shared: dict[int, Any] = {}
        self.tensors: list[torch.Tensor] = []
        self.paths: list[str] = []
        self._visit(output, "output", set())

    def _visit(self, item: Any, path: str, seen: set[int]) -> None:
        if id(item) in seen:
            return
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
            self.paths.append(path)
        elif isinstance(item, _SHARED):
            self._shared[id(item)] = item
        else:
            is_sequence = isinstance(item, list | tuple)
            keyed = item.items() if isinstance(item, Mapping) else ()
            for key, inner in enumerate(item) if is_sequence else keyed:
                self._visit(inner, f"{path}[{key!r}]", seen)
            for name in (*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())):
                self._visit(getattr(item, name, None), f"{path}.{name}", seen)

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        memo = dict(zip(map(id, self.tensors), tensors, strict=True))
        return copy.deepcopy(self._output, self._shared | memo)

    def hollowed(self) -> "Template":
        """One that holds on to none of the tensors."""
        return Template(self.filled([torch.empty(0) for _ in self.tensors]))


def sum_of(used: Sequence[int]) -> Loss:
    """A loss that sends a gradient to these outputs, whatever their sizes."""

    def loss(output: Any) -> Any:
        tensors = Template(output).tensors
        return sum(tensors[at].sum() for at in used)

    return loss


def loss_of(output: Any, loss: Loss | None) -> torch.Tensor:
    """`loss(output)`; without one, the output's `.loss` or its only scalar."""
    if loss is not None:
        found = loss(output)
    else:
        found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        tensors = Template(output).tensors
        scalars = [t for t in tensors if t.numel() == 1 and t.is_floating_point()]
        if found is None and len(scalars) != 1:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors[:6]) or "no tensor"
            raise UsageError(
                f"A training step needs a loss, and the model returns {shapes}: no .loss, and "
                "not exactly one scalar. Pass loss=, a function from the outputs to a scalar, "
                "or give the model its labels."
            )
        found = scalars[0] if found is None else found
    if not isinstance(found, torch.Tensor) or found.numel() != 1:
        is_tensor = isinstance(found, torch.Tensor)
        what = f"has the shape {list(found.shape)}" if is_tensor else f"is {type(found).__name__}"
        raise UsageError(f"The loss must be a scalar tensor, and it {what}. Try .mean().")
    return found
