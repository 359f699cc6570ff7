"""The settings of the torch target."""

from dataclasses import dataclass

from gdebug.backend.options import Options, float_precision, option
from gdebug.backend.request import OpenRequest


@dataclass(frozen=True)
class AtenOptions(Options):
    """What inference and training share."""

    precision: str | None = option(
        None,
        "Precision",
        "fp16 or bf16: mixed precision",
        choices=("fp32", "fp16", "bf16"),
        parse=float_precision,
        none_is="fp32",
        is_shared=True,
    )

    @classmethod
    def accepts(cls, request: OpenRequest) -> bool:
        return request.is_pytorch and request.against is None


@dataclass(frozen=True)
class TorchOptions(AtenOptions):
    allow: frozenset[str] = option(
        frozenset(), "Allow", "ops that run in low precision", group="Mixed precision"
    )
    block: frozenset[str] = option(
        frozenset(), "Block", "ops that stay in float32", group="Mixed precision"
    )


OPTIONS = TorchOptions
