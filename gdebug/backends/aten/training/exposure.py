"""Memory that code outside PyTorch's dispatcher may write to: NumPy, Triton, a C extension.

No repeat may make such a storage or read it, since a plan would not see the write.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from gdebug.backends.pytorch import private

EXPOSED = "gdebug_exposed"


@dataclass
class _History:
    nodes: list[fx.Node] = field(default_factory=list)
    """All that stand for the storage or a view of it."""
    checksum: int | None = None
    is_exposed: bool = False


class Exposure:
    """Only real tensors can be written to that way, so fake ones are not followed."""

    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._exposed: list[_History] = []

    def _history(self, tensor: torch.Tensor) -> _History | None:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        if not is_plain or tensor.layout != torch.strided:
            return None
        return self._histories.setdefault(tensor.untyped_storage(), _History())

    def note(self, tensor: torch.Tensor, node: fx.Node) -> None:
        if history := self._history(tensor):
            history.nodes.append(node)

    def written(self, tensors: Iterable[torch.Tensor]) -> None:
        """By an op."""
        for tensor in tensors:
            if history := self._history(tensor):
                history.checksum = _checksum(tensor)

    def read(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            history = self._history(tensor)
            if history and history.checksum is not None and history.checksum != _checksum(tensor):
                self.expose(tensor)

    def expose(self, tensor: torch.Tensor) -> None:
        if (history := self._history(tensor)) and not history.is_exposed:
            history.is_exposed = True
            self._exposed.append(history)

    def end(self) -> None:
        for node in (node for history in self._exposed for node in history.nodes):
            node.meta[EXPOSED] = True


def _checksum(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    word = torch.uint8 if storage.nbytes() % 4 else torch.int32
    with private.plain_dispatch():
        return int(torch.empty(0, dtype=word, device=tensor.device).set_(storage).sum())
