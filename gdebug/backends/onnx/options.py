"""The settings of the ONNX target."""

from dataclasses import dataclass, replace
from typing import Any, Self

from gdebug.backend.options import Options, option
from gdebug.backend.request import OpenRequest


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


OPTIONS = OnnxOptions
