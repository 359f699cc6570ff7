"""The largest size along an axis at which an iteration fits a card.

Each probe records the step at one size. Memory is nearly linear in the size, so the secant method
needs few. A search for plans is the dearest part, so a probe first tries the last plan that one
found; only a size at which that does not fit gets a search of its own.
"""

import math
from collections.abc import Callable, Mapping
from typing import Self

from gdebug.backend.capabilities import require
from gdebug.backend.planner import Loop, Plan
from gdebug.errors import InputError, ModelError, UsageError
from gdebug.progress import report
from gdebug.recompute.footprint import Footprint
from gdebug.recompute.iteration import Iteration
from gdebug.recompute.step import PlannedStep
from gdebug.tables import format_bytes

_MOST_GROWTH = 16
_USUAL_PROBES = 7


class Largest(int):
    """A size that fits, where the next has no plan that does."""

    axis: str
    without_recompute: int
    """The largest that fits with no plan; 0 if none does."""
    footprint: Footprint
    limit: str
    """Why the model does not take the next size, if it is not memory that ends the search."""
    probes: int

    @classmethod
    def of(cls, size: int, **facts: object) -> Self:
        vars(found := cls(size)).update(facts)
        return found

    __str__ = int.__repr__

    @property
    def headline(self) -> str:
        """The answer in a sentence or two."""
        plain = self.without_recompute or "none"
        limit = f" The model does not take {self + 1}. {self.limit}" * bool(self.limit)
        return f"The largest {self.axis} that fits is {self}; without recompute, {plain}.{limit}"

    def __repr__(self) -> str:
        return f"{self.headline}\n{self.footprint}"


def largest_within(room: int, cost: Callable[[int], float], known: Mapping[int, float]) -> int:
    """The last size whose cost is at most `room`, or 0. The cost does not fall with the size."""
    costs, widths = dict(known), list[float]()
    while True:
        high = min((size for size in costs if costs[size] > room), default=math.inf)
        low = max((size for size in costs if size < high), default=0)
        if high == low + 1:
            return low
        widths.append(high - low)
        guess = _secant(room, costs)
        is_slow = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        if high == math.inf:
            guess = min(_MOST_GROWTH * low, guess if guess > 0 and not is_slow else math.inf)
        elif is_slow or not 0 < guess <= high:
            guess = (low + high) / 2 if low else 1
        size = int(min(max(guess, low + 1), high - 1))
        costs[size] = cost(size)


def _secant(room: int, costs: Mapping[int, float]) -> float:
    """Through the two costs that are nearest to `room`; 0 if they tell nothing. Those above it
    come first, since small sizes can all have the peak of the optimizer's step."""
    near = sorted((s for s in costs if costs[s] < math.inf), key=lambda s: abs(costs[s] - room))
    above = [size for size in near if costs[size] > room]
    near = above if len(above) > 1 else near
    if len(near) < 2:
        return max(near[0] * room / costs[near[0]], 1) if near else 0
    slope = (costs[near[0]] - costs[near[1]]) / (near[0] - near[1])
    return max(near[0] + (room - costs[near[0]]) / slope, 1) if slope > 0 else 0


class _Probes:
    def __init__(self, first: Iteration, axis: str, size: int, room: int) -> None:
        self._first, self._axis, self._size, self._room = first, axis, size, room
        self.plain: dict[int, float] = {}
        self.failures: dict[int, str] = {}
        self._keys: set[tuple[str, str]] | None = None
        """Of the plan that the last search found. Unlike names, they hold for any size."""
        self.fitting: tuple[int, Iteration, Plan] | None = None
        self.nearest: tuple[Iteration, Plan] | None = None
        self._recent: dict[int, Iteration] = {}

    def at(self, size: int) -> Iteration | None:
        if size in self._recent or size in self.failures:
            return self._recent.get(size)
        done = len(self.plain)
        bar = "■" * done + "□" * max(_USUAL_PROBES - done, 1)
        report(f"Fitting {format_bytes(self._room)} {bar} {self._axis} {size:,}")
        try:
            found = Iteration(self._first.step.resized(self._axis, size), self._first.loop)
        except (ModelError, InputError) as error:
            if size <= self._size:
                raise
            self.plain[size], self.failures[size] = math.inf, str(error)
            return None
        self._recent = dict([*self._recent.items(), (size, found)][-3:])
        self.plain[size] = found.total(Plan())
        return found

    def without_plan(self, size: int) -> float:
        self.at(size)
        return self.plain[size]

    def with_plan(self, size: int) -> float:
        if (iteration := self.at(size)) is None:
            return math.inf
        training = iteration.step.under(Plan()).training
        assert training is not None
        plan = Plan(name for name, key in training.keys.items() if key in (self._keys or ()))
        if self._keys is None or iteration.total(plan) > self._room:
            plan = min(iteration.fit(0), plan, key=iteration.total)
            self._keys = {training.keys[name] for name in plan}
        if (total := iteration.total(plan)) > self._room:
            self.nearest = iteration, plan
        elif self.fitting is None or size > self.fitting[0]:
            self.fitting = size, iteration, plan
        return total


def largest(
    step: PlannedStep, axis: str, loop: Loop, total: int | str, margin: int | str | None
) -> tuple[Largest, Iteration, Plan]:
    if not isinstance(axis, str):
        raise UsageError(f'largest takes the name of an axis, such as "batch", not {axis!r}.')
    size, first = max(require(step.can.size_of)(step.config, axis), 1), Iteration(step, loop)
    probes = _Probes(first, axis, size, room := first.room(total, margin))
    plain = largest_within(room, probes.without_plan, {size: probes.without_plan(size)})
    failed = dict.fromkeys(probes.failures, math.inf)
    starts = [n for n in (plain, plain + 1) if n]
    best = largest_within(room, probes.with_plan, failed | {n: probes.with_plan(n) for n in starts})
    if probes.fitting is None:
        assert probes.nearest is not None
        iteration, plan = probes.nearest
        raise iteration.refusal(plan, total, margin, f", even with a {axis} of 1")
    _, iteration, plan = probes.fitting
    report(f"Finding the cheapest plan for a {axis} of {best:,}")
    plan = cheap if iteration.total(cheap := iteration.fit(room)) <= room else plan
    facts = {
        "axis": axis,
        "without_recompute": plain,
        "footprint": iteration.footprint(plan),
        "limit": probes.failures.get(best + 1, ""),
        "probes": len(probes.plain),
    }
    return Largest.of(best, **facts), iteration, plan
