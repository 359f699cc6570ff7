"""Holding an eager run to the limit on values, when a number in `dims` chose its sizes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from gdebug.backends.pytorch.modules import Call, tensors_in
from gdebug.backends.pytorch.private import storage_id
from gdebug.errors import InputError, ModelError
from gdebug.limits import Limits, how_to_raise, over

Found = TypeVar("Found")
_MOST_BYTES_FOR_AN_ELEMENT = 4 << 20
"""No model makes a value of more for each element of its inputs, so small calls run unwatched."""
_META = torch.device("meta")


class _SizeCheck(TorchFunctionMode):
    """Works out the size of each call's results on the meta device, before it runs.

    Under a dispatch mode, Dynamo would give up for good on each function that it met.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits, self.refusal = limits, ""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for result in () if torch.compiler.is_compiling() else _allocated_by(func, args, kwargs):
            if (nbytes := result.numel() * result.element_size()) > self._limits.value_bytes:
                self.refusal = (
                    f"At these sizes {func.__name__} would make a value of shape "
                    f"{list(result.shape)}, which takes {over(nbytes, self._limits.value_bytes)}. "
                    "Pass smaller dims=. " + how_to_raise("value_bytes")
                )
                raise InputError(self.refusal)
        return func(*args, **kwargs)


def _allocated_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Empty where that depends on data. Custom ops and bodies, which may do anything, run once."""
    module = getattr(func, "__module__", None) or "torch"
    if module.startswith("torch") and not module.startswith(("torch.ops", "torch._ops")):
        with suppress(Exception), _META:
            call = Call(tuple(args), {k: v for k, v in kwargs.items() if k != "device"})
            call = call.map(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype))
            results = tensors_in(func(*call.args, **call.kwargs))
            given = set(map(storage_id, call.tensors()))
            return [result for result in results if storage_id(result) not in given]
    return []


def within(limits: Limits, call: Call, example: Call, run: Callable[[], Found]) -> Found:
    """`run` is an eager run on `call`, which was resized from the user's `example`."""
    elements, before = (sum(t.numel() for t in each.tensors()) for each in (call, example))
    if elements <= max(before, limits.value_bytes // _MOST_BYTES_FOR_AN_ELEMENT):
        return run()
    check = _SizeCheck(limits)
    try:
        with check:
            return run()
    except ModelError:
        if check.refusal:
            raise InputError(check.refusal) from None
        raise
