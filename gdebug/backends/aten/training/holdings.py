"""The tensors that a model holds beside those of a step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.state import OF_EVERY_MODULE

_DEEPEST = 3  # containers within containers


class Holdings:
    """Made before a recording puts stand-ins into the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._weights = [*module.parameters(), *module.buffers()]
        self._own = self._before = _attributes(module)

    def begin(self) -> None:
        """With the stand-ins in place."""
        self._before = _attributes(self._module)

    def weight_bytes(self, read: Iterable[torch.Tensor]) -> int:
        """After the step, which has `read` these tensors that no op of it made. An attribute that
        it replaced was left by an earlier step, and counts only if it was read."""
        now = _attributes(self._module)
        kept = (t for place, t in self._own.items() if now.get(place) is self._before.get(place))
        return bytes_of([*self._weights, *kept, *read])

    def made(self, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The attributes that the step has made so far."""
        others = [*self._module.parameters(), *self._module.buffers(), *self._before.values()]
        old = {private.storage_id(private.local_of(t)) for t in (*others, *inputs)}
        now = map(private.local_of, _attributes(self._module).values())
        return [tensor for tensor in now if private.storage_id(tensor) not in old]


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """Views of one storage count once. One that is part of a larger, such as a mapped file's,
    counts as itself."""
    sums, most = Counter[int](), dict[int, int]()
    for tensor in {id(t): private.local_of(t) for t in tensors}.values():
        key, size = private.storage_id(tensor), tensor.numel() * tensor.element_size()
        is_plain = tensor.layout == torch.strided
        sums[key] += size
        most[key] = tensor.untyped_storage().nbytes() if is_plain else size
    return sum(min(size, most[key]) for key, size in sums.items())


def _attributes(module: torch.nn.Module) -> dict[tuple[Any, ...], torch.Tensor]:
    """The tensors that are no parameters and no buffers, also in lists and dicts, by place."""
    return {
        place: tensor
        for part in module.modules()
        for name, item in vars(part).items()
        if name not in OF_EVERY_MODULE
        for place, tensor in _within(item, (id(part), name), _DEEPEST)
    }


def _within(item: Any, place: tuple[Any, ...], depth: int) -> Iterator[tuple[Any, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield place, item
    elif isinstance(item, torch.nn.Module):  # in a list, it is no child
        for name, tensor in (*item.named_parameters(), *item.named_buffers()):
            yield (*place, name), tensor
    elif depth and isinstance(item, list | tuple | dict):
        for key, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _within(inner, (*place, key), depth - 1)
