"""The session settings that the kernel sends to the worker."""

from dataclasses import dataclass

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
class Settings:
    """The defaults run a model as it is."""

    device: str = "cpu"
    level: str = "disable"
    order: str = "default"
    disabled: tuple[str, ...] = ()
