"""The result of `session.check()`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from gdebug.errors import UsageError, printable
from gdebug.graph.model import LIVE_ONLY
from gdebug.tables import Result, Row, Table, counted, plain
from gdebug.verdicts.float16.ranges import ValueRange

_SHOWN_ROWS = 12


@dataclass(frozen=True, slots=True)
class CheckRow:
    """One call of the model: a sample, at one size, at one step."""

    name: str
    ok: bool
    error: float
    """By the report's metric. Inf if there is none to give: `cause` then says why."""
    cause: str = ""
    """What is wrong, if it is not ok."""
    notes: tuple[str, ...] = ()
    """Such as that it was checked on another export than the session's."""
    checked: bool = True
    """False if the sample itself is at fault, or if nothing could tell what is right for it."""
    _inputs: Callable[[], Any] | None = field(
        default=None, repr=False, compare=False, metadata=LIVE_ONLY
    )
    recompiled: str | None = None
    """Why `torch.compile` compiles again for it, after the session's inputs and the rows before."""

    @property
    def inputs(self) -> Any:
        """As `configure` takes them."""
        if self._inputs is None:
            raise UsageError("A saved report holds no samples. Run check() again, with the model.")
        return self._inputs()

    @property
    def has_inputs(self) -> bool:
        """False in a report that was loaded from a file."""
        return self._inputs is not None

    @property
    def verdict(self) -> str:
        """One of "agrees", "wrong", "not checked", and "no number" for empty or random outputs."""
        if self.ok:
            return "no number" if math.isnan(self.error) else "agrees"
        return "wrong" if self.checked else "not checked"

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Higher is worse. A wrong result goes before a sample that could not be checked."""
        return not self.ok, self.checked, math.inf if math.isnan(self.error) else self.error

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        names = ("name", "ok", "error", "cause", "notes", "checked", "recompiled")
        return dict(plain({name: getattr(self, name) for name in names}))


@dataclass(frozen=True, repr=False)
class CheckReport(Result):
    """A row for each call, in the order given."""

    rows: tuple[CheckRow, ...]
    compared: str
    """What with what, and on which inputs."""
    metric: str
    standard: str
    """What the rows were held to, such as "a limit of 0.05"."""
    limit: float | None = None
    """Of `error`. None where each element was held to a tolerance."""
    skipped: list[str] = field(default_factory=list)
    """A sentence for each check that could not run."""
    warnings: tuple[str, ...] = ()
    """What is amiss even in rows that are ok, such as NaN on both sides."""
    notes: tuple[str, ...] = ()
    """How the samples were read and the steps were fed."""
    overflows: tuple[ValueRange, ...] = ()
    """With `precision="fp16"`: every value whose range on the samples does not fit."""
    bounds: Mapping[str, Any] | None = field(default=None, compare=False, metadata=LIVE_ONLY)
    """The metric and the bounds, as `compare` and `blame` take them. None in a saved report."""

    @property
    def ok(self) -> bool:
        """Whether every row is."""
        return all(row.ok for row in self.rows)

    @property
    def worst(self) -> CheckRow:
        """Of the rows that are not ok, or else of all, the one with the largest error."""
        return max(self.rows, key=lambda row: row.rank)

    @property
    def headline(self) -> str:
        """The verdict, what it rests on, and all that qualifies it."""
        wrong = sum(row.checked and not row.ok for row in self.rows)
        unchecked = sum(not row.checked for row in self.rows)
        total, counts = counted(len(self.rows), "row"), []
        if wrong:
            counts.append(f"{wrong:,} of {total} {'is' if wrong == 1 else 'are'} wrong.")
        if unchecked:
            counts.append(f"{unchecked:,} of {total} could not be checked.")
            counts += [row.cause for row in self.rows if row.recompiled and not row.checked][:1]
        if empty := sum(row.verdict == "no number" for row in self.rows):
            counts.append(f"In {empty:,} of {total}, no number could be compared.")
        sentences = counts or [
            "The outputs agree." if len(self.rows) == 1 else f"All {total} agree."
        ]
        if again := sum(row.recompiled is not None and row.checked for row in self.rows):
            sentences.append(f"{again:,} of {total} {'recompiles' if again == 1 else 'recompile'}.")
        if measured := [row for row in self.rows if row.checked and not math.isnan(row.error)]:
            most = max(measured, key=lambda row: row.rank[2])
            figure = f"{self.metric} {most.error:.3g}"
            figure = f"largest {figure} ({most.name})" if len(self.rows) > 1 else figure
            sentences.append(f"{self.compared}: {figure}, held to {self.standard}.")
        if self.skipped and not unchecked:
            sentences.append(f"{counted(len(self.skipped), 'check')} could not run.")
        return printable(" ".join([*sentences, *self.warnings[:2]]))

    def table(self) -> Table:
        return self._table(self.rows, [])

    def _table(self, rows: "tuple[CheckRow, ...] | list[CheckRow]", notes: list[str]) -> Table:
        def cells(row: CheckRow) -> tuple[Any, ...]:
            said = " ".join([row.cause.partition("\n")[0], *row.notes]).strip()
            return row.name, row.verdict, row.error if row.checked else None, said or None

        return Table(
            self.headline,
            ("row", "verdict", "error", "note"),
            [Row(cells(row)) for row in rows],
            {"error": "{:.3g}".format},
            [*notes, *self.warnings[2:], *(f"Skipped: {s}" for s in self.skipped), *self.notes],
        )

    def _summary(self) -> Table:
        if len(self.rows) <= _SHOWN_ROWS:
            return self.table()
        worst = sorted(self.rows, key=lambda row: row.rank, reverse=True)[:_SHOWN_ROWS]
        more = f"These are the {_SHOWN_ROWS} worst rows: print(….table()) shows them all."
        return self._table(worst, [more])

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

    def to_dict(self) -> dict[str, Any]:
        names = ("ok", "headline", "metric", "standard", "limit", "skipped", "warnings", "notes")
        return dict(plain({name: getattr(self, name) for name in names})) | {
            "overflows": [asdict(each) for each in self.overflows],
            "worst": self.worst.to_dict(),
            "rows": [row.to_dict() for row in self.rows],
        }
