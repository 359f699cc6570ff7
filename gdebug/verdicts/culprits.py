"""Searching the passes for those at fault, in a number of trials logarithmic in their number."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gdebug.backend.optimized import PassInfo
from gdebug.verdicts.trials import Outcome

_UNLIKELY = 0.02


@dataclass(frozen=True)
class CulpritSearch:
    passes: Sequence[PassInfo]
    """The enabled ones that can be switched, in the order in which they run."""
    without: Callable[..., Outcome]
    fired: Collection[str] | None
    """None if the optimizer did not get far enough to tell."""

    def _fails(self, off: Collection[str], last: Collection[str] = ()) -> bool:
        return self.without(off, last).symptom != "none"

    def culprits(self) -> tuple[list[str], list[str]] | None:
        """The guilty passes and those that only set the fault up. None if no passes cure it."""
        holders = {info.inside for info in self.passes}
        # Tidying passes go first, so that they are on whenever a pass that needs them is.
        rules = sorted(
            (p for p in self.passes if p.name not in holders), key=lambda p: not p.is_cleanup
        )
        for units in (rules, [info for info in self.passes if info.inside is None]):
            if not self._fails([info.name for info in units]):
                guilty = self.guilty(units)
                return self._roles(guilty, self._enablers(units, guilty))
        return None

    def _is_likely(self, info: PassInfo) -> bool:
        return self.fired is None or any(n in self.fired for n in (info.name, *info.holders))

    def _odds(self, info: PassInfo) -> float:
        """Only some of the rules inside a pass that fired did so themselves."""
        return _UNLIKELY if not self._is_likely(info) else 0.15 if info.inside else 1.0

    def guilty(self, units: Sequence[PassInfo]) -> list[str]:
        """Take out the last pass of the shortest failing prefix, until the fault is gone: a
        second pass may repeat the first one's mistake."""
        guilty: list[str] = []
        while self._fails(guilty):
            rest = [info for info in units if info.name not in guilty]
            weights = [
                0.0,
                *accumulate(1 if guilty else self._odds(p) for p in rest),
            ]
            good, bad = 0, len(rest)
            while bad - good > 1:
                half = (weights[good] + weights[bad]) / 2
                cut = min(range(good + 1, bad), key=lambda at: abs(weights[at] - half))
                if self._fails([*guilty, *(info.name for info in rest[cut:])]):
                    bad = cut
                else:
                    good = cut
            guilty.append(rest[bad - 1].name)
        for name in guilty[:-1]:
            if not self._fails([other for other in guilty if other != name]):
                guilty.remove(name)
        return guilty

    def _enablers(self, units: Sequence[PassInfo], guilty: Sequence[str]) -> list[str]:
        """The other passes whose absence alone hides the fault."""

        def curing(names: list[str]) -> list[str]:
            if not names or self.without(names).symptom == symptom:
                return []
            half = len(names) // 2
            if half:
                return curing(names[:half]) + curing(names[half:])
            return [] if self._fails(names) else names

        symptom = self.without(()).symptom
        return curing(
            [
                p.name
                for p in units
                if p.name not in guilty and self._is_likely(p) and not p.is_cleanup
            ]
        )

    def _roles(self, guilty: list[str], enablers: list[str]) -> tuple[list[str], list[str]]:
        """Passes run in rounds, so the one listed later may have acted first. The guilty one is
        that which breaks the correct result of all the others."""
        if len(guilty) == 1 and enablers and not self._fails((), last=guilty):
            for name in reversed(enablers):
                if self._fails((), last=[name]):
                    return [name], [other for other in guilty + enablers if other != name]
        return guilty, enablers
