"""The plain data of recompute planning, and what a backend's planner must answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

Plan = frozenset[str]


@dataclass(frozen=True)
class Occurrence:
    """One activation that can be computed again from what the backward pass keeps anyway."""

    name: str
    scope: str
    saved_bytes: int
    flops: int
    needs: Plan = field(default=Plan(), repr=False)
    """What switching it on adds to a plan."""
    owns: Plan = field(default=Plan(), repr=False)
    """What switching it off takes out."""


@dataclass(frozen=True)
class Pattern:
    id: str
    occurrences: tuple[Occurrence, ...]
    strategy: int = 1
    stated_bytes: int | None = None


@dataclass(frozen=True)
class Point:
    """A plan and its price."""

    peak_bytes: int
    extra_flops: int
    plan: Plan = field(default=Plan(), repr=False)


@dataclass(frozen=True)
class Checkpointing:
    """The predicted price of the framework's own checkpointing of some layers."""

    layers: tuple[str, ...]
    peak_bytes: int
    extra_flops: int


@dataclass(frozen=True)
class Curve:
    """The most that is held at each step. Repeats count towards the step that they serve."""

    held: Sequence[int]
    nodes: Sequence[str]
    backward_from: int


@dataclass(frozen=True)
class Cluster:
    """A pattern that a runtime's own memory optimizer offers to recompute."""

    id: str
    strategy: int
    count: int
    stated_bytes: int | None
    formula: str
    saved_bytes: int = 0
    """How much less the graph that it builds keeps for the backward pass."""
    flops: int = 0


@dataclass(frozen=True)
class KeyedPlan:
    """A plan in the terms of the user's own model."""

    modules: Mapping[str, str]
    """module → the keys of the results that are dropped there"""
    blocks: Sequence[str]
    """The modules that torch.compile takes as regions of the plan."""
    precision: str | None


@dataclass(frozen=True)
class CodeTrial:
    """One training step after some code has changed the model, against one without it."""

    error: float = 0.0
    """The largest in any gradient."""
    fault: str = ""
    """What went wrong, if the step failed or its gradients differ."""
    skipped: str = ""
    """Why it could not run."""
    buffers: Sequence[str] = ()
    """Those that end up different."""


@dataclass(frozen=True)
class Loop:
    """What a training loop does around its steps."""

    optimizer: Any = "adam"
    """A name, or a function from the trained parameters to an optimizer."""
    accumulate: int = 1
    margin: int | str | None = None
    """What to leave free on the card. None: a rule of thumb with `plan_for`, else nothing."""


@dataclass(frozen=True)
class OptimizerStep:
    name: str
    state_bytes: int
    temporary: tuple[int, ...] = ()
    """What it holds beyond its state, over the time of one step. Empty if that is not known."""
    caveats: tuple[str, ...] = ()


class Planner(Protocol):
    @property
    def strategies(self) -> Sequence[int]:
        """The strategies that a configuration may name; they are the levels too."""

    @property
    def patterns(self) -> Sequence[Pattern]: ...

    @property
    def can_pick(self) -> bool:
        """Whether single occurrences can be chosen."""

    @property
    def is_quick(self) -> bool:
        """Whether `peak_change` and `frontier` answer without running the model."""

    @property
    def formulas(self) -> Mapping[str, str]:
        """The bytes of forward values in terms of the input sizes, where those are known."""

    def formula(self, pattern: Pattern) -> str: ...

    def settled(self, plan: Plan) -> Plan:
        """Without what has no effect."""

    def price(self, plan: Plan) -> Point: ...
    def peak_change(self, plan: Plan, pattern: Pattern) -> int: ...
    def curve(self, plan: Plan) -> Curve: ...
    def level(self, level: int) -> Plan: ...

    def clusters(self, within_layers: bool) -> Sequence[Cluster] | None:
        """The runtime's offers that this plans with, or None for our own search."""

    def built_plans(self) -> Sequence[Plan]:
        """Those whose graphs prices have been read from."""

    def frontier(self) -> Sequence[Point]:
        """Plans of which none is better than another in both respects, cheapest first."""

    def fit(self, budget: int) -> Point:
        """The cheapest plan that was found to fit or, if none does, the lowest peak."""

    def accumulating(self) -> "Planner | None":
        """For a step that frees each gradient as soon as it has been added to an earlier one.
        None where they are all handed over at the end."""

    def checkpointing(self, peak: int = 0) -> Checkpointing | None:
        """Of the fewest first layers that reach `peak`, else of all. None without layers."""
