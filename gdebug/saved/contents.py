"""What a saved session holds.

These classes, and the graphs and results in them, are the format. `tests/saved/format.json` pins
their fields: to change one that was released, raise the version and add to `upgrade.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gdebug.backend.optimized import StageInfo
from gdebug.backend.planner import Cluster, OptimizerStep
from gdebug.engine.cursor import Selection
from gdebug.execution.breakpoints import Breakpoint

CONTENTS, EXPORTED = "session.json", "graphs/exported.json"


@dataclass(frozen=True)
class SavedConfig:
    target: str
    train: bool
    device: str
    dims: Mapping[str, int]
    options: Mapping[str, Any]
    recompute: frozenset[str]
    recompute_level: int = 0


@dataclass(frozen=True)
class SavedResult:
    name: str
    graph: str
    parameters: Mapping[str, Any] | None
    record: Any
    """In the record type of its analysis."""


@dataclass(frozen=True)
class SavedSetting:
    """One set of switches and one plan. Its graphs are a member of their own."""

    disabled: frozenset[str]
    recompute: frozenset[str]
    member: str | None
    """None if the optimizer failed, or if the graph follows from the one without a plan."""
    error: str | None = None
    results: tuple[SavedResult, ...] = ()


@dataclass(frozen=True)
class SavedRecompute:
    formulas: Mapping[str, str] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    clusters: tuple[Cluster, ...] | None = None
    """A runtime's offers. None where gdebug plans by itself."""
    clusters_within_layers: tuple[Cluster, ...] | None = None
    optimizer: str = "adam"
    accumulate: int = 1
    margin: int | str | None = None
    optimizer_steps: Mapping[str, OptimizerStep] = field(default_factory=dict)
    """Of `optimizer`, and of the default one."""


@dataclass(frozen=True, kw_only=True)
class Contents:
    title: str
    model_digest: str
    versions: Mapping[str, str]
    notices: tuple[str, ...]
    config: SavedConfig
    stages: tuple[StageInfo, ...]
    switches: Mapping[str, bool]
    """Those that the user set."""
    selection: Selection | None
    breakpoints: tuple[Breakpoint, ...]
    settings: tuple[SavedSetting, ...]
    """The first is the one that was shown."""
    recompute: SavedRecompute | None
    inputs_digest: str | None
    """None if the inputs were synthetic."""
    inputs: Any
    """Their structure, with the member of each array; None if they are left out."""
    source_fingerprints: frozenset[str] = frozenset()
    """Of the files that the session read, so that no write replaces them."""
    constants_digest: str | None = None
