"""What a model's own code sees while a card's step is recorded on the CPU: a card."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from gdebug.backends.frames import is_framework

_CPU = torch.device("cpu")
_ANSWERS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_TWINS = {"cpu": "cuda", "cuda": "cpu"}
_AMPERE: dict[str, Any] = {
    "get_device_capability": lambda *_, **__: (8, 0),
    "is_bf16_supported": lambda *_, **__: True,
}
"""Not `is_available`: libraries keep its answer for good."""
SEES_A_CPU = (
    "The model's code for CUDA cannot be followed here, so this step has its branches for the "
    "CPU, and a card may need another amount."
)
_EARLIER_BLOCK = (
    'The model enters a torch.autocast("cuda") that was made before the step, as a decorator is. '
    "PyTorch switches those off on a machine without a card, and so it counts as off. If it is "
    "meant to be on, make it in a `with` statement."
)


class SeesCard(TorchFunctionMode):
    """It must be entered after all other modes, so that its caller is the code that asks."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if func is torch.device:
            return func(*args, **kwargs)
        if name in (*_ANSWERS, "data_ptr") and _is_models(sys._getframe(1).f_code.co_filename):
            if name == "data_ptr":  # Triton would start a kernel on the null pointer
                raise RuntimeError("it asks for a tensor's address, as for a kernel of its own")
            return _ANSWERS[name]
        if name == "cuda":
            return args[0]
        if name == "to":
            args = [_CPU if _is_card(item) else item for item in args]
        if _is_card(device := kwargs.get("device")) or isinstance(device, int):
            kwargs = kwargs | {"device": _CPU}
        return func(*args, **kwargs)


def _is_models(file: str) -> bool:
    """`torch.amp.custom_fwd` casts only the tensors that are on its device."""
    return not is_framework(file) or file == torch.amp.autocast_mode.__file__


def _is_card(item: Any) -> bool:
    return isinstance(item, str | torch.device) and str(item).partition(":")[0] == "cuda"


@contextlib.contextmanager
def with_cards_autocast(caveats: list[str]) -> Iterator[None]:
    """A block for either device sets the state of both, on this thread. It adds to `caveats`."""
    kind: Any = torch.autocast
    init, enter, leave = kind.__init__, kind.__enter__, kind.__exit__
    thread, has_card = threading.current_thread(), torch.cuda.is_available()
    made: weakref.WeakSet[Any] = weakref.WeakSet()
    before: list[tuple[bool, torch.dtype]] = []

    def is_ours(device: str) -> bool:
        return device in _TWINS and threading.current_thread() is thread

    def make(block: Any, device_type: str, dtype: Any = None, *more: Any, **named: Any) -> None:
        if device_type == "cuda" and is_ours(device_type):  # or it would switch itself off
            init(block, "cpu", dtype or torch.get_autocast_dtype("cuda"), *more, **named)
            block.device = "cuda"
            made.add(block)
        else:
            init(block, device_type, dtype, *more, **named)

    def begin(block: Any) -> Any:
        result = enter(block)
        if is_ours(block.device):
            before.append(_state(twin := _TWINS[block.device]))
            is_on, dtype = _state(block.device)
            _set_state(twin, is_on, dtype if is_on else before[-1][1])
            if twin == "cpu" and not (has_card or block in made or _EARLIER_BLOCK in caveats):
                caveats.append(_EARLIER_BLOCK)
        return result

    def end(block: Any, *error: Any) -> Any:
        if is_ours(block.device):
            _set_state(_TWINS[block.device], *before.pop())
        return leave(block, *error)

    answers = contextlib.nullcontext() if has_card else mock.patch.multiple(torch.cuda, **_AMPERE)
    with mock.patch.multiple(kind, __init__=make, __enter__=begin, __exit__=end), answers:
        yield


def _state(device: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _set_state(device: str, is_on: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device, is_on)
    torch.set_autocast_dtype(device, dtype)
