"""How large a model may be before gdebug refuses to spend memory on it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from gdebug.errors import UsageError, suggestion


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on an ONNX model, for `debug(..., limits=)`. Real models are far below the defaults.

    Args:
        nodes: Nodes at any depth. A local function counts once for each call of it.
        depth: Bodies of If, Loop and Scan, and calls of local functions, inside one another.
        input_bytes: All the inputs that gdebug makes up or resizes, together.
    """

    nodes: int = 500_000
    depth: int = 30
    input_bytes: int = 4 << 30

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if not isinstance(bound, Integral) or isinstance(bound, bool) or int(bound) < 0:
                raise UsageError(f"The limit on {name} is a whole number from 0 up, not {bound!r}.")


def limits_from(given: Any) -> Limits:
    if given is None or isinstance(given, Limits):
        return given or Limits()
    if not isinstance(given, Mapping):
        raise UsageError(f"limits= takes a gdebug.Limits or a dict, not {given!r}.")
    known = [field.name for field in fields(Limits)]
    for name in given:
        if name not in known:
            raise UsageError(
                f'There is no limit "{name}". There are {", ".join(known)}.'
                + suggestion(name, known)
            )
    return Limits(**given)


def how_to_raise(name: str) -> str:
    return f"To allow more, pass limits=gdebug.Limits({name}=…), or --limits {name}=…."
