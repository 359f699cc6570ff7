"""The settings of the ONNX target."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from gdebug.backend.options import Options, Pairs, option
from gdebug.backend.request import OpenRequest
from gdebug.errors import UsageError


def as_name(given: Any) -> str:
    """Also for a member of one of ONNX Runtime's enums. The runtime checks the name."""
    return str(getattr(given, "name", given))


@dataclass(frozen=True)
class OnnxOptions(Options):
    level: str = option(
        "all",
        "Level",
        "ONNX Runtime's optimization level: disable, basic, extended, layout or all",
        parse=as_name,
    )
    order: str = option(
        "default", "Order", "ONNX Runtime's execution order: default or priority", parse=as_name
    )
    provider_options: tuple[tuple[str, str], ...] = option(
        Pairs(),
        "Provider options",
        "the options of the device's execution provider, as key=value,key=value",
        is_for_device=True,
    )

    @classmethod
    def accepts(cls, request: OpenRequest) -> bool:
        return request.is_onnx or request.is_pytorch or hasattr(request.model, "model_proto")

    @classmethod
    def defaults(cls, request: OpenRequest) -> Self:
        """A second model is shown as it is, until a level is asked for."""
        return cls() if request.against is None else cls(level="disable")

    def for_attribution(self) -> Self:
        """Another order changes no node, and takes a run to find."""
        return replace(self, order="default")


_MODEL_TYPES = (
    "bert bart bert_keras bert_tf clip conformer gpt2 gpt2_tf gpt_neox mmdit phi qwen3 sam2 swin "
    "t5 tnlr unet vae vit"
)


def _count(name: str, given: Any) -> int:
    if not str(given).strip().isdecimal():
        raise UsageError(f"{name} is a whole number, or 0 to have it found, not {given!r}.")
    return int(given)


@dataclass(frozen=True)
class InferenceOptions(OnnxOptions):
    model_type: str = option(
        "bert",
        "Model type",
        'the family whose patterns the stage "transformers" looks for',
        choices=tuple(_MODEL_TYPES.split()),
        group="transformers",
    )
    num_heads: int = option(
        0,
        "Heads",
        'the attention heads, for the stage "transformers"; 0 has them found',
        parse=partial(_count, "num_heads"),
        group="transformers",
    )
    hidden_size: int = option(
        0,
        "Hidden size",
        'the hidden size, for the stage "transformers"; 0 has it found',
        parse=partial(_count, "hidden_size"),
        group="transformers",
    )


OPTIONS = InferenceOptions
