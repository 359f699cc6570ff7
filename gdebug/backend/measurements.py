"""What a backend reports of whole runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One execution of one node within a whole run."""

    node: str | None
    """None for work that the runtime added and the graph does not show."""
    op: str
    start: float
    seconds: float
    device: str
    bytes_in_use: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Measurement:
    """Whole runs of a graph. The first run stands apart."""

    setup_seconds: float
    first_run_seconds: float
    run_seconds: tuple[float, ...]
    runs: tuple[tuple[Sample, ...], ...]
    """Empty if the nodes could not be timed within whole runs."""
    allocation_seconds: float | None = None
    has_waited: bool = False
    """Each sample waited for its device to finish."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlacedRun:
    """A run that wrote into planned storage, beside a normal one."""

    expected: Mapping[str, Any]
    outputs: Mapping[str, Any]
    placed: tuple[str, ...]
    still_held: tuple[str, ...]
