"""The settings of the ONNX target."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

from gdebug.backend.options import Options, Pairs, option
from gdebug.backend.request import OpenRequest
from gdebug.errors import UsageError, suggestion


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


_PRECISIONS = {
    **dict.fromkeys(("none", "fp32", "float32")),
    **dict.fromkeys(("fp16", "float16", "half"), "fp16"),
    **dict.fromkeys(("int8", "int8-dynamic", "qint8"), "int8"),
    **{name: name for name in ("int8-static", "int4")},
}
_SETTINGS = {
    "int8": ("per_channel", "reduce_range", "weight_type", "quantize_ops"),
    "int8-static": (
        *("per_channel", "reduce_range", "weight_type", "activation_type", "quantize_ops"),
        *("calibration", "calibration_method"),
    ),
    "int4": ("block_size", "symmetric", "accuracy_level", "quantize_ops"),
    "fp16": (),
}
_OF_QUANTIZERS = tuple(dict.fromkeys(name for names in _SETTINGS.values() for name in names))
_GROUP = "precision"


def _precision(given: Any) -> str | None:
    text = str(given).removeprefix("torch.").lower().replace("_", "-")
    if text not in _PRECISIONS:
        hint = ' bf16 needs target="torch".' if text in ("bf16", "bfloat16") else ""
        raise UsageError(
            f'precision= is "int8", "int8-static", "int4", "fp16" or None, not {given!r}.'
            + (hint or suggestion(text, _SETTINGS))
        )
    return _PRECISIONS[text]


def _integer_type(name: str, given: Any) -> str:
    """Also from a QuantType or a dtype."""
    text = as_name(getattr(given, "__name__", given)).lower().removeprefix("torch.").lstrip("q")
    if text not in ("int8", "uint8"):
        raise UsageError(f"{name} is one of int8, uint8, not {given!r}.")
    return text


@dataclass(frozen=True, eq=False)
class Calibration:
    """The samples of static quantization. Each giving is another, whatever it holds."""

    label: str
    samples: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)
    """Empty until `source` has been read, and in a saved session."""
    source: Any = field(default=None, repr=False)
    taken_from: Hashable = field(default=None, repr=False)
    """For a stand-in: the session's inputs and sizes at that moment."""
    EARLIER: ClassVar = "an earlier input of the session"
    OWN: ClassVar = "the session's one input"
    GENERATED: ClassVar = "one generated input"
    OF_TUNE: ClassVar = " of tune()"

    @classmethod
    def parse(cls, given: Any) -> "Calibration | None":
        if given is None or isinstance(given, Calibration):
            return given
        if not isinstance(given, str):
            return cls("samples", source=given)
        is_label = given in (cls.OWN, cls.GENERATED, cls.EARLIER) or re.fullmatch(
            rf"(the first )?[\d,]+ samples?({re.escape(cls.OF_TUNE)})?", given
        )
        return cls(given) if is_label else cls("samples", source=given) if given else None

    @property
    def is_stand_in(self) -> bool:
        """The user gave no samples at all."""
        return self.label in (self.OWN, self.GENERATED, self.EARLIER)

    @property
    def is_given(self) -> bool:
        """The user gave them for calibration."""
        return not (self.is_stand_in or self.label.endswith(self.OF_TUNE))

    @property
    def lost(self) -> str:
        return (
            f"The model was calibrated on {self}, which a saved session does not hold. Give the "
            "samples with configure(calibration=)."
        )

    def __str__(self) -> str:
        return self.label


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
    precision: str | None = option(
        None,
        "Precision",
        "int8, int8-static, int4 or fp16 for ONNX inference; else mixed precision, fp16 or bf16",
        choices=("fp32", "fp16", "int8", "int8-static", "int4"),
        parse=_precision,
        none_is="fp32",
    )
    block: frozenset[str] = option(
        frozenset(), "Block", "op types, nodes or scopes that stay in float32", group=_GROUP
    )
    calibration: Calibration | None = option(  # noqa: RUF009
        None,
        "Calibration",
        "for int8-static: samples of your data, such as a list or a folder of input files",
        parse=Calibration.parse,
        takes_samples=True,
        group=_GROUP,
    )
    calibration_method: str = option(
        "minmax",
        "Ranges",
        "for int8-static: minmax, percentile or entropy",
        choices=("minmax", "percentile", "entropy"),
        group=_GROUP,
    )
    per_channel: bool = option(
        False, "Per channel", "for int8: a scale for each channel of a weight", group=_GROUP
    )
    reduce_range: bool = option(
        False, "Reduce range", "for int8: 7-bit weights, for CPUs without VNNI", group=_GROUP
    )
    weight_type: str = option(
        "int8",
        "Weights",
        "for int8: int8 or uint8",
        choices=("int8", "uint8"),
        parse=partial(_integer_type, "weight_type"),
        group=_GROUP,
    )
    activation_type: str = option(
        "int8",
        "Activations",
        "for int8-static: int8 or uint8",
        choices=("int8", "uint8"),
        parse=partial(_integer_type, "activation_type"),
        group=_GROUP,
    )
    block_size: int = option(
        128,
        "Block size",
        "for int4: the weights that share a scale",
        choices=("16", "32", "64", "128", "256"),
        group=_GROUP,
    )
    symmetric: bool = option(False, "Symmetric", "for int4: no zero points", group=_GROUP)
    accuracy_level: int = option(
        0,
        "Accuracy level",
        "for int4: 4 quantizes the activations to int8 too, and 0 leaves them",
        choices=("0", "1", "2", "3", "4"),
        group=_GROUP,
    )
    quantize_ops: frozenset[str] = option(
        frozenset(),
        "Quantize only",
        "the op types to quantize, such as MatMul, Gather; else the tool's own list",
        group=_GROUP,
        empty_is="its usual ops",
    )

    def settings_in_use(self) -> dict[str, Any]:
        """Those that this precision's tool takes."""
        return {name: getattr(self, name) for name in _SETTINGS.get(self.precision or "", ())}

    def idle_settings(self) -> list[str]:
        """Those that were set, and that this precision does not take."""
        idle = (name for name in _OF_QUANTIZERS if not self.applies(name))
        return [name for name in idle if getattr(self, name) != self.declared()[name].default]

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Another precision begins without the settings that it does not take."""
        changes, new = dict(changes), replace(self, **changes)
        given, own = changes.get("calibration"), self.calibration
        if given and own and given.label == own.label and not given.samples:
            changes["calibration"] = own  # `settings` only describes them, and was given back
        if self.precision and new.precision and new.precision != self.precision:
            stale = {*new.idle_settings(), "quantize_ops"} - {"calibration"}
            changes = {name: self.declared()[name].default for name in stale} | changes
        return replace(self, **changes)

    def variant(self) -> str | None:
        return self.precision

    def applies(self, name: str) -> bool:
        if name == "block":
            return bool(self.precision or self.block)
        return name not in _OF_QUANTIZERS or name in self.settings_in_use()

    def untuned(self) -> Self:
        defaults = {name: self.declared()[name].default for name in ("block", *_OF_QUANTIZERS)}
        own = self.calibration if self.calibration and self.calibration.is_given else None
        return replace(replace(self, **defaults), calibration=own)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"calibration": self.calibration and str(self.calibration)}


OPTIONS = InferenceOptions
