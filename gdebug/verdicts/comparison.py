"""The result of `session.compare()`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from gdebug.tables import Result, Row, Table, counted, plain
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.verdicts.eager import ExportCheck
from gdebug.verdicts.float16.ranges import ValueRange, describe_ranges
from gdebug.verdicts.judgement import NOT_RECORDED, Judgement, headline_of

Status = Literal["agrees", "wrong", "no effect", "aligned", "not comparable"]
_PRINTED_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class ComparedValue(Deviation):
    """One value that both graphs have. `name` is the exported graph's, `node` the other's."""

    name: str
    node: str | None
    scope: str
    status: Status
    """`no effect`: it differs, but no output shows it. `aligned`: one random draw served both."""
    added: float = 0.0
    """How much more relative error it has than the shared values before it."""
    exported_node: str | None = None
    """Behind a lossy stage or a second model: the node of your own model that gives it."""

    @property
    def ok(self) -> bool:
        return self.status != "wrong"

    @property
    def layer(self) -> str:
        return self.scope or self.exported_node or self.node or self.name

    def deviation(self) -> Deviation:
        return Deviation(**{each.name: getattr(self, each.name) for each in fields(Deviation)})

    def incomparable(self) -> Self:
        return replace(self, verdict="none", wrong=0, added=0.0, status="not comparable")


@dataclass(frozen=True)
class Suspect:
    """A value of the exported graph, with the outputs' relative error if it alone is lossy."""

    value: str
    node: str
    layer: str
    effect: float


@dataclass(frozen=True)
class Layer:
    name: str
    added: float
    """The relative error that the layer's nodes add."""
    effect: float | None = None
    """The largest effect of one of its values on the outputs, where that was measured."""


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Every value that the two graphs share, in the order in which the right one computes them."""

    rows: tuple[ComparedValue, ...]
    first_bad: str | None
    """The earliest wrong value that leads to a wrong output. Behind a lossy stage, the value whose
    error does the outputs most harm."""
    export: ExportCheck | None
    """For a PyTorch model: the exported graph against eager mode."""
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    """What rounding explains of each output."""
    judgement: Judgement | None = None
    """None in a result that an earlier version saved."""
    suspects: tuple[Suspect, ...] = ()
    """Measured where a lossy stage goes over the limit. The most harmful is first."""

    @property
    def ok(self) -> bool:
        """Whether the outputs agree: with each other, and with eager PyTorch."""
        if (judged := self.judgement) and (
            judged.refusal or judged.vacuous or judged.has_no_finite_value
        ):
            return False
        return self.first_bad is None and (self.export is None or self.export.ok)

    @property
    def error(self) -> float | None:
        """The outputs' relative L2 error, or their error by the `metric` that was given."""
        return self.judgement.error if self.judgement else None

    @property
    def skipped(self) -> list[str]:
        """A sentence for each check that could not run."""
        return list(self.judgement.skipped) if self.judgement else [NOT_RECORDED]

    @property
    def overflows(self) -> tuple[ValueRange, ...]:
        """With `precision="fp16"`: every value whose range does not fit."""
        return self.judgement.overflows if self.judgement else ()

    @property
    def layers(self) -> list[Layer]:
        """Scopes (or nodes, where there are none), the most harmful first: by their effect on the
        outputs where that was measured, and then by the error that they add."""
        added: dict[str, float] = {}
        for row in self.rows:
            added[row.layer] = added.get(row.layer, 0.0) + row.added
        measured: dict[str, Layer] = {}
        for suspect in self.suspects:
            layer = Layer(suspect.layer, added.get(suspect.layer, 0.0), suspect.effect)
            measured.setdefault(suspect.layer, layer)
        rest = (Layer(*pair) for pair in added.items() if pair[1] > 0 and pair[0] not in measured)
        return [*measured.values(), *sorted(rest, key=lambda layer: -layer.added)]

    @property
    def finding(self) -> str:
        """The first sentence of the headline."""
        checked = counted(sum(row.status != "not comparable" for row in self.rows), "shared value")
        is_exported_wrongly = self.export is not None and not self.export.ok
        if self.first_bad is not None:
            where = "most of all" if self.suspects else "first"
            more = f" {self.export}" if is_exported_wrongly else ""
            return f'The graphs differ, {where} at "{self.first_bad}" ({checked} checked).{more}'
        if is_exported_wrongly:
            return str(self.export)
        if self.judgement and (why := self.judgement.refusal or self.judgement.vacuous):
            return f"Not checked: {why}"
        if any(row.status == "not comparable" and row.name in self.tolerances for row in self.rows):
            return f"An output is random, and not comparable ({checked} checked)."
        if self.judgement and self.judgement.is_empty:
            return "No number of the outputs could be compared."
        return f"The outputs agree ({checked} checked)."

    @property
    def headline(self) -> str:
        """The verdict: what was compared with what, on which inputs, and how far apart they are."""
        if (judged := self.judgement) is None:
            return self.finding
        return headline_of(self.finding, judged.basis, judged.warnings, judged.skipped)

    def _leading_rows(self) -> list[ComparedValue]:
        """The outputs, the cause, the other wrong values, and then the rest."""

        def rank(row: ComparedValue) -> tuple[bool, ...]:
            return row.name not in self.tolerances, row.name != self.first_bad, row.ok

        rows = sorted(self.rows, key=lambda row: (*rank(row), row.status != "no effect"))
        outputs = [row for row in rows if row.name in self.tolerances]
        cause = [row for row in rows[len(outputs) :] if row.name == self.first_bad]
        most = _PRINTED_ROWS // 2  # a decoder has dozens of outputs
        return [*outputs[:most], *cause, *outputs[most:], *rows[len(outputs) + len(cause) :]]

    def table(self) -> Table:
        def cells(row: ComparedValue) -> tuple[Any, ...]:
            kind = row.expected if row.expected == row.actual else f"{row.expected} → {row.actual}"
            counts = (f"{a:,} → {b:,}" if a or b else None for a, b in (row.nan, row.inf))
            return row.name, row.status, kind, row.absolute, row.relative, row.cosine, *counts

        if self.suspects:
            worst = ", ".join(
                f"{layer.name} ({layer.effect:.2g})" for layer in self.layers[:3] if layer.effect
            )
            worst = f"The outputs' error if one layer alone is lossy: {worst}."
        else:
            worst = ", ".join(f"{layer.name} (+{layer.added:.2g})" for layer in self.layers[:3])
            worst = worst and f"Most error is added by {worst}."
        export = str(self.export) if self.export and self.export.ok else ""
        notes = [export, worst, describe_ranges(self.overflows)]
        notes += [*(f"Skipped: {sentence}" for sentence in self.skipped)]
        return Table(
            self.headline,
            ("value", "status", "type", "absolute", "relative", "cosine", "nan", "inf"),
            [Row(cells(row)) for row in self._leading_rows()],
            {"cosine": "{:.6f}".format},
            [note for note in notes if note],
        )

    def __repr__(self) -> str:
        return str(self.table().head(_PRINTED_ROWS))

    def _repr_html_(self) -> str:
        return self.table().head(_PRINTED_ROWS)._repr_html_()

    def to_dict(self) -> dict[str, Any]:
        export = self.export and {
            "ok": self.export.ok,
            "text": str(self.export),
            **asdict(self.export),
        }
        data = {
            "ok": self.ok,
            "first_bad": self.first_bad,
            "headline": self.headline,
            "finding": self.finding,
            "basis": self.judgement.basis if self.judgement else "",
            "error": self.error,
            "limit": self.judgement and self.judgement.limit,
            "warnings": self.judgement.warnings if self.judgement else (),
            "skipped": self.skipped,
            "export": export,
            "overflows": [asdict(each) for each in self.overflows],
            "rows": [asdict(row) for row in self.rows],
            "layers": [asdict(layer) for layer in self.layers],
        }
        return dict(plain(data))
