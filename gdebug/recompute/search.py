"""Searching for cheap plans with a low peak. Every plan is judged by its exact memory curve.

A Lagrangian sweep traces the frontier: local search minimizes `flops + price * peak`, at a price
that doubles each time. Simulated annealing then lowers the lowest peak. To fit a budget, iterated
local search perturbs the best plan, repairs it until it fits, and trims what it need not recompute.
A step with few activations is searched exhaustively instead.

Effort is counted in trials, not in seconds, so the answer is the same on every machine.
"""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gdebug.progress import check_cancelled
from gdebug.recompute.problem import Problem
from gdebug.recompute.timeline import Curve, Timeline, Trial

_PRICE_STEP = 2.0
_SOFTNESS = 0.01
_HEAVY = 4  # FLOPs for each byte made, above which an op is a product and not elementwise
_PERTURBING_TRIALS = 2500
_ANNEALING_WINDOW = 16
_TEMPERATURES = np.geomspace(1, 0.05, 100).tolist()  # in units of the window's mean size
_LEAST_SHARE = 1 / 256  # of the median activation; smaller ones are not worth a move


@dataclass(frozen=True)
class Found:
    peak: int
    flops: int
    plan: tuple[int, ...]


def _soft_peak(curve: Curve, softness: float) -> float:
    """Log-sum-exp: a smooth maximum, which also falls when one of several equal peaks does."""
    top = curve.max()
    return float(top + softness * math.log(np.exp((curve - top) / softness).sum()))


class PlanSearch:
    def __init__(
        self, problem: Problem, seeds: Sequence[Sequence[int]], most_exhaustive: int = 12
    ) -> None:
        self._problem, self._line = problem, Timeline(problem)
        sizes = [s for s, may in zip(problem.size, problem.droppable, strict=True) if may]
        least = max(float(np.median(sizes)) * _LEAST_SHARE, 1) if sizes else 1
        self._movable = [
            at for at, size in enumerate(problem.size) if problem.droppable[at] and size >= least
        ]
        self._is_heavy = [
            node.flops > _HEAVY * made
            for node, made in zip(problem.nodes, problem.allocates, strict=True)
        ]
        self.found: list[Found] = []
        self._trials = 0
        self._note()
        self._is_exact = len(self._movable) <= most_exhaustive
        self._stages: deque[Callable[[], None]] = deque(
            [self._enumerate] if self._is_exact else self._sweep(seeds)
        )
        self._reached: list[int] = []
        """The plan at which the last stage ended."""

    def _note(self) -> None:
        line, peak = self._line, self._line.peak
        if not any(old.peak <= peak and old.flops <= line.flops for old in self.found):
            self.found = [old for old in self.found if old.peak < peak or old.flops < line.flops]
            self.found.append(Found(peak, line.flops, tuple(line.plan())))

    def _try(self, flips: dict[int, bool]) -> Trial:
        self._trials += 1
        return self._line.trial(flips)

    def _moves(self, buffer: int) -> Iterator[dict[int, bool]]:
        """The neighborhood: keep a dropped buffer, or drop a kept one.

        Recomputing it may need inputs that the backward pass did not. Those are dropped too: all
        of them, those up to the nearest products, or none.
        """
        line, problem = self._line, self._problem
        if not line.lives[buffer][2]:
            return
        if line.dropped[buffer]:
            yield {buffer: False}
            return
        last = None
        for reach in (2, 1, 0):
            flips, queue = {buffer: True}, [buffer]
            for made in queue:
                for read in problem.reads[problem.maker[made]]:
                    if read not in flips and not line.lives[read][2]:
                        is_within = reach > self._is_heavy[problem.maker[read]]
                        flips[read] = is_within and problem.droppable[read]
                        queue += [read] * flips[read]
            if flips != last:
                yield flips
            last = flips

    def _enumerate(self) -> None:
        """Every plan, in Gray code order, so that each differs from the last by one buffer."""
        for count in range(1, 1 << len(self._movable)):
            buffer = self._movable[(count & -count).bit_length() - 1]
            self._line.accept(self._try({buffer: not self._line.dropped[buffer]}))
            self._note()

    def _sweep(self, seeds: Sequence[Sequence[int]]) -> Iterator[Callable[[], None]]:
        """The stages of the Lagrangian sweep. The price is in FLOPs for a byte of peak."""
        line, problem = self._line, self._problem
        ratios = [line.cost[problem.maker[at]] / problem.size[at] for at in self._movable]
        price, highest = max(min(ratios), 0.05), 64 * max(*ratios, 1)
        due = dict(zip(self._movable, ratios, strict=True))
        while price < highest:
            price *= _PRICE_STEP
            yield partial(self._descend, price, _SOFTNESS, due)
        yield partial(self._find_lowest, seeds, price * 64)

    def _find_lowest(self, seeds: Sequence[Sequence[int]], price: float) -> None:
        for seed in (self._line.plan(), *seeds):
            self._line.move_to(seed)
            self._note()
            for softness in (_SOFTNESS, _SOFTNESS / 8):
                self._descend(price, softness, dict.fromkeys(self._movable, 0.0))
        self._anneal()

    def _anneal(self) -> None:
        """Lower the lowest peak by simulated annealing, on one window of buffers at a time.

        A lower peak often needs the checkpoints in other places, and each single move towards
        them raises the peak, so local search cannot get there.
        """
        line, movable, rng = self._line, self._movable, random.Random(0)
        # Trials cost less on a small graph, so it gets more rounds.
        for _ in range(max(12, 800 // max(len(movable), _ANNEALING_WINDOW))):
            check_cancelled()
            start = rng.randint(0, max(len(movable) - _ANNEALING_WINDOW, 0))
            window = movable[start : start + _ANNEALING_WINDOW]
            unit = sum(self._problem.size[at] for at in window) / len(window)
            line.move_to(self._best(0).plan)
            softness = _SOFTNESS * line.peak
            level = _soft_peak(line.curve, softness)
            for temperature in _TEMPERATURES:
                trial = self._try(self._random_move(window, rng))
                soft = _soft_peak(trial.curve, softness)
                if soft - level < temperature * unit * rng.expovariate(1):
                    line.accept(trial)
                    level = soft
                    self._note()

    def _random_move(self, window: Sequence[int], rng: random.Random) -> dict[int, bool]:
        """Flip one buffer or, half the time, swap it with a near one: that shifts a checkpoint."""
        dropped, at = self._line.dropped, rng.randrange(len(window))
        flipped = [window[at]]
        near = [b for b in window[max(at - 3, 0) : at + 4] if dropped[b] != dropped[window[at]]]
        if near and rng.random() < 0.5:
            flipped.append(rng.choice(near))
        return {buffer: not dropped[buffer] for buffer in flipped}

    def trace(self, budget: int = -1) -> list[Found]:
        """The frontier so far. The sweep pauses one stage after a plan fits the budget."""
        fits = False
        while self._stages and not fits:
            fits = self._best(budget).peak <= budget
            self._line.move_to(self._reached)
            self._stages[0]()
            self._stages.popleft()  # only now, since it may be cancelled
            self._reached = self._line.plan()
        return self.found

    def _descend(self, price: float, softness: float, due: dict[int, float]) -> None:
        """Local search: take each move that lowers `flops + price * peak`, until none does.

        `due` has the lowest price at which a buffer is worth trying again.
        """
        line, problem = self._line, self._problem
        softness *= line.peak
        level, again = _soft_peak(line.curve, softness), True
        while again:
            check_cancelled()
            again = False
            for buffer in self._movable:
                if due[buffer] > price or not line.lives[buffer][2]:
                    continue
                best: tuple[float, Trial | None, float] = -1e-9 * price * level, None, level
                retry_price = price * _PRICE_STEP**3
                for flips in self._moves(buffer):
                    trial = self._try(flips)
                    soft = _soft_peak(trial.curve, softness)
                    balance = trial.flops - line.flops + price * (soft - level)
                    if balance < best[0]:
                        best = balance, trial, soft
                    elif soft < level:
                        retry_price = min(retry_price, (trial.flops - line.flops) / (level - soft))
                due[buffer] = max(retry_price, price * 1.01)
                if best[1] is not None:
                    line.accept(best[1])
                    level, again = best[2], True
                    self._note()
                    for near in best[1].lives.keys() - {buffer}:
                        if near in due:
                            due[near] = (
                                line.cost[problem.maker[near]]
                                / problem.size[near]
                                * (not line.dropped[near])
                            )

    def fit(self, budget: int) -> Found:
        if self._best(budget).peak > budget or self._is_exact:
            self.trace(budget)
        best = self._best(budget)
        if best.flops and best.peak <= budget and not self._is_exact:
            ordered = sorted(self.found, key=lambda found: found.flops)
            at = ordered.index(best)
            self._trials = 0
            for start in ordered[max(at - 1, 0) : at + 1]:
                self._line.move_to(start.plan)
                self._refit(budget, set())
            self._perturb(budget)
        return self._best(budget)

    def _perturb(self, budget: int) -> None:
        """Iterated local search: flip a few buffers of the best plan, then repair and trim it."""
        line, rng = self._line, random.Random(0)
        while self._trials < _PERTURBING_TRIALS:
            check_cancelled()
            plan = self._best(budget).plan
            line.move_to(plan)
            weights = [1 + line.cost[self._problem.maker[buffer]] for buffer in plan]
            flips = dict.fromkeys(
                rng.choices(plan, weights, k=rng.randint(1, 2)) if plan else (), False
            )
            for buffer in rng.choices(self._movable, k=rng.randint(0, 3)):
                flips[buffer] = not line.dropped[buffer]
            line.accept(self._try(flips))
            self._refit(budget, set(flips))

    def _refit(self, budget: int, fixed: set[int]) -> None:
        if self._repair(budget, fixed):
            self._trim(budget)
        self._note()

    def _best(self, budget: int) -> Found:
        """The cheapest plan that fits or, if none does, the one with the lowest peak."""
        return min(self.found, key=lambda found: (max(found.peak, budget), found.flops))

    def _repair(self, budget: int, fixed: set[int]) -> bool:
        """Greedily take the moves that remove most excess per FLOP. Whether the plan now fits."""
        line = self._line

        def excess(curve: Curve) -> float:
            over = np.maximum(curve - budget, 0)
            return float(over.max() + over.mean())

        def rated(flips: dict[int, bool]) -> tuple[float, Trial]:
            trial = self._try(flips)
            gain = excess(line.curve) - excess(trial.curve)
            return ((trial.flops - line.flops) / gain if gain > 0 else math.inf), trial

        while line.peak > budget:
            moves = [
                (rated(flips)[0], flips)
                for buffer in self._movable
                for flips in self._moves(buffer)
                if all(flips[at] == line.dropped[at] for at in fixed.intersection(flips))
            ]
            moves = sorted((move for move in moves if move[0] < math.inf), key=lambda move: move[0])
            if not moves:
                return False
            for _, flips in moves:
                rate, trial = rated(flips)
                if line.peak > budget and rate <= max(moves[0][0], 1.25 * moves[0][0]):
                    line.accept(trial)
                if line.peak <= budget:
                    break
        return True

    def _trim(self, budget: int) -> None:
        """Stop recomputing what the budget has room to keep, costliest first."""
        line, problem = self._line, self._problem
        for buffer in sorted(line.plan(), key=lambda at: -line.cost[problem.maker[at]]):
            if line.lives[buffer][2]:
                siblings = dict.fromkeys(problem.made[problem.maker[buffer]], False)
                trial = self._try(siblings)
                if trial.flops < line.flops and trial.curve.max() <= budget:
                    line.accept(trial)
