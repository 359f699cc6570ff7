"""See and debug what compilers do to a neural network.

    session = gdebug.debug(model, inputs)

In a notebook: `%load_ext gdebug`, then `%gdebug model x`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gdebug.errors import (
    BudgetError,
    Cancelled,
    CrashError,
    GdebugError,
    InputError,
    ModelError,
    OptimizerError,
    RunError,
    SetupError,
    StorageError,
    UsageError,
)

if TYPE_CHECKING:
    from gdebug.api import debug, load
    from gdebug.backend.optimized import NearMiss
    from gdebug.backends.stand_in import stand_in_loss
    from gdebug.check.report import CheckReport, CheckRow
    from gdebug.engine.switches import Pass
    from gdebug.execution.profile import Profile
    from gdebug.execution.stepper import Run
    from gdebug.faster.choice import FasterChoice
    from gdebug.graph.diff import Diff
    from gdebug.graph.model import Graph, Node, Value
    from gdebug.graph.partitions import Partition, Partitions
    from gdebug.limits import Limits
    from gdebug.memory.buffers import Buffer
    from gdebug.memory.packing import pack
    from gdebug.memory.report import Memory
    from gdebug.recompute.api import Recompute
    from gdebug.recompute.options import RecomputeOption
    from gdebug.session import Session
    from gdebug.tuning.result import Tuning
    from gdebug.verdicts.blame import Blame
    from gdebug.verdicts.comparison import Comparison
    from gdebug.watcher import Watcher, watch

__version__ = "0.1.0"
__all__ = [
    "Blame",
    "BudgetError",
    "Buffer",
    "Cancelled",
    "CheckReport",
    "CheckRow",
    "Comparison",
    "CrashError",
    "Diff",
    "FasterChoice",
    "GdebugError",
    "Graph",
    "InputError",
    "Limits",
    "Memory",
    "ModelError",
    "NearMiss",
    "Node",
    "OptimizerError",
    "Partition",
    "Partitions",
    "Pass",
    "Profile",
    "Recompute",
    "RecomputeOption",
    "Run",
    "RunError",
    "Session",
    "SetupError",
    "StorageError",
    "Tuning",
    "UsageError",
    "Value",
    "Watcher",
    "debug",
    "load",
    "load_ipython_extension",
    "pack",
    "stand_in_loss",
    "unload_ipython_extension",
    "watch",
]

# Imported on first use: the worker process imports this package too, and must start quickly.
_HOMES = {
    "backend.optimized": ("NearMiss",),
    "backends.stand_in": ("stand_in_loss",),
    "faster.choice": ("FasterChoice",),
    "check.report": ("CheckReport", "CheckRow"),
    "tuning.result": ("Tuning",),
    "verdicts.blame": ("Blame",),
    "verdicts.comparison": ("Comparison",),
    "execution.profile": ("Profile",),
    "execution.stepper": ("Run",),
    "graph.diff": ("Diff",),
    "graph.model": ("Graph", "Node", "Value"),
    "graph.partitions": ("Partition", "Partitions"),
    "limits": ("Limits",),
    "memory.buffers": ("Buffer",),
    "memory.packing": ("pack",),
    "recompute.api": ("Recompute",),
    "recompute.options": ("RecomputeOption",),
    "memory.report": ("Memory",),
    "engine.switches": ("Pass",),
    "api": ("debug", "load"),
    "session": ("Session",),
    "watcher": ("Watcher", "watch"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"gdebug.{home}"), name)
    raise AttributeError(f"module 'gdebug' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(ipython: Any) -> None:
    """`%load_ext gdebug` adds the `%gdebug` magic."""
    import_module("gdebug.magic").register(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    """`%unload_ext gdebug` removes it."""
    import_module("gdebug.magic").unregister(ipython)
