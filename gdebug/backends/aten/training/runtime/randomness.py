"""The part for a plan that repeats a dropout, or another random op."""

import torch

from gdebug.backends.aten.training.runtime.repeats import _Any, _Call, _parts


class _RandomCall(_Call):
    """Its repeat draws the same numbers."""

    def __init__(self, op: _Any, args: _Any, kwargs: _Any, values: _Any) -> None:
        super().__init__(op, args, kwargs, values)
        cards = (t.device for t in args if isinstance(t, torch.Tensor) and not t.is_cpu)
        device = torch.device(kwargs.get("device") or next(cards, "cpu"))
        self.card = [device] * (device.type != "cpu")
        self.state = self.source().get_rng_state(*self.card)

    def source(self) -> _Any:
        return torch.get_device_module(*self.card) if self.card else torch

    def repeat(self) -> None:
        users = self.source().get_rng_state(*self.card)
        try:
            self.source().set_rng_state(self.state, *self.card)
            super().repeat()
        finally:
            self.source().set_rng_state(users, *self.card)


def _empty_call(op: _Any, args: _Any, kwargs: _Any, values: _Any) -> _Any:
    """A dropout's mask does not need its input."""
    like = op(args[0], **kwargs | {"device": torch.device("meta")})
    kind = {"dtype": like.dtype, "device": kwargs.get("device") or args[0].device}
    return _Call(torch.ops.aten.empty_strided.default, (like.shape, like.stride()), kind, values)


_parts.update(random=_RandomCall, empty_like=_empty_call)
