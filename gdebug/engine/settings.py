"""Checking the settings that `debug` and `configure` take."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from gdebug.backend.protocol import Spec
from gdebug.errors import InputError, UsageError

TARGETS = ("onnx", "torch")
_TRAINING_BUILD = ("cast_strategy", "cast_level", "layer_norm_fp32", "shapes", "trainable")
_PER_MODE = ("order", "level", "precision", "allow", "block")
"""ONNX Runtime's two builds take different values for these."""
_PRECISIONS = {
    **dict.fromkeys(("None", "fp32", "float32")),
    **dict.fromkeys(("fp16", "float16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


def shown(spec: Spec) -> dict[str, Any]:
    """The settings that apply to this target and mode."""
    names = ["target", "device", "train", "precision", "level", "order"]
    if spec.train and spec.target == "onnx":
        names += ["cast_strategy", "cast_level", "layer_norm_fp32", "shapes"]
        return {name: getattr(spec, name) for name in names} | {"allow": sorted(spec.allow)}
    return {name: getattr(spec, name) for name in names}


def changed(spec: Spec, changes: dict[str, Any]) -> Spec:
    changes = dict(changes)
    train = bool(changes.pop("train", spec.train))
    target = changes.pop("target", None) or spec.target
    if target not in TARGETS:
        raise UsageError(f'target= is "onnx" or "torch", not {target!r}.')
    if target != spec.target:  # the other settings are the old target's own
        spec = Spec(target=target, device=spec.device, dims=spec.dims)
    if train != spec.train:
        fresh = ("recompute", *_TRAINING_BUILD, *(_PER_MODE if target == "onnx" else ()))
        spec = replace(spec, train=train, **{name: getattr(Spec, name) for name in fresh})
        if train and target == "onnx":  # as ORTModule, since recompute saves little in another
            spec = replace(spec, order="memory_efficient")
    for name in changes.keys() & _TRAINING_BUILD if not (train and target == "onnx") else ():
        raise UsageError(f'{name}= is onnxruntime-training\'s: it needs train=True, target="onnx".')
    if "cast_strategy" in changes:
        strategy = changes["cast_strategy"]
        changes["cast_strategy"] = str(getattr(strategy, "name", strategy)).upper()
    if str(changes.get("cast_level")).isdecimal():
        changes["cast_level"] = int(changes["cast_level"])
    if "precision" in changes:
        text = str(changes["precision"]).removeprefix("torch.")
        if text not in _PRECISIONS:
            raise UsageError(f'precision= is "fp16", "bf16" or None, not {text!r}.')
        changes["precision"] = _PRECISIONS[text]
    for name in changes.keys() & {"allow", "block", "trainable"}:
        given = changes[name]
        names = frozenset([given] if isinstance(given, str) else given or ())
        changes[name] = None if given is None and name == "trainable" else names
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
