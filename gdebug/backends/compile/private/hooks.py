"""Setting a hook, and knowing that it is still reached."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gdebug.errors import Cancelled, SetupError

Hook = TypeVar("Hook", bound=Callable[..., Any])
CALLS: dict[str, int] = {}
"""By hook. A private name can stay in place after PyTorch has stopped calling it."""
_hurry = threading.Event()


class Hurried(BaseException):
    """No handler in the compiler or in the model takes it for a failure of theirs."""


def hurry() -> None:
    """Called from another thread, so that the next hook gives up."""
    _hurry.set()


def is_hurried() -> bool:
    return _hurry.is_set()


def check_hurry() -> None:
    if is_hurried():
        raise Hurried


def hook(owner: Any, name: str) -> Callable[[Hook], Hook]:
    """Puts a function in the place of `owner.name`. It is given the original first."""

    def install(function: Hook) -> Hook:
        if (original := getattr(owner, name, None)) is None:
            raise SetupError(f"PyTorch {torch.__version__} has no {owner.__name__}.{name}")
        key = f"{owner.__name__}.{name}"
        CALLS[key] = 0

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            CALLS[key] += 1
            check_hurry()
            return function(original, *args, **kwargs)

        setattr(owner, name, hooked)
        return function

    return install


def cancellable(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        _hurry.clear()
        try:
            return method(*arguments)
        except Hurried:
            raise Cancelled("The work was cancelled.") from None

    return call
