"""What the search asks, answered with a backend's trials and the user's samples."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from gdebug.backend.capabilities import Inputs
from gdebug.backend.tuner import Candidate, Lowered, Tuner
from gdebug.check.report import CheckReport
from gdebug.errors import GdebugError
from gdebug.progress import check_cancelled, report
from gdebug.tensors.deviation import Tolerance
from gdebug.tuning.choices import Choice, LayerGroup, RelativeTime
from gdebug.tuning.layers import grouped
from gdebug.verdicts.criterion import Outputs
from gdebug.verdicts.scoring import Scoring, deviations
from gdebug.verdicts.trials import FAILURES, repeated

_TIMED_SAMPLES = 3
_LEAST_NOISE = 0.04  # two sessions of one model differ by that much
_RACING_BYTES = 1 << 30


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    expected: Outputs


class TunerMeasurements:
    """The search's variants are `starts`: a tuner's variant, with the nodes that must stay."""

    def __init__(
        self,
        tuner: Tuner,
        starts: Sequence[Candidate],
        examples: Sequence[Example],
        scoring: Scoring,
        check: Callable[[Candidate], CheckReport],
    ) -> None:
        self._tuner, self._starts, self._examples = tuner, starts, examples
        self._scoring, self._check = scoring, check
        self._whole: Sequence[Lowered] = ()
        self._step, self._trials = "", 0
        self.failures: list[GdebugError] = []
        self.reports: dict[Choice, CheckReport] = {}
        self.float_seconds = math.nan
        """For a call, averaged over the timed samples."""

    def announce(self, step: str) -> None:
        self._step = step
        report(f"Tuning: {step}")

    def groups(self, variant: int) -> Sequence[LayerGroup]:
        start = self._starts[variant]
        try:
            lowered = repeated(lambda: self._tuner.lowered(start.variant))
        except FAILURES as error:
            self.failures.append(error)
            return ()
        self._whole = self._whole or lowered
        groups = grouped([node for node in lowered if node.name not in start.kept], self._whole)
        try:  # some settings give a model that the runtime has no kernel for
            with self._tuner.runners(start)[-1] as run:
                repeated(lambda: run(self._examples[0].inputs))
        except FAILURES as error:
            self.failures.append(error)
            return ()
        return groups

    def candidate(self, choice: Choice) -> Candidate:
        start = self._starts[choice.variant]
        return Candidate(start.variant, start.kept.union(*(group.nodes for group in choice.kept)))

    def errors(
        self, choice: Choice, samples: Sequence[int]
    ) -> Generator[tuple[float, float], None, None]:
        self._trials += 1
        report(f"Tuning: {self._step} (trial {self._trials})")
        left = len(samples)
        try:
            with ExitStack() as stack:
                runners = repeated(lambda: self._tuner.runners(self.candidate(choice)))
                runs = list(map(stack.enter_context, runners))
                for example in (self._examples[at] for at in samples):
                    check_cancelled()
                    results = [repeated(partial(run, example.inputs)) for run in runs]
                    left -= 1
                    yield max(self._figures(example.expected, actual) for actual in results)
        except FAILURES as error:
            self.failures.append(error)
            yield from [(math.inf, math.inf)] * left

    def _figures(self, expected: Outputs, actual: Outputs) -> tuple[float, float]:
        if not any(getattr(data, "size", 1) for data in (*expected.values(), *actual.values())):
            return 0.0, 0.0  # an empty sample bounds no plan
        loose = dict.fromkeys(expected, Tolerance(any_float=True))
        error, relative = self._scoring.figures(
            expected, actual, deviations(expected, actual, loose)
        )
        return (math.inf, math.inf) if math.isnan(error + relative) else (error, relative)

    def times(self, choices: Sequence[Choice]) -> Sequence[RelativeTime]:
        at_once = min(max(_RACING_BYTES // self._tuner.nbytes(None) - 1, 1), 24)
        heats = (choices[at : at + at_once] for at in range(0, len(choices), at_once))
        return [time for heat in heats for time in self._raced(heat)]

    def _raced(self, choices: Sequence[Choice]) -> list[RelativeTime]:
        count = len(self._examples)
        places = {(2 * at + 1) * count // (2 * _TIMED_SAMPLES) for at in range(_TIMED_SAMPLES)}
        inputs = [self._examples[at].inputs for at in sorted(places)]
        racing = [None, *map(self.candidate, choices)]
        try:
            wide, *others = map(_best, repeated(lambda: self._tuner.race(racing, inputs)))
        except FAILURES as error:
            if len(choices) == 1:
                self.failures.append(error)
                return [RelativeTime(math.inf, 0.0)]
            half = len(choices) // 2
            return self._raced(choices[:half]) + self._raced(choices[half:])
        self.float_seconds = wide[0] / len(inputs)
        return [
            RelativeTime(seconds / wide[0], max(noise + wide[1], _LEAST_NOISE))
            for seconds, noise in others
        ]

    def confirm(self, choice: Choice) -> float:
        self.reports[choice] = found = self._check(self.candidate(choice))
        errors = (row.error for row in found.rows if row.verdict != "no number")
        most = max((math.inf if math.isnan(it) else it for it in errors), default=math.inf)
        return most if found.ok or most > (found.limit or 0.0) else math.inf


def _best(seconds: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The sum of each input's best time, and how far the odd and the even rounds differ in it."""
    odd, even = (sum(min(rounds[first::2]) for rounds in seconds) for first in (0, 1))
    return sum(map(min, seconds)), abs(odd - even) / max(odd, even)
