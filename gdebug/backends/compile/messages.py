"""The plain data that the kernel and the worker exchange."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gdebug.backend.optimized import Effect
from gdebug.graph.model import Graph

LEFT = "what is left in "
"""Begins the role of a tensor or a number that a call stores in an attribute or a container."""
Level = Literal["dynamo", "autograd", "aten", "post_grad", "kernels"]
"""How far the compiler's work is used. "autograd" is AOTAutograd alone, with no decomposition."""
Carried = Mapping[tuple[str, str], Any]
"""The counters and flags that calls have changed, by their holder and their name."""
Kind = Literal["decomposition", "early pass", "pass", "pattern", "lowering", "fusion", "option"]


@dataclass(frozen=True)
class Asked:
    """All that a call of the worker is about. It names files, so a new worker can answer it too."""

    model: Path
    arguments: Path
    inputs: Path
    device: str
    train: bool
    disabled: frozenset[str] = frozenset()
    early: frozenset[str] = frozenset()
    """Those of `disabled` that act before there is an ATen graph."""
    budget: float | None = None
    after: tuple[Path, ...] = ()
    """The inputs that the same compiled function was compiled for before these."""


@dataclass(frozen=True)
class Switch:
    """Something that the compiler did or could have done, and that can be switched off."""

    kind: Kind
    effect: Effect | None = None
    places: tuple[tuple[str, ...], ...] = ()
    """For each change, the exported nodes that it touched."""


@dataclass(frozen=True)
class DynamoCapture:
    graph: Graph
    fingerprint: str
    names: Mapping[str, str]
    """the role of a result, such as "output 0" → its value in the graph"""
    has_graphs: bool
    notices: tuple[str, ...]
    random: frozenset[str]
    """The values that depend on numbers which Inductor draws in its own way."""
    unchecked: tuple[str, ...]
    """A sentence for each thing that no verdict covers."""


@dataclass(frozen=True)
class Compiled:
    graphs: Mapping[Level, Graph]
    switches: Mapping[str, Switch]
    fingerprint: str


@dataclass(frozen=True)
class Ran:
    """One call of the model."""

    results: Mapping[str, Any] = field(default_factory=dict)
    """Arrays, by role."""
    form: Mapping[str, str] = field(default_factory=dict)
    """What it returned, apart from the numbers."""
    generator: str = ""
    """A digest of the random generator's state after it."""
    turn: str = ""
    """The same before its backward pass, if it has one."""
    without_gradient: frozenset[str] = frozenset()
    """The tensors whose gradient is None, and zero among `results`."""
    carried: Carried = field(default_factory=dict)
    keeps_more: bool = False
    """It also stored what is not carried."""
    shared: frozenset[tuple[str, str]] = frozenset()
    """Each output, with each other tensor in its storage that outlives the call."""
    unsteady: tuple[str, ...] = ()
    """The roles that are left out, since two calls in eager mode do not give them alike."""
    recompiled: str | None = None
    is_over_limit: bool = False
    """Of recompiles, in this call or in one before it."""
    is_uncompiled: bool = False
    """No compiled graph took part."""

    @property
    def draws_backward(self) -> bool:
        return self.turn not in ("", self.generator)
