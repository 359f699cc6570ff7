"""The session settings that the kernel sends to the worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
ORDERS = {
    "default": "DEFAULT",
    "priority": "PRIORITY_BASED",
    "memory_efficient": "MEMORY_EFFICIENT",
}
_WITH_OWN_KERNELS = ("cpu", "cuda", "webgpu")
WIDENED = "InsertedPrecisionFreeCast_"
"""Begins the name of a float16 value that the CPU holds as float32."""
FIGURE_DTYPES = ("float32", "float16", "bfloat16")
"""A device summarizes these itself."""
INLINE_BYTES = 1024
"""Smaller tensors stay in the model, where shape inference can read them."""


@dataclass(frozen=True)
class SessionSettings:
    """The defaults run a model as it is."""

    device: str = "cpu"
    level: str = "disable"
    order: str = "default"
    disabled: tuple[str, ...] = ()
    provider_options: tuple[tuple[str, str], ...] = ()
    beside: str = ""
    """The device whose build runs it on the CPU, so that only the provider differs."""

    @property
    def build(self) -> str:
        """The device by which the build is chosen."""
        return self.beside or self.device

    @property
    def is_delegated(self) -> bool:
        """The provider keeps its values to itself, and may compile its nodes."""
        return self.device.partition(":")[0] not in _WITH_OWN_KERNELS

    def plain(self) -> "SessionSettings":
        """For a model to run as it is, in the same place."""
        return replace(self, level="disable", order="default", disabled=())

    def on_cpu(self) -> "SessionSettings":
        return replace(self, device="cpu", provider_options=(), beside=self.build)

    def handed(self) -> "SessionSettings":
        """For the last graph that can be saved. Only the basic passes run before partitioning."""
        if not self.is_delegated:
            return self
        level = "disable" if self.level == "disable" else "basic"
        return replace(self.on_cpu(), level=level, order="default")


@dataclass(frozen=True)
class Group:
    """Nodes that a device took as one."""

    device: str
    nodes: tuple[tuple[str, str], ...]
    """name and op"""


@dataclass(frozen=True)
class Assignment:
    """Where a session puts its nodes."""

    provider: str
    groups: tuple[Group, ...] | None
    """None if the build does not tell."""
    reasons: Mapping[str, str]
    """node → why it is on the CPU, where the log says so"""
    fired: tuple[str, ...]


@dataclass(frozen=True)
class NewWeights:
    """Where the tensors go that the optimizer makes."""

    file: str
    earlier_file: str
    earlier: Mapping[str, tuple[int, int]]
    """name → offset and length in `earlier_file`. One that is still the same stays there."""


@dataclass(frozen=True)
class NodeModel:
    """A model of one node, and how to run it."""

    data: bytes
    settings: SessionSettings
    is_strict: bool
    """It may not fall back to the CPU."""
    is_view: bool = False
    """Its result is its first input in another shape."""
    has_weights: bool = False
    multiplies: bool = False
    """It may call on cuBLAS."""


Described = tuple[int, str, tuple[int, ...] | None, str, int, int | None]
"""A value in the worker: key, dtype, shape, device, bytes, and its content if it is a count."""
COUNTS = ("bool", "int64")
"""A single one steers a loop or a branch, so both processes know it without asking."""
Kinds = tuple[tuple[str, Any], ...]
"""The dtype and the rank of each input, which choose a node's session."""
BatchedNode = tuple[Mapping[Kinds, str] | str | None, tuple[str, ...], tuple[str, ...]]
"""The names of a node's sessions or of its only one, what they are fed, and its results."""
STOP_GRADIENT = "gdebug_stop_gradient"
"""The `operator` of an ATen node that the gradient builder does not cross."""


@dataclass(frozen=True)
class Building:
    """What the gradient builder is told."""

    weights: list[str]
    trained: list[str]
    shapes: list[list[int]] | None
    """Of the other inputs; None keeps them dynamic."""
    cast_strategy: str = "FLOOD_FILL"
    cast_level: int = 1
    allow: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class StepRequest:
    """A gradient graph, and all that a session needs to run it."""

    model: bytes
    settings: SessionSettings
    inputs: Mapping[str, Any]
    stored: Mapping[str, tuple[str, int, str, tuple[int, ...]]]
    """Further inputs, each as a file, an offset, a dtype and a shape."""
    plan: list[str]
    within_layers: bool


def figure_file(name: str, dtype: str) -> str:
    """In the worker's folder. The kernel writes it, since a worker has no onnx."""
    return f"{name}-{dtype}.onnx"
