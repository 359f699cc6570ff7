"""The documents of the Recompute panel."""

from typing import NotRequired, TypedDict

from gdebug.ui.protocol.names import Name


class OccurrenceDoc(TypedDict):
    name: Name
    node: Name | None
    scope: Name
    saved_bytes: int
    flops: int
    enabled: bool


class OptionDoc(TypedDict):
    id: Name
    strategy: int
    count: int
    chosen: int
    saved_bytes: int
    stated_bytes: int | None
    """What the runtime's own memory optimizer says that it saves."""
    formula: NotRequired[str]
    """Here if it is the runtime's own. Ours takes another look at the model, and comes later."""
    flops: int
    peak_change: int | None
    """None until a runtime's options have been run."""
    occurrences: list[OccurrenceDoc]


class CurveDoc(TypedDict):
    held: list[int]
    nodes: list[Name]
    backward_from: int


class IterationDoc(TypedDict):
    parts: dict[Name, list[int]]
    """The bytes of each kind at each step: first those of `nodes`, then the optimizer's."""
    nodes: list[Name]
    backward_from: int


class FootprintDoc(TypedDict):
    optimizer: Name
    accumulate: int
    total_bytes: int
    at_peak: dict[Name, int]
    peak_at: str
    reserve_bytes: int
    context_bytes: int
    margin_bytes: int
    """Those two or, with both 0, the user's own."""
    notes: list[str]


class RecomputeDoc(TypedDict):
    options: list[OptionDoc]
    level: int
    levels: list[int]
    canPick: bool
    config: str
    isPlanned: bool
    peak_bytes: int
    unplanned_peak_bytes: int
    extra_flops: int
    step_flops: int
    footprint: FootprintDoc
    iteration: IterationDoc
    optimizers: list[Name]
    sizes: dict[Name, int]
    """Of the axes that have been named."""
    curve: CurveDoc
    baseline: CurveDoc
    """With nothing recomputed."""
    code: dict[Name, str]
    """What takes the plan out of the notebook, by title."""


class PriceDoc(TypedDict):
    peak_bytes: int
    extra_flops: int


class FrontierDoc(TypedDict):
    points: list[PriceDoc]
    checkpointing: PriceDoc | None
    formulas: dict[Name, str]
    """By option id."""
