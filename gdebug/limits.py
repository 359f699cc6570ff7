"""How large a model may be before gdebug refuses to spend memory on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from gdebug.errors import InputError, UsageError, suggestion
from gdebug.tables import format_bytes


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on a model and its inputs, for `debug(..., limits=)`. Real ones are far below them.

    Args:
        nodes: ONNX nodes at any depth. A local function counts once for each call of it.
        depth: Bodies of If, Loop and Scan, and calls of local functions, inside one another.
        input_bytes: All the inputs that gdebug makes up, resizes or unpacks, together.
        sparse_bytes: All the sparse tensors of an ONNX model, once they are dense.
        value_bytes: The largest value of a model that is run, as far as shapes tell.
        loop_steps: Runs of bodies and of their nodes that ONNX Runtime's profiler may record.
    """

    nodes: int = 500_000
    depth: int = 30
    input_bytes: int = 4 << 30
    sparse_bytes: int = 4 << 30
    value_bytes: int = 32 << 30
    loop_steps: int = 250_000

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


def over(nbytes: int, limit: int) -> str:
    return f"{format_bytes(min(nbytes, 1 << 80))}, over the limit of {format_bytes(limit)}"


def check_inputs(planned: Mapping[str, tuple[Sequence[int], int]], limits: Limits) -> None:
    """`planned` has the shape and the bytes of each input that is about to be made."""
    if (total := sum(nbytes for _, nbytes in planned.values())) > limits.input_bytes:
        name = max(planned, key=lambda name: planned[name][1])
        raise InputError(
            f'The inputs would take {over(total, limits.input_bytes)}; the largest is "{name}" '
            f"of shape {list(planned[name][0])}. Pass smaller dims=, or inputs of your own. "
            + how_to_raise("input_bytes")
        )
