"""`recompute.apply()`: a second face of the model, whose calls run under a plan."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from gdebug.backends.pytorch.modules import trains_already

Install = Callable[[torch.nn.Module], object]
_SET = ("forward", "_recompute")
"""The attributes that installing a plan sets on each module."""
_Entries = dict[torch.nn.Module, dict[str, Any]]


def applied(
    model: torch.nn.Module, install: Install, autocast: torch.dtype | None
) -> torch.nn.Module:
    """It is of a subclass of the model's class, and shares the model's `__dict__`: parameters,
    hooks, mode and every attribute. Calls of the model itself stay as they were."""
    kind = type(model)
    forward = functools.update_wrapper(
        _PlannedCall(model, install, autocast), model.forward, updated=()
    )
    members = {
        "__module__": kind.__module__,
        "forward": _Forward(kind.forward, forward),
        "__reduce_ex__": lambda _, protocol: (applied, (model, install, autocast)),
        "__deepcopy__": lambda _, memo: applied(copy.deepcopy(model, memo), install, autocast),
    }
    face: torch.nn.Module = object.__new__(type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc]
    object.__setattr__(face, "__dict__", vars(model))
    return face


class _PlannedCall:
    """Puts the plan on the model for the length of one call."""

    def __init__(
        self, model: torch.nn.Module, install: Install, autocast: torch.dtype | None
    ) -> None:
        self._model, self._install, self._autocast = model, install, autocast
        self._plain: _Entries = {}
        self._planned: _Entries = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain, precision = self._put_on()
        try:
            with precision:
                return self._model.forward(*args, **kwargs)
        finally:
            _set(plain)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _put_on(self) -> tuple[_Entries, contextlib.AbstractContextManager[Any]]:
        model, plain = self._model, _entries(self._model)
        if plain != self._plain:  # the first call, or the model has other parts now
            self._install(model)
            self._plain, self._planned = plain, _entries(model)
        _set(self._planned)
        device = next((parameter.device.type for parameter in model.parameters()), "cpu")
        trains = self._autocast and torch.is_grad_enabled() and trains_already(model)
        if trains and not torch.is_autocast_enabled(device):
            return plain, torch.autocast(device, self._autocast)
        return plain, contextlib.nullcontext()


def _entries(model: torch.nn.Module) -> _Entries:
    return {m: {name: vars(m)[name] for name in _SET if name in vars(m)} for m in model.modules()}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _set(entries: _Entries) -> None:
    for module, own in entries.items():
        for name in _SET:
            vars(module).pop(name, None)
        vars(module).update(own)


class _Forward:
    """A data descriptor, so that it comes before a `forward` in the shared `__dict__`, and what a
    library wraps around it does not land on the model."""

    def __init__(self, of_class: Any, own: Any) -> None:
        self._of_class, self._own = of_class, own

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._of_class if instance is None else self._own

    def __set__(self, instance: Any, forward: Any) -> None:
        self._own = forward
