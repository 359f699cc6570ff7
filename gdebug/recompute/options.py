"""The options that a plan is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gdebug.backend.planner import Occurrence, Pattern
from gdebug.recompute.step import PlannedStep


@dataclass(frozen=True, eq=False)
class RecomputeOption:
    """The activations that one pattern of ops makes. Figures are for all its occurrences."""

    id: str
    count: int
    saved_bytes: int
    """How much less is kept for the backward pass."""
    flops: int
    strategy: int
    occurrences: tuple[Occurrence, ...] = field(repr=False)
    _pattern: Pattern = field(repr=False)
    _step: Callable[[], PlannedStep] = field(repr=False)

    @property
    def chosen(self) -> int:
        """How many of its occurrences are recomputed."""
        plan = self._step().plan
        return sum(occurrence.name in plan for occurrence in self.occurrences)

    @property
    def enabled(self) -> bool:
        """Whether any of its occurrences is recomputed."""
        return self.chosen > 0

    @property
    def formula(self) -> str:
        """The bytes saved in terms of the input sizes: `batch × seq × 12288`."""
        return self._step().planner.formula(self._pattern)

    @property
    def peak_change(self) -> int:
        """The peak with it on less the peak with it off. For torch the rest of the plan stays as
        it is; for ONNX Runtime it is judged alone."""
        step = self._step()
        return step.planner.peak_change(step.plan, self._pattern)

    @property
    def stated_bytes(self) -> int | None:
        """The saving that ONNX Runtime's memory optimizer itself states; `formula` is its too."""
        return self._pattern.stated_bytes


def options_of(step: Callable[[], PlannedStep]) -> Iterator[RecomputeOption]:
    """`step` gives the present one, so an option follows changes of the plan."""
    for pattern in step().planner.patterns:
        found = pattern.occurrences
        saved, flops = sum(o.saved_bytes for o in found), sum(o.flops for o in found)
        yield RecomputeOption(
            pattern.id, len(found), saved, flops, pattern.strategy, found, pattern, step
        )


def config_text(step: PlannedStep) -> str:
    """The chosen options, as `id:strategy:count,…`."""
    return ",".join(
        f"{option.id}:{option.strategy}:{-1 if chosen == option.count else chosen}"
        for option in options_of(lambda: step)
        if (chosen := option.chosen)
    )
