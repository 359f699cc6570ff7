"""What the search chooses among, and what it asks about each choice."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class LayerGroup:
    """A node, or several `parts` that are first tried together."""

    name: str
    kind: str
    gain: float
    """Its share of what the precision is expected to save."""
    is_product: bool = True
    parts: tuple["LayerGroup", ...] = field(default=(), compare=False)

    @property
    def nodes(self) -> list[str]:
        return [part.name for part in self.parts or (self,)]


@dataclass(frozen=True)
class Choice:
    variant: int
    kept: frozenset[LayerGroup] = frozenset()


@dataclass(frozen=True)
class RelativeTime:
    ratio: float
    """To the model in float32."""
    noise: float

    def beats(self, other: "RelativeTime") -> bool:
        return self.ratio < other.ratio * (1 - max(self.noise, other.noise))

    @property
    def is_faster(self) -> bool:
        return self.beats(RelativeTime(1.0, 0.0))


class Measurements(Protocol):
    def groups(self, variant: int) -> Sequence[LayerGroup]:
        """Empty if the variant cannot be had."""

    def errors(
        self, choice: Choice, samples: Sequence[int]
    ) -> Generator[tuple[float, float], None, None]:
        """For each sample, its error by the metric and its relative error. Never NaN."""

    def times(self, choices: Sequence[Choice]) -> Sequence[RelativeTime]:
        """Infinite for a plan that does not run."""

    def confirm(self, choice: Choice) -> float:
        """The largest error of the model that the real quantizer makes."""

    def announce(self, step: str) -> None: ...


def main_groups(groups: Sequence[LayerGroup]) -> list[LayerGroup]:
    """The products, if there are any."""
    return [group for group in groups if group.is_product] or list(groups)


def harms_of(
    alone: dict[LayerGroup, list[tuple[float, float]]],
    together: list[tuple[float, float]],
    figure: int,
) -> dict[LayerGroup, float]:
    """That figure of each pair, to the power at which the groups' come nearest to adding up."""

    def total(pairs: list[tuple[float, float]], power: int) -> float:
        return sum(min(max(pair[figure], 0.0), 1e9) ** power for pair in pairs)

    def misfit(power: int) -> float:
        parts = sum(total(pairs, power) for pairs in alone.values())
        return abs(math.log((parts + 1e-30) / (total(together, power) + 1e-30))) / power

    power = min((2, 1), key=misfit)
    return {group: total(pairs, power) for group, pairs in alone.items()}
