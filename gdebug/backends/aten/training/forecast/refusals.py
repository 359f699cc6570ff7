"""A forecast is planned like any step, but nothing of it can run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import Capabilities
from gdebug.backend.config import Config
from gdebug.errors import SetupError
from gdebug.graph.model import Graph

_RUNNING = ("run", "step", "fallbacks", "profile", "measure_memory", "arena")


def why_not_run(graph: Graph) -> str:
    """Empty if it can."""
    if graph.training and graph.training.world_size > 1:
        return "The step of one rank can be planned, but not run. Use world_size=1 for that."
    if graph.training and graph.training.planned_for:
        return "A card's step can be planned, but not run. Use plan_for=None for that."
    return ""


def refusing(can: Capabilities, graph_of: Callable[[Config], Graph]) -> Capabilities:
    def guarded(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(first: Any, *others: Any, **named: Any) -> Any:
            if reason := why_not_run(first if isinstance(first, Graph) else graph_of(first.config)):
                raise SetupError(reason)
            return work(first, *others, **named)

        return call

    changes: dict[str, Any] = {
        name: guarded(work) for name in _RUNNING if callable(work := getattr(can, name))
    }
    return replace(can, **changes)
