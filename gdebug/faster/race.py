"""Timing two settings in turns, so that a change in the machine's load hits both."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from gdebug.backend.capabilities import Inputs, Pipeline, Runner, Timer, Unavailable, require
from gdebug.backend.subject import Subject
from gdebug.progress import check_cancelled

_TURN_SECONDS, _MOST_RUNS = 0.03, 50
_SLOW_SECONDS = 0.1
_FIRST_LOOK = 5
"""Rounds after which a setting that has lost most of them is given up."""


@dataclass(frozen=True)
class TimeRatio:
    """One setting's time over another's: the median and the quartiles of the rounds."""

    median: float
    low: float
    high: float
    rounds: int

    @staticmethod
    def of(ratios: Sequence[float]) -> "TimeRatio":
        ordered, quarter = sorted(ratios), (len(ratios) - 1) // 4
        return TimeRatio(
            statistics.median(ordered), ordered[quarter], ordered[-1 - quarter], len(ordered)
        )

    def is_faster(self, noise: float) -> bool:
        return self.high < 1 and self.median < 1 - noise

    def is_slower(self, noise: float) -> bool:
        return self.low > 1 and self.median > 1 + noise

    def __str__(self) -> str:
        return f"{self.median:.2f}× ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Race:
    ratios: list[float]
    seconds: float
    """Of one run of the first setting."""


def race(first: Subject, second: Subject, rounds: int, may_give_up: bool = False) -> Race:
    """Each side is built anew: two builds of one model can differ by several percent."""
    inputs = first.exported.inputs
    with _timer(first) as old, _timer(second) as new:
        warm = [quickest(inputs, 2) for quickest in (old, new)]
        # A turn's first run competes with the other side's threads, which spin for a while.
        least = 3 if max(warm) < _SLOW_SECONDS else 1
        runs = max(least, min(_MOST_RUNS, round(_TURN_SECONDS / max(warm))))
        ratios, seconds = list[float](), []
        for at in range(rounds):
            order = (old, new) if at % 2 else (new, old)
            times = [quickest(inputs, runs) for quickest in order]
            before, after = times if at % 2 else times[::-1]
            ratios.append(after / before)
            seconds.append(before)
            if may_give_up and at + 1 == _FIRST_LOOK and statistics.median(ratios) > 1:
                break
    return Race(ratios, statistics.median(seconds))


@contextmanager
def _timer(subject: Subject) -> Iterator[Timer]:
    asked, can = Pipeline(subject.config), subject.can
    if isinstance(can.time_runs, Unavailable):
        with require(can.run)(asked) as run:
            yield partial(_quickest, run)
    else:
        with can.time_runs(asked) as timer:
            yield timer


def _quickest(run: Runner, inputs: Inputs, runs: int) -> float:
    """Whatever disturbs a run only adds to it."""
    times = []
    for _ in range(runs):
        check_cancelled()
        started = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - started)
    return max(min(times), 1e-9)
