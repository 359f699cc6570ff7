"""The search for the layers to keep in float32. Plain data in and out.

Errors do not add up, so a plan counts only once it has been run on every sample. The effect of
each layer alone orders the layers, bisection finds a first plan along that order, and local search
then drops, swaps and splits layers.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice

from gdebug.tuning.choices import (
    Choice,
    LayerGroup,
    Measurements,
    RelativeTime,
    harms_of,
    main_groups,
)

_REFINEMENTS = 40
_HARDEST, _SPREAD = 3, 2
"""The samples on which a layer's effect is measured."""
_FOLLOWED_VARIANTS, _SWAPS, _CURVE_POINTS, _MOST_TIMED, _CONFIRMATIONS = 2, 8, 8, 16, 4


class Search:
    """What it has found stays in it, so `conclude` also follows an `explore` that was cut short."""

    def __init__(
        self, lab: Measurements, variants: int, samples: int, limit: float, for_speed: bool = True
    ) -> None:
        """Unless it is `for_speed`, a plan that is far slower than float32 is still of use."""
        self._for_speed = for_speed
        self._lab, self._variants, self._limit = lab, variants, limit
        self._bound = limit
        """The limit, less what the real quantizer has turned out to add."""
        self._hardest_first = list(range(samples))
        self._measured: dict[Choice, dict[int, tuple[float, float]]] = {}
        self._groups: dict[int, Sequence[LayerGroup]] = {}
        self._orders: dict[int, list[LayerGroup]] = {}
        self._slow: dict[int, frozenset[LayerGroup]] = {}
        self._harms: dict[int, dict[LayerGroup, float]] = {}
        self.errors: dict[Choice, float] = {}
        """Of the plans that ran on every sample: the largest."""
        self.effects: dict[int, dict[LayerGroup, float]] = {}
        """By variant: the largest error with only that group out of float32."""
        self.ranked_by_relative: set[int] = set()
        """The variants whose effects are relative errors, whatever the metric."""
        self.times: dict[Choice, RelativeTime] = {}

    @property
    def trials(self) -> int:
        return len(self._measured)

    def _run(self, choice: Choice, samples: Iterable[int], above: float = math.inf) -> float:
        """The largest error, or the first one above a bound."""
        known = self._measured.setdefault(choice, {})
        samples = list(samples)
        if waiting := [at for at in samples if at not in known]:
            if any(error > above for error, _ in known.values()):
                return max(error for error, _ in known.values())
            with closing(self._lab.errors(choice, waiting)) as errors:
                for at, pair in zip(waiting, errors, strict=True):
                    known[at] = pair
                    if pair[0] > above:
                        self._hardest_first.sort(key=lambda other: other != at)
                        return pair[0]
        if len(known) == len(self._hardest_first):
            self.errors.setdefault(choice, max(error for error, _ in known.values()))
        return max(known[at][0] for at in samples)

    def _fits(self, choice: Choice) -> bool:
        if not self._is_lowered(choice):
            return False
        self._run(choice, self._hardest_first, self._bound)
        return self.errors.get(choice, math.inf) <= self._bound

    def _is_lowered(self, choice: Choice) -> bool:
        """A model whose products are all in float32 meets any limit, and is no answer."""
        kept = {name for group in choice.kept for name in group.nodes}
        singles = [part for g in self._groups[choice.variant] for part in g.parts or (g,)]
        return any(single.name not in kept for single in main_groups(singles))

    def gain(self, choice: Choice) -> float:
        whole = sum(group.gain for group in self._groups[choice.variant])
        return round(whole - sum(group.gain for group in choice.kept), 9)

    def explore(self) -> None:
        for variant in range(self._variants):
            self._lab.announce(f"setting {variant + 1} of {self._variants}")
            if groups := self._lab.groups(variant):
                self._groups[variant] = groups
                self._run(Choice(variant), self._hardest_first)
        self._time([Choice(variant) for variant in self._groups])
        for count, variant in enumerate(self._promising()):
            if count and self._fits(Choice(variant)):
                continue
            self._drop_slow_kinds(variant)
            self._rank(variant)
            self._descend(variant)
        ranked = [choice for choice in self._fitting() if choice.variant in self._orders]
        if best := max(ranked, key=self.gain, default=None) or self.nearest():
            self._trace_curve(best.variant)
        self._time(self._worth_timing(_MOST_TIMED), again=True)

    def _promising(self) -> list[int]:
        """The most accurate variant that is faster than float32, and the fastest."""

        def mean_error(choice: Choice) -> float:
            return sum(min(sum(pair), 1e9) for pair in self._measured[choice].values())

        starts = sorted(map(Choice, self._groups), key=mean_error)
        faster = [choice for choice in starts if self.times[choice].is_faster]
        chosen = (faster or starts)[:1]
        fastest = sorted(faster, key=lambda choice: self.times[choice].ratio)[:1]
        chosen += [c for c in fastest if self.times[c].ratio < 0.93 * self.times[chosen[0]].ratio]
        chosen += starts[:1]
        return [choice.variant for choice in dict.fromkeys(chosen)][:_FOLLOWED_VARIANTS]

    def _drop_slow_kinds(self, variant: int) -> None:
        """Such as ConvInteger, which is slower than Conv."""
        self._lab.announce("timing each kind of op")
        products = main_groups(self._groups[variant])
        kinds = [
            Choice(variant, frozenset(group for group in products if group.kind == kind))
            for kind in dict.fromkeys(group.kind for group in products)
        ]
        slow: frozenset[LayerGroup] = frozenset()
        if 1 < len(kinds) <= _CURVE_POINTS:
            whole, *times = self._lab.times([Choice(variant), *kinds])
            for choice, time in zip(kinds, times, strict=True):
                wider = Choice(variant, slow | choice.kept)
                is_gross = self._for_speed and 1.5 * time.ratio < whole.ratio
                if (time.is_faster or is_gross) and time.beats(whole) and self._is_lowered(wider):
                    slow = wider.kept
        self._slow[variant] = slow

    def _rank(self, variant: int) -> None:
        whole, groups = self._measured[Choice(variant)], self._groups[variant]
        self._hardest_first.sort(key=whole.__getitem__, reverse=True)
        rest = self._hardest_first[_HARDEST:]
        probes = self._hardest_first[:_HARDEST] + rest[:: -max(1, len(rest) // _SPREAD)][:_SPREAD]
        alone, effects = {}, self.effects.setdefault(variant, {})
        for count, group in enumerate(groups, 1):
            self._lab.announce(f"the effect of layer {count} of {len(groups)}")
            choice = Choice(variant, frozenset(groups) - {group})
            effects[group] = self._run(choice, probes)
            alone[group] = [self._measured[choice][at] for at in probes]
        distinct = {round(sum(pair[0] for pair in pairs), 12) for pairs in alone.values()}
        figure = 0 if len(distinct) > 0.75 * len(alone) else 1
        if figure:  # the metric is too coarse to tell the groups apart, as top-1 is
            effects |= {group: max(pair[1] for pair in pairs) for group, pairs in alone.items()}
            self.ranked_by_relative.add(variant)
        self._harms[variant] = harms = harms_of(alone, [whole[at] for at in probes], figure)
        free = [group for group in groups if group not in self._slow[variant]]
        last = min(main_groups(free), key=lambda group: (effects[group], harms[group]))
        order = sorted(free, key=lambda group: -harms[group] / group.gain)
        self._orders[variant] = [*(group for group in order if group != last), last]

    def _prefix(self, variant: int, count: int) -> Choice:
        return Choice(variant, self._slow[variant].union(self._orders[variant][:count]))

    def _descend(self, variant: int) -> None:
        self._lab.announce("choosing layers")
        low, high = -1, len(self._orders[variant]) - 1
        if self._fits(self._prefix(variant, 0)):
            return
        while high - low > 1:
            middle = (low + high) // 2
            fits = self._fits(self._prefix(variant, middle))
            low, high = (low, middle) if fits else (middle, high)
        best = self._prefix(variant, high)
        if not self._fits(best):
            self._run(best, self._hardest_first)  # to tell how near it came
            return
        best = self._pruned(best)
        for group in sorted(best.kept - self._slow[variant], key=self._by_gain)[:_SWAPS]:
            if group in best.kept and (other := self._swapped(best, group)) and self._fits(other):
                best = self._pruned(other)
        self._refine(best)

    def _refine(self, best: Choice) -> None:
        """Within the groups that stay, free the products, and then ever shorter runs of nodes."""
        split = [
            group for group in self._orders[best.variant] if group in best.kept and group.parts
        ]
        parts = [part for group in split for part in group.parts]
        kept = best.kept.difference(split).union(parts)
        products = [part for part in parts if part.is_product]
        runs = [products, [part for part in parts if not part.is_product]]
        for run in islice(runs, _REFINEMENTS):  # it grows
            if run and self._fits(Choice(best.variant, kept.difference(run))):
                kept = kept.difference(run)
            elif run[1:]:
                runs += [run[: len(run) // 2], run[len(run) // 2 :]]

    @staticmethod
    def _by_gain(group: LayerGroup) -> tuple[float, str]:
        return -group.gain, group.name

    def _pruned(self, best: Choice) -> Choice:
        for group in reversed(self._orders[best.variant]):
            fewer = Choice(best.variant, best.kept - {group})
            if group in best.kept and self._fits(fewer):
                best = fewer
        return best

    def _swapped(self, best: Choice, costly: LayerGroup) -> Choice | None:
        """With cheaper groups in float32 in its place, if they may make up for it."""
        harms, cheaper, spent = self._harms[best.variant], [], 0.0
        for group in self._orders[best.variant]:
            if group not in best.kept and spent + group.gain < 0.9 * costly.gain:
                cheaper.append(group)
                spent += group.gain
        if not cheaper or sum(harms[group] for group in cheaper) < harms[costly] / 4:
            return None
        return Choice(best.variant, best.kept.union(cheaper) - {costly})

    def _trace_curve(self, variant: int) -> None:
        self._lab.announce("tracing the frontier")
        if most := len(self._orders.get(variant, [None])) - 1:
            steps = range(_CURVE_POINTS)
            for count in {0, *(round(most ** (at / (_CURVE_POINTS - 1))) for at in steps)}:
                self._run(self._prefix(variant, count), self._hardest_first)

    def _finished(self) -> list[Choice]:
        return [choice for choice in self.errors if self._is_lowered(choice)]

    def _worth_timing(self, most: int) -> list[Choice]:
        """Each variant's best plan within the limit, and an even choice of the others that no plan
        of their variant betters in both error and expected gain."""
        best, others = [], []
        for variant in self._groups:
            own = [choice for choice in self._finished() if choice.variant == variant]
            own.sort(key=lambda choice: (-self.gain(choice), self.errors[choice]))
            fitting = [choice for choice in own if self.errors[choice] <= self._bound]
            slow = self._slow.get(variant, frozenset())
            best += fitting[:1] + [choice for choice in fitting if slow <= choice.kept][:1]
            least = math.inf
            for choice in own:
                others += [choice] * (self.errors[choice] < least and choice not in best)
                least = min(least, self.errors[choice])
        others.sort(key=self.errors.__getitem__)
        room = max(most - len(set(best)), 1)
        places = {round(at * (len(others) - 1) / max(room - 1, 1)) for at in range(room)}
        return [*dict.fromkeys(best), *(c for at, c in enumerate(others) if at in places)]

    def _time(self, choices: Sequence[Choice], again: bool = False) -> None:
        if waiting := [choice for choice in choices if again or choice not in self.times]:
            self._lab.announce(f"timing {len(waiting)} plans")
            self.times.update(zip(waiting, self._lab.times(waiting), strict=True))
            self.errors |= {c: math.inf for c in waiting if self.times[c].ratio == math.inf}

    def hardest(self, choice: Choice) -> int:
        """The sample with its largest error."""
        return max(self._measured[choice], key=self._measured[choice].__getitem__)

    def nearest(self) -> Choice | None:
        return min(self._finished(), key=self.errors.__getitem__, default=None)

    def _fitting(self) -> list[Choice]:
        return [choice for choice in self._finished() if self.errors[choice] <= self._bound]

    def _preferred(self) -> Choice | None:
        """The fastest within the limit. Where the clock cannot tell, the one that lowers most."""

        def unbeaten(choices: list[Choice]) -> list[Choice]:
            times = [self.times[choice] for choice in choices]
            return [c for c in choices if not any(time.beats(self.times[c]) for time in times)]

        if not (pool := [choice for choice in self._fitting() if choice in self.times]):
            return None
        if any(self._slow.values()) or any(self.times[choice].is_faster for choice in pool):
            pool = unbeaten(pool)
        most = max(map(self.gain, pool))
        return min(unbeaten([c for c in pool if self.gain(c) == most]), key=self.errors.__getitem__)

    def conclude(self, may_search: bool = True) -> Choice | None:
        """The plan that still meets the limit when the real quantizer makes it."""
        for left in reversed(range(_CONFIRMATIONS)):
            self._time(self._worth_timing(0))
            choice = (self._preferred() if left else None) or self.nearest()
            if choice is None or self.errors[choice] > self._limit:
                return None
            self._time([choice])
            self._lab.announce("checking the quantizer's own model")
            trial, real = self.errors[choice], self._lab.confirm(choice)
            self.errors[choice] = real
            if real <= self._limit:
                return choice
            self._bound = min(self._bound, self._limit * max(0.99 * trial / real, 0.5))
            if may_search and choice.variant in self._orders:
                self._descend(choice.variant)
        return None
