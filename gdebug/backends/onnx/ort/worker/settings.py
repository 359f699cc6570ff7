"""The session settings that the kernel sends to the worker."""

from collections.abc import Mapping
from dataclasses import dataclass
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
INLINE_BYTES = 1024
"""Smaller tensors stay in the model, where shape inference can read them."""


@dataclass(frozen=True)
class SessionSettings:
    """The defaults run a model as it is."""

    device: str = "cpu"
    level: str = "disable"
    order: str = "default"
    disabled: tuple[str, ...] = ()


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


Described = tuple[int, str, tuple[int, ...] | None, str, int]
"""A value in the worker: key, dtype, shape, device, bytes"""
Kinds = tuple[tuple[str, Any], ...]
"""The dtype and the rank of each input, which choose a node's session."""
BatchedNode = tuple[Mapping[Kinds, str] | None, tuple[str, ...], tuple[str, ...]]
"""The names of a node's sessions, what they are fed, and its results."""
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
