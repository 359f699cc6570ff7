"""The user's inputs, as a file for the worker."""

import inspect
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch

from gdebug.backend.capabilities import Inputs
from gdebug.backends.arrays import copied
from gdebug.backends.compile.messages import Carried
from gdebug.backends.compile.parcels import pack
from gdebug.backends.compile.private.state import uncompiled
from gdebug.backends.mapped import leaves
from gdebug.backends.pytorch.modules import Call, bind_call, call_of, tensors_in
from gdebug.workers.workspace import Workspace

_UNIQUE = int, float, str, bytes, type(None), type, Enum, torch.dtype, torch.device
"""A copy of one is as good as the original."""
_SHARED = (
    "An argument is the model's own {}, and the two are sent to the compiler as separate copies. "
    "A write or a test by `is` that links them was not checked."
)


class SentCall:
    """Its file lasts as long as it does."""

    def __init__(
        self, workspace: Workspace, model: Any, call: Call, carried: Carried | None = None
    ) -> None:
        self.call, self.path = call, workspace.new_path(".inputs", self)
        self.tensors = _named(_forward(model), call)
        pack((call.args, call.kwargs, self.tensors, carried or {}), self.path, "The inputs")


@dataclass(frozen=True, eq=False)
class SentInputs(Inputs):
    sent: SentCall | None = None
    after: tuple[SentCall, ...] = ()
    """For a sample: the inputs that the same compiled function has been compiled for."""

    @property
    def path(self) -> Path:
        assert self.sent is not None
        return self.sent.path


def _forward(model: Any) -> Any:
    model = uncompiled(model)
    return model.forward if isinstance(model, torch.nn.Module) else model


def bound_call(model: Any, data: Any) -> Call:
    """Checked against the model's signature. Nothing of the model runs in this process."""
    call = None if data is None else call_of(data)
    call = call and Call(*copied((call.args, call.kwargs)))
    return bind_call(cast(torch.nn.Module, SimpleNamespace(forward=_forward(model))), call)


def shared_objects(model: Any, call: Call) -> tuple[str, ...]:
    """A sentence, if an argument is a part of the model or an object that one holds."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    held = {id(item) for part in parts for item in (part, *vars(part).values())}
    given = (item for item in leaves((call.args, call.kwargs)) if not isinstance(item, _UNIQUE))
    kinds = [type(item).__name__ for item in given if id(item) in held]
    return (_SHARED.format(kinds[0]),) if kinds else ()


def _named(function: Any, call: Call) -> dict[str, torch.Tensor]:
    try:
        arguments = inspect.signature(function).bind(*call.args, **call.kwargs).arguments
    except (ValueError, TypeError):  # a builtin has no signature
        arguments = {"input": call.args}
    arguments = {
        n: it
        for n, it in arguments.items()
        if not (isinstance(it, dict) and it.keys() & call.kwargs)
    }
    found = {}
    for name, item in {**arguments, **call.kwargs}.items():
        for at, tensor in enumerate(tensors_in(item)):
            found[name if tensor is item else f"{name}_{at}"] = tensor
    return found
