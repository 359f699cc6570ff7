"""The settings of onnxruntime-training."""

from dataclasses import dataclass
from typing import Self

from gdebug.backend.options import float_precision, names_from, option
from gdebug.backend.request import OpenRequest
from gdebug.backends.onnx.options import OnnxOptions, as_name

BUILDER = "builder"
"""The level at which the right side is the builder's own graph, before any session."""
_GROUP = "Gradient builder"


@dataclass(frozen=True)
class OnnxTrainingOptions(OnnxOptions):
    # ORTModule's own default. In another order, recompute saves little.
    order: str = option("memory_efficient", "Order", "the execution order", parse=as_name)
    precision: str | None = option(
        None,
        "Precision",
        "fp16: mixed precision",
        choices=("fp32", "fp16"),
        parse=float_precision,
        none_is="fp32",
    )
    cast_strategy: str = option(
        "FLOOD_FILL",
        "Casts",
        "how casts are moved and merged",
        choices=("NONE", "INSERT_AND_REDUCE", "FLOOD_FILL"),
        group=_GROUP,
    )
    cast_level: int = option(
        1,
        "Cast level",
        "which ops casts may cross: 0 takes allow= as its list",
        choices=("0", "1", "2"),
        group=_GROUP,
    )
    shapes: str = option(
        "static",
        "Shapes",
        "whether the builder is told the inputs' sizes",
        choices=("static", "dynamic"),
        group=_GROUP,
    )
    allow: frozenset[str] = option(
        frozenset(), "Allow", "the ops that casts may move across, at cast level 0", group=_GROUP
    )
    block: frozenset[str] = option(frozenset(), "Block", "ops that stay in float32", group=_GROUP)
    layer_norm_fp32: bool = option(
        True, "Layer norm in float32", "keep layer norms in float32", group=_GROUP
    )
    trainable: frozenset[str] | None = option(
        None,
        "Trainable",
        "the parameters to train, in place of the model's own choice",
        parse=lambda given: None if given is None else names_from(given),
        group=None,
    )

    @classmethod
    def accepts(cls, request: OpenRequest) -> bool:
        return super().accepts(request) and request.against is None and not request.custom_ops

    @classmethod
    def defaults(cls, request: OpenRequest) -> Self:
        return cls()


OPTIONS = OnnxTrainingOptions
