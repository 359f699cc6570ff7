"""The search on made-up measurements, against trying every plan."""

import itertools
import math
import random

import pytest

from gdebug.tuning.choices import Choice, LayerGroup, RelativeTime
from gdebug.tuning.search import Search

SAMPLES = 6


class MadeUp:
    """Errors add in squares, but two layers are far worse together than apart."""

    def __init__(self, seed, layers=9, drift=1.0, slow=""):
        draw = random.Random(seed)
        self.all = [
            LayerGroup(f"layer {at}", "Conv" if at < 2 else "MatMul", draw.choice([1, 1, 4]) / 20)
            for at in range(layers)
        ]
        self.harm = {group: draw.lognormvariate(-3, 1) for group in self.all}
        self.hardness = [draw.uniform(0.5, 1) for _ in range(SAMPLES)]
        self.drift, self.slow, self.budget = drift, slow, math.inf
        self.refused, self.grouped = [], []

    def lowered(self, choice):
        kept = {name for group in choice.kept for name in group.nodes}
        return [group for group in self.all if group.name not in kept]

    def error(self, choice):
        return max(self.error_on(choice, at) for at in range(SAMPLES))

    def error_on(self, choice, at):
        if choice.kept in self.refused:
            return math.inf
        lowered = self.lowered(choice)
        together = 0.1 * all(group in lowered for group in self.all[-2:])
        error = math.hypot(together, *(self.harm[group] for group in lowered))
        return error * self.hardness[at] / (1 + choice.variant)

    def ratio(self, choice):
        lowered = self.lowered(choice)
        return 1 - sum(g.gain * (-4 if g.kind == self.slow else 1) for g in lowered) / 2

    def groups(self, variant):
        return self.grouped or self.all

    def errors(self, choice, samples):
        self.budget -= 1
        if self.budget < 0:
            raise KeyboardInterrupt
        yield from ((self.error_on(choice, at),) * 2 for at in samples)

    def times(self, choices):
        return [RelativeTime(self.ratio(choice), 0.01) for choice in choices]

    def confirm(self, choice):
        return self.error(choice) * self.drift

    def announce(self, step):
        pass

    def plans(self):
        counts = range(len(self.all))
        subsets = (kept for count in counts for kept in itertools.combinations(self.all, count))
        return [Choice(1, frozenset(kept)) for kept in subsets]


def found_by(lab, limit):
    search = Search(lab, 2, SAMPLES, limit)
    search.explore()
    return search, search.conclude()


def test_the_plan_meets_the_limit_and_keeps_nearly_all_that_the_best_one_gains():
    shares = []
    for seed in range(20):
        lab = MadeUp(seed)
        limit = lab.error(Choice(1)) / 2
        search, chosen = found_by(lab, limit)
        best = min(lab.ratio(plan) for plan in lab.plans() if lab.error(plan) <= limit)
        assert lab.error(chosen) <= limit
        assert search.trials < 80
        shares.append((1 - lab.ratio(chosen)) / (1 - best))
    assert min(shares) > 0.7 and sum(shares) / len(shares) > 0.95


def test_a_plan_that_the_real_quantizer_does_not_confirm_gives_way_to_a_safer_one():
    lab = MadeUp(1, drift=1.3)
    limit = lab.error(Choice(1)) / 2
    assert lab.confirm(found_by(lab, limit)[1]) <= limit


def test_a_plan_that_the_runtime_refuses_gives_way_to_one_nearly_as_good():
    lab = MadeUp(5)
    limit = lab.error(Choice(1)) / 2
    first = found_by(lab, limit)[1]
    lab.refused.append(first.kept)
    second = found_by(lab, limit)[1]
    assert second.kept != first.kept and lab.error(second) <= limit
    assert 1 - lab.ratio(second) > 0.7 * (1 - lab.ratio(first))


def test_of_a_scope_only_the_harmful_node_stays():
    lab = MadeUp(6, layers=12)
    lab.harm = dict.fromkeys(lab.all, 0.001) | {lab.all[5]: 1.0}
    scopes = (tuple(lab.all[at : at + 4]) for at in (0, 4, 8))
    lab.grouped = [
        LayerGroup(f"scope of {parts[0].name}", "MatMul", sum(p.gain for p in parts), True, parts)
        for parts in scopes
    ]
    assert found_by(lab, 0.2)[1].kept == {lab.all[5]}


def test_a_kind_of_op_that_the_precision_slows_down_stays_in_float32():
    lab = MadeUp(2, slow="Conv")
    assert found_by(lab, math.inf)[1].kept == frozenset(lab.all[:2])


def test_without_a_plan_it_knows_the_nearest_and_that_is_not_the_float_model():
    lab = MadeUp(3)
    search, chosen = found_by(lab, 1e-9)
    assert chosen is None
    assert search.errors[search.nearest()] == pytest.approx(min(map(lab.error, lab.plans())))


def test_a_search_that_is_cut_short_anywhere_gives_a_sound_plan_or_none():
    outcomes = set()
    for budget in range(30):
        lab = MadeUp(4)
        lab.budget, limit = budget, lab.error(Choice(1)) / 2
        search = Search(lab, 2, SAMPLES, limit)
        try:
            search.explore()
        except KeyboardInterrupt:
            chosen = search.conclude(may_search=False)
            assert chosen is None or lab.error(chosen) <= limit
            outcomes.add(chosen is None)
    assert outcomes == {True, False}
