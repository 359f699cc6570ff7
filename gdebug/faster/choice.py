"""What `session.choose_faster()` tried, and what it kept."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from gdebug.faster.race import TimeRatio
from gdebug.tables import Result, Row, Table, counted, format_seconds, plain

Fate = Literal["kept", "fails the check", "fails", "within the noise", "slower", "same graph"]


@dataclass(frozen=True)
class SwitchTrial:
    """One pass or stage switched, against the best setting until then."""

    name: str
    on: bool
    verdict: Fate
    ratio: TimeRatio | None = None
    detail: str = ""

    @property
    def change(self) -> str:
        return f"{self.name} {'on' if self.on else 'off'}"


@dataclass(frozen=True, repr=False)
class FasterChoice(Result):
    """The switches that were kept, and the time of each that was tried."""

    trials: tuple[SwitchTrial, ...]
    seconds: float
    """Of one run before any change."""
    noise: float
    """The share of the time that a change had to gain."""
    same: TimeRatio
    """The first setting against other builds of itself."""
    ratio: TimeRatio | None
    """The chosen setting against the first, timed once more. None if nothing was kept."""
    notes: tuple[str, ...] = ()
    code: str = ""
    """It runs the model under the chosen setting. Empty if nothing was kept."""

    @property
    def kept(self) -> dict[str, bool]:
        """pass or stage → whether it is now on"""
        return {trial.name: trial.on for trial in self.trials if trial.verdict == "kept"}

    @property
    def headline(self) -> str:
        """What was kept, and what it gains."""
        tried, before = counted(len(self.trials), "change"), format_seconds(self.seconds)
        if self.ratio is None:
            return (
                f"Nothing changed: of {tried} tried, none is faster than {before} beyond the noise "
                f"of {self.noise:.0%} and passes the check."
            )
        kept = ", ".join(trial.change for trial in self.trials if trial.verdict == "kept")
        return f"Kept {kept}, of {tried} tried. A run takes {self.ratio} of {before}."

    @property
    def method(self) -> str:
        """How to read the times."""
        return (
            "A time is a ratio to the best setting until then: the median of rounds run in turns, "
            f"and their quartiles. The first setting against itself gave {self.same}, so a change "
            f"had to gain {self.noise:.0%}, in three builds."
        )

    def table(self) -> Table:
        def row(trial: SwitchTrial) -> Row:
            ratio = trial.ratio
            spread = ratio and f"{ratio.low:.2f} to {ratio.high:.2f}"
            said = trial.detail.partition("\n")[0][:160] or None
            return Row((trial.change, trial.verdict, ratio and ratio.median, spread, said))

        return Table(
            self.headline,
            ("change", "verdict", "time", "spread", "note"),
            [row(trial) for trial in self.trials],
            {"time": "{:.2f}×".format},
            [self.method, *self.notes, *["`.code` runs this setting."] * bool(self.code)],
        )

    def to_dict(self) -> dict[str, Any]:
        more = {name: getattr(self, name) for name in ("headline", "method", "kept")}
        return dict(plain(asdict(self) | more))
