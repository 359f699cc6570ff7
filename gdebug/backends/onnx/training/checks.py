"""What the training build refuses, and what it takes but cannot honour."""

from collections.abc import Mapping

import onnx

from gdebug.backend.config import Config
from gdebug.backends.onnx.training.options import BUILDER, OnnxTrainingOptions
from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import Graph

_MICROSOFTS = ("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "FusedMatMul")


def check_device(device: str) -> None:
    if device != "cpu":
        raise UsageError(
            f'onnxruntime-training is CPU only here, and cannot run on "{device}". '
            'target="torch" trains on any device.'
        )


def check(options: OnnxTrainingOptions, parameters: Mapping[str, bool]) -> None:
    if options.precision == "bf16":
        raise UsageError('The training build has no bf16 kernels. Use "fp16", or target="torch".')
    for op in options.allow | options.block:
        if not onnx.defs.has(op) and op not in _MICROSOFTS:
            known = (schema.name for schema in onnx.defs.get_all_schemas())
            raise UsageError(f'There is no ONNX op "{op}".' + suggestion(op, known))
    if name := min((options.trainable or set()) - parameters.keys(), default=None):
        raise UsageError(f'There is no parameter "{name}".' + suggestion(name, parameters))


def unhonoured(config: Config, exported: Graph) -> list[str]:
    """A notice for each setting that has no effect, or not the one that it promises."""
    options = config.options_as(OnnxTrainingOptions)
    propagates, in_builder = options.cast_strategy != "NONE", options.level == BUILDER
    moves_norms = options.cast_level == 2 or (
        options.cast_level == 0 and "LayerNormalization" in options.allow
    )
    notices = {
        "A CPU session has few float16 kernels, and adds and drops casts of its own. The level "
        '"builder" shows what cast propagation itself did.': options.precision and not in_builder,
        "Recompute and execution order are a session's work, and have no effect at the level "
        '"builder".': in_builder and (config.recompute or options.order == "priority"),
        "The allow list counts only at cast level 0: levels 1 and 2 have lists of their own.": (
            options.allow and options.cast_level
        ),
        "The allow list has no effect with the cast strategy NONE.": (
            options.allow and not propagates
        ),
        "Layer norm cannot be kept in float32 here: cast propagation is allowed to lower it.": (
            options.precision
            and options.layer_norm_fp32
            and propagates
            and moves_norms
            and any(node.op == "LayerNormalization" for node in exported.nodes)
        ),
        "The shapes stay static: this model states no symbolic dimension.": (
            options.shapes == "dynamic" and not exported.dims
        ),
    }
    return [text for text, applies in notices.items() if applies]
