"""Checking the settings that `debug` and `configure` take."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from gdebug.errors import InputError, UsageError
from gdebug.graph.protocols import Spec


def changed(spec: Spec, changes: dict[str, Any]) -> Spec:
    if changes.pop("target", None) not in (None, "onnx"):
        raise UsageError('This release has one target: target="onnx".')
    if changes.pop("train", False):
        raise UsageError("This release does not build training graphs: leave train= off.")
    if changes.pop("precision", None) not in (None, "fp32"):
        raise UsageError(
            "This release does not convert precision. Convert the model, and pass it as against=."
        )
    if "device" in changes:
        changes["device"] = str(changes["device"])
    if "dims" in changes:
        dims = changes["dims"]
        changes["dims"] = (
            () if dims is None else tuple(sorted(dict((*spec.dims, *checked_dims(dims))).items()))
        )
    return replace(spec, **changes)


def checked_dims(dims: Any) -> list[tuple[str, int]]:
    if not isinstance(dims, Mapping):
        raise InputError(f'dims takes sizes by name, such as {{"batch": 8}}, not {dims!r}.')
    for name, size in dims.items():
        if not isinstance(name, str) or not isinstance(size, Integral) or int(size) < 0:
            raise InputError(
                f"dims gives {name!r} the size {size!r}; a size is a whole number from 0 up."
            )
    return [(name, int(size)) for name, size in dims.items()]
