"""All that a device holds while it trains."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gdebug.tables import format_bytes

PARTS = ("weights", "optimizer state", "gradients", "inputs", "activations", "temporaries")


@dataclass(frozen=True)
class IterationCurve:
    """The bytes held over the last micro-batch of an iteration, and then the optimizer's step."""

    parts: Mapping[str, Sequence[int]]
    """By `PARTS`. On a rank, the weights include those that are gathered."""
    nodes: Sequence[str]
    """Of the steps before the optimizer's."""
    backward_from: int


@dataclass(frozen=True, repr=False)
class Footprint:
    """One iteration on one card. With `world_size`, all sizes are those of one rank."""

    optimizer: str
    weight_bytes: int
    input_bytes: int
    gradient_bytes: int
    """Of all of them. They appear during the backward pass, so the peak may have fewer."""
    optimizer_bytes: int
    peak_bytes: int
    """Of a step alone, as in `session.memory()`."""
    total_bytes: int
    """The most that is allocated at once."""
    accumulate: int
    at_peak: Mapping[str, int]
    """What makes up `total_bytes`."""
    peak_at: str
    reserve_bytes: int
    """With `plan_for`: what the allocator is taken to hold beyond the total."""
    context_bytes: int
    margin_bytes: int
    """What a card needs beyond `total_bytes`: those two or, in their place, the given `margin`."""
    notes: Sequence[str]
    """What it assumes, and what recompute cannot help with."""
    curve: IterationCurve = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """As plain data, without the curve."""
        own = {name: item for name, item in vars(self).items() if name != "curve"}
        return own | {"at_peak": dict(self.at_peak), "notes": list(self.notes)}

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.at_peak.items())
        steps = f" and {self.accumulate} micro-batches" * (self.accumulate > 1)
        made_of = (
            f": the allocator's reserve {format_bytes(self.reserve_bytes)} and the context "
            f"{format_bytes(self.context_bytes)}"
        )
        margin = (
            f"Margin {format_bytes(self.margin_bytes)}"
            f"{made_of if self.context_bytes else ', as given'}. "
            f"So the card needs {format_bytes(self.total_bytes + self.margin_bytes)}."
        )
        total = f"In all {format_bytes(self.total_bytes)} with {self.optimizer}{steps}"
        lines = [f"{total}, in {self.peak_at}: {parts}.", *[margin] * bool(self.margin_bytes)]
        return "\n".join([*lines, *self.notes])
