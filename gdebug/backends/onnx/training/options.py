"""The training build's options: their values, and what it cannot honour."""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from gdebug.backend.protocol import Spec
from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import Graph

BUILDER = "builder"
"""The level at which the right side is the builder's own graph, before any session."""
CHOICES = {
    "device": ["cpu"],
    "precision": ["fp32", "fp16"],
    "cast_strategy": ["NONE", "INSERT_AND_REDUCE", "FLOOD_FILL"],
    "cast_level": ["0", "1", "2"],
    "shapes": ["static", "dynamic"],
}
_MICROSOFTS = ("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "FusedMatMul")


def check_device(device: str) -> None:
    if device != "cpu":
        raise UsageError(
            f'onnxruntime-training is CPU only here, and cannot run on "{device}". '
            'target="torch" trains on any device.'
        )


def check(spec: Spec, parameters: Mapping[str, bool]) -> None:
    check_device(spec.device)
    if spec.precision == "bf16":
        raise UsageError('The training build has no bf16 kernels. Use "fp16", or target="torch".')
    for name in ("cast_strategy", "cast_level", "shapes"):
        if str(value := getattr(spec, name)) not in CHOICES[name]:
            raise UsageError(f"{name} is one of {', '.join(CHOICES[name])}, not {value!r}.")
    for op in spec.allow | spec.block:
        if not onnx.defs.has(op) and op not in _MICROSOFTS:
            known = (schema.name for schema in onnx.defs.get_all_schemas())
            raise UsageError(f'There is no ONNX op "{op}".' + suggestion(op, known))
    for name in (spec.trainable or set()) - parameters.keys():
        raise UsageError(f'There is no parameter "{name}".' + suggestion(name, parameters))


def forward_only(spec: Spec) -> Spec:
    level = "disable" if spec.level == BUILDER else spec.level
    return replace(spec, level=level, precision=None, allow=frozenset(), block=frozenset())


def unhonoured(spec: Spec, exported: Graph) -> list[str]:
    """A notice for each setting that has no effect, or not the one that it promises."""
    ops = {node.op for node in exported.nodes}
    propagates = spec.cast_strategy != "NONE"
    moves_norms = (
        "LayerNormalization" in spec.allow if spec.cast_level == 0 else spec.cast_level == 2
    )
    notices = {
        "A CPU session has few float16 kernels, and adds and drops casts of its own. The level "
        '"builder" shows what cast propagation itself did.': spec.precision
        and spec.level != BUILDER,
        "Recompute and execution order are a session's work, and have no effect at the level "
        '"builder".': spec.level == BUILDER and (spec.recompute or spec.order == "priority"),
        "The allow list counts only at cast level 0: levels 1 and 2 have lists of their own.": (
            spec.allow and spec.cast_level
        ),
        "The allow list has no effect with the cast strategy NONE.": spec.allow and not propagates,
        "Layer norm cannot be kept in float32 here: cast propagation is allowed to lower it.": (
            spec.precision
            and spec.layer_norm_fp32
            and propagates
            and moves_norms
            and "LayerNormalization" in ops
        ),
        "The shapes stay static: this model states no symbolic dimension.": (
            spec.shapes == "dynamic" and not exported.dims
        ),
    }
    return [text for text, applies in notices.items() if applies]
