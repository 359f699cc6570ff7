"""The largest size along an axis at which an iteration fits a card.

Each probe records the step at one size. Memory is nearly linear in the size, so the secant method
needs few. A search for plans is the dearest part, so a probe first tries the last plan that one
found; only a size at which that does not fit gets a search of its own.

A model may take only every nth size, as with patches. Where it refuses one, that stride is found,
and the search is made again over those sizes.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from gdebug.backend.capabilities import require
from gdebug.backend.planner import Plan
from gdebug.errors import InputError, ModelError, UsageError, printable
from gdebug.progress import report
from gdebug.recompute.cards.footprint import Footprint
from gdebug.recompute.cards.iteration import Iteration
from gdebug.tables import format_bytes

_MOST_GROWTH = 16
_USUAL_PROBES = 7
_USUAL_STRIDES = (2, 4, 8, 16)
"""Tried beside the divisors of the example's size, for sizes such as 4n + 1 frames."""


class Largest(int):
    """A size that fits, where the next has no plan that does."""

    axis: str
    card_bytes: int
    without_recompute: int
    """The largest that fits with no plan; 0 if none does."""
    footprint: Footprint
    stride: int
    """From one size that the model takes to the next."""
    limit: str
    """Why the model does not take the next size, if it is not memory that ends the search."""
    probes: int
    inputs: str
    """The first of them at that size, which shows the axis that has grown."""

    @classmethod
    def of(cls, size: int, **facts: object) -> Self:
        vars(found := cls(size)).update(facts)
        return found

    __str__ = int.__repr__

    @property
    def headline(self) -> str:
        """The answer in a sentence or two."""
        plain = self.without_recompute or "none"
        card = format_bytes(self.card_bytes)
        text = (
            f"In {card}, the largest {self.axis} that fits is {self}; without recompute, {plain}."
        )
        text += f" The input is then {self.inputs}." * bool(self.inputs)
        if self.stride > 1:
            text += f" The model takes sizes in steps of {self.stride}."
        if self.limit:
            text += (
                f" It is not memory that ends the search: the model does not take "
                f"{self + self.stride}, though it may take a larger one. {self.limit}"
            )
        return text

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
    near = sorted((s for s in costs if math.isfinite(costs[s])), key=lambda s: abs(costs[s] - room))
    above = [size for size in near if costs[size] > room]
    near = above if len(above) > 1 else near
    if len(near) < 2:
        return max(near[0] * room / costs[near[0]], 1) if near else 0
    slope = (costs[near[0]] - costs[near[1]]) / (near[0] - near[1])
    return max(near[0] + (room - costs[near[0]]) / slope, 1) if slope > 0 else 0


class _Probes:
    """Totals by size. One that the model refuses is too large (inf) or, below the example's, too
    small (-inf)."""

    def __init__(self, first: Iteration, axis: str, example: int, card: int) -> None:
        self._first, self._axis, self._example = first, axis, example
        self._card, self.room = card, first.room(card)
        self._plain: dict[int, float] = {}
        self._planned: dict[int, float] = {}
        self.failures: dict[int, str] = {}
        self._keys: set[tuple[str, str]] | None = None
        """Of the plan that the last search found. Unlike names, they hold for any size."""
        self.fitting: tuple[int, Iteration, Plan] | None = None
        self.nearest: tuple[int, Iteration, Plan] | None = None
        """The smallest that does not fit."""
        self._recent: dict[int, Iteration] = {}

    def __len__(self) -> int:
        return len(self._plain)

    def _at(self, size: int) -> Iteration | None:
        if size in self._recent or size in self.failures:
            return self._recent.get(size)
        bar = "■" * len(self) + "□" * max(_USUAL_PROBES - len(self), 1)
        report(f"Fitting {format_bytes(self._card)} {bar} {self._axis} {size:,}")
        try:
            found = Iteration(self._first.step.resized(self._axis, size), self._first.loop)
        except (ModelError, InputError) as error:
            if size == self._example:
                raise
            self._plain[size] = self._planned[size] = math.copysign(math.inf, size - self._example)
            self.failures[size] = str(error)
            return None
        self._recent = dict([*self._recent.items(), (size, found)][-3:])
        self._plain[size] = found.total(Plan())
        return found

    def _without_plan(self, size: int) -> float:
        if size not in self._plain:
            self._at(size)
        return self._plain[size]

    def _with_plan(self, size: int) -> float:
        if size in self._planned or (iteration := self._at(size)) is None:
            return self._planned[size]
        training = iteration.step.under(Plan()).training
        assert training is not None
        plan = Plan(name for name, key in training.keys.items() if key in (self._keys or ()))
        if self._keys is None or iteration.total(plan) > self.room:
            plan = min(iteration.fit(0), plan, key=iteration.total)
            self._keys = {training.keys[name] for name in plan}
        self._planned[size] = total = iteration.total(plan)
        if total <= self.room and (self.fitting is None or size > self.fitting[0]):
            self.fitting = size, iteration, plan
        elif total > self.room and (self.nearest is None or size < self.nearest[0]):
            self.nearest = size, iteration, plan
        return total

    def search(self, stride: int) -> int:
        """Over every nth size. It gives the largest that fits with no plan, and sets `fitting`."""
        before = (self._example - 1) % stride + 1 - stride

        def last(cost: Callable[[int], float], sizes: Iterable[int]) -> int:
            places = (divmod(size - before, stride) for size in sizes if size > 0)
            known = {at: cost(before + at * stride) for at, rest in places if not rest}
            at = largest_within(self.room, lambda at: cost(before + at * stride), known)
            return before + at * stride

        plain = last(self._without_plan, [self._example])
        last(self._with_plan, [plain, plain + stride, *self._planned])
        return max((n for n, total in self._plain.items() if 0 <= total <= self.room), default=0)

    def stride(self) -> int:
        """The least step from the example's size to another that the model takes, else 1."""
        size = self._example
        common = math.gcd(*(n - size for n in self._plain if n not in self.failures))
        divisors = (n for n in range(1, size + 1) if not size % n)
        for stride in sorted(n for n in {*divisors, *_USUAL_STRIDES} if not common % n):
            near = (n for n in (size + stride, size - stride) if n > 0)
            if stride == common or any(math.isfinite(self._without_plan(n)) for n in near):
                return stride
        return common or 1


def largest(first: Iteration, axis: str, card: int) -> tuple[Largest, Iteration, Plan]:
    """For a card of so many bytes. With it come the iteration at that size, and its plan."""
    if not isinstance(axis, str):
        raise UsageError(f'largest takes the name of an axis, such as "batch", not {axis!r}.')
    example = max(require(first.step.can.size_of)(first.step.config, axis), 1)
    probes = _Probes(first, axis, example, card)
    plain = probes.search(stride := 1)
    if probes.failures and (stride := probes.stride()) > 1:
        plain = probes.search(stride)
    if probes.fitting is None:
        assert probes.nearest is not None
        size, iteration, plan = probes.nearest
        least = ", the least that the model takes" * (size > 1)
        raise iteration.refusal(plan, card, f", even with a {axis} of {size}{least}")
    best, iteration, plan = probes.fitting
    report(f"Finding the cheapest plan for a {axis} of {best:,}")
    plan = cheap if iteration.total(cheap := iteration.fit(probes.room)) <= probes.room else plan
    graph = iteration.step.under(Plan())
    shapes = (f"{name} {list(graph.values[name].sizes or ())}" for name in graph.inputs[:1])
    facts = {
        "inputs": printable("".join(shapes)),
        "axis": axis,
        "card_bytes": card,
        "without_recompute": plain,
        "footprint": iteration.footprint(plan),
        "stride": stride,
        "limit": probes.failures.get(best + stride, ""),
        "probes": len(probes),
    }
    return Largest.of(best, **facts), iteration, plan
