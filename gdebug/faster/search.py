"""A greedy search over the switches: whole stages first, and then each pass."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized
from gdebug.backend.subject import Subject
from gdebug.check.checking import check
from gdebug.check.report import CheckReport
from gdebug.errors import UsageError
from gdebug.faster.choice import FasterChoice, Fate, SwitchTrial
from gdebug.faster.race import TimeRatio, race
from gdebug.progress import report
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.trials import FAILURES

_LEAST_NOISE, _BUSY = 0.02, 0.1
_LEAST_ROUNDS = 8
_BUILDS = 3
"""A setting that is no faster wins one race in about twenty, and three hardly ever."""
_REFUSALS = (*FAILURES, UsageError)


@dataclass(frozen=True)
class _Switch:
    name: str
    on: bool
    passes: frozenset[str]

    def applied(self, subject: Subject) -> Subject:
        off = subject.config.disabled
        disabled = off - self.passes if self.on else off | self.passes
        return Subject(subject.backend, replace(subject.config, disabled=disabled))


class FasterSearch:
    def __init__(
        self,
        subject: Subject,
        optimize: Callable[[Config], Optimized],
        fired: Callable[[Config], Collection[str]],
        criterion: Criterion,
        samples: Any,
        repeats: int,
    ) -> None:
        if not isinstance(repeats, int) or repeats < 1:
            raise UsageError(f"repeats must be 1 or more, not {repeats!r}.")
        self._first = self._best = subject
        self._optimize, self._fired, self._criterion = optimize, fired, criterion
        self._samples = list(samples) if isinstance(samples, Iterator) else samples
        self._rounds, self._noise = max(repeats, _LEAST_ROUNDS), _LEAST_NOISE
        self._trials: dict[tuple[str, bool], SwitchTrial] = {}

    def run(self) -> FasterChoice:
        report("Checking the present setting")
        self._checked = at_first = self._check(self._first)
        report("Timing the present setting against itself")
        races = [race(self._first, self._first, self._rounds) for _ in range(_BUILDS)]
        strays = (abs(TimeRatio.of(each.ratios).median - 1) for each in races)
        self._noise = max(_LEAST_NOISE, *strays)
        self._choose_stages()
        self._choose_passes()
        ratio, code, deployment = None, "", self._best.can.deployment
        if self._best is not self._first:
            code = "" if isinstance(deployment, Unavailable) else deployment(self._best.config)
            report("Timing the chosen setting")
            ratio = TimeRatio.of(race(self._first, self._best, 2 * self._rounds).ratios)
        order = get_args(Fate)
        return FasterChoice(
            tuple(sorted(self._trials.values(), key=lambda trial: order.index(trial.verdict))),
            sorted(each.seconds for each in races)[_BUILDS // 2],
            self._noise,
            TimeRatio.of([found for each in races for found in each.ratios]),
            ratio,
            tuple(self._notes(at_first, ratio)),
            code,
        )

    def _notes(self, at_first: CheckReport, ratio: TimeRatio | None) -> Iterator[str]:
        if self._noise > _BUSY:
            yield "The noise is large, and hides small gains. Try again on a quiet machine."
        if ratio and ratio.median >= 1 - self._noise:
            yield "The last timing does not bear the gain out. Try again on a quiet machine."
        if ratio and not at_first.ok:
            yield f"The first setting failed the check: {at_first.headline}"
        which = "chosen" if ratio else "present"
        yield f"The check of the {which} setting: {self._checked.headline}"
        yield from (f"Skipped: {sentence}" for sentence in self._checked.skipped)
        if isinstance(timer := self._first.can.time_runs, Unavailable):
            yield timer.reason
        yield "Passes that are on and do not fire were not tried. The times hold for these sizes."

    def _choose_stages(self) -> None:
        """Two stages may fuse the same nodes, so the better goes first."""
        off = self._first.config.disabled
        left = [
            _Switch(stage.name, not stage.is_on(off), frozenset(p.name for p in stage.passes))
            for stage in self._first.stages
            if stage.passes and not any(info.required for info in stage.passes)
        ]
        while chosen := self._keep_best(left):
            left.remove(chosen)

    def _choose_passes(self) -> None:
        for stage in self._first.stages:
            for info in (info for info in stage.passes if not info.required):
                config = self._best.config
                is_off = info.name in config.disabled
                if stage.is_on(config.disabled) and (is_off or info.name in self._fired(config)):
                    self._keep_best([_Switch(info.name, is_off, frozenset({info.name}))])

    def _keep_best(self, switches: Sequence[_Switch]) -> _Switch | None:
        """The fastest of those that win and pass the check."""
        winners = [(ratio, each) for each in switches if (ratio := self._time(each))]
        for ratio, switch in sorted(winners, key=lambda pair: pair[0].median):
            report(f"Checking with {switch.name} {'on' if switch.on else 'off'}")
            found = self._check(subject := switch.applied(self._best))
            if found.ok:
                self._note(switch, "kept", ratio)
                self._best, self._checked = subject, found
                return switch
            self._note(switch, "fails the check", ratio, found.headline)
        return None

    def _time(self, switch: _Switch) -> TimeRatio | None:
        """Its time, if it is faster beyond the noise."""
        report(f"Trial {len(self._trials) + 1}: {switch.name} {'on' if switch.on else 'off'}")
        other, ratios = switch.applied(self._best), list[float]()
        try:
            now, then = (self._optimize(each.config).fingerprint for each in (self._best, other))
            if now is not None and now == then:
                self._note(switch, "same graph")
                return None
            for _ in range(_BUILDS):
                own = race(self._best, other, self._rounds, may_give_up=True).ratios
                ratio = TimeRatio.of(ratios := ratios + own)
                if not TimeRatio.of(own).is_faster(self._noise):
                    is_slower = ratio.is_slower(self._noise)
                    self._note(switch, "slower" if is_slower else "within the noise", ratio)
                    return None
        except _REFUSALS as error:
            self._note(switch, "fails", detail=str(error))
            return None
        return ratio

    def _note(
        self, switch: _Switch, verdict: Fate, ratio: TimeRatio | None = None, detail: str = ""
    ) -> None:
        trial = SwitchTrial(switch.name, switch.on, verdict, ratio, detail)
        self._trials[switch.name, switch.on] = trial

    def _check(self, subject: Subject) -> CheckReport:
        return check(
            subject, self._criterion, lambda: self._optimize(subject.config), self._samples
        )
