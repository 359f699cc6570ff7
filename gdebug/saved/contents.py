"""What a saved session holds. These fields are the format: add to them, and never rename one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gdebug.backend.optimized import PassInfo
from gdebug.backend.protocol import Cluster, Spec
from gdebug.execution.breakpoints import Breakpoint
from gdebug.execution.profile import Profile
from gdebug.memory.report import Measured
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.comparison import Comparison


@dataclass(frozen=True)
class SavedMemory:
    """The rest follows from the graph."""

    sizes: Mapping[str, int]
    """Bytes that only a run showed."""
    reuse_off: Measured | None = None
    reuse_on: Measured | None = None


@dataclass(frozen=True)
class Findings:
    """The results for one graph."""

    compare: Comparison | None = None
    blame: Blame | None = None
    profile: Profile | None = None
    memory: SavedMemory | None = None


@dataclass(frozen=True)
class Setting:
    """One set of switches and one plan. Its graph is a member of its own."""

    disabled: frozenset[str]
    recompute: frozenset[str]
    member: str | None
    """None if the optimizer failed, or if the graph follows from the one without a plan."""
    error: str | None = None
    findings: Findings = Findings()


@dataclass(frozen=True)
class SavedRecompute:
    formulas: Mapping[str, str] = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    clusters: tuple[Cluster, ...] | None = None
    clusters_within_layers: tuple[Cluster, ...] | None = None


@dataclass(frozen=True)
class Contents:
    title: str
    model_digest: str
    versions: Mapping[str, str]
    notices: tuple[str, ...]
    is_pair: bool
    spec: Spec
    passes: tuple[PassInfo, ...]
    choices: Mapping[str, bool]
    """The switches that the user set."""
    selection: tuple[str, str] | None
    breakpoints: tuple[Breakpoint, ...]
    settings: tuple[Setting, ...]
    """The first is the one that was shown."""
    exported_findings: Findings
    recompute: SavedRecompute | None
    inputs_digest: str | None
    """None if the inputs were made up."""
    inputs: Any
    """Their structure, with the member of each array; None if they are left out."""
