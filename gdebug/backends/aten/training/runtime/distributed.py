"""The part for a plan under tensor parallel."""

import torch

from gdebug.backends.aten.training.runtime.repeats import _Any, _parts, _Saved, _unchanged


class _SavedShard:
    """A DTensor whose local tensor was dropped."""

    def __init__(self, t: _Any, local: _Saved) -> None:
        self.local, self.tensor, self.version = local, t.detach(), t._version
        self.tensor._local_tensor = torch.empty(0)  # only the shared version counter is left

    def get(self) -> _Any:
        t = _unchanged(self)
        return type(t)(self.local.get(), t._spec, requires_grad=False)


_parts["DTensor"] = _SavedShard
