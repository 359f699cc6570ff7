"""The result of `session.compare()`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gdebug.tables import Result, Row, Table, counted, plain
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.verdicts.eager import ExportCheck

Status = Literal["agrees", "wrong", "no effect", "aligned", "not comparable"]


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

    @property
    def ok(self) -> bool:
        return self.status != "wrong"


@dataclass(frozen=True)
class Layer:
    name: str
    added: float
    """The relative error that the layer's nodes add."""


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Every value that the two graphs share, in the order in which the right one computes them."""

    rows: tuple[ComparedValue, ...]
    first_bad: str | None
    """The earliest wrong value that leads to a wrong output."""
    export: ExportCheck | None
    """For a PyTorch model: the exported graph against eager mode."""
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    """What was allowed for each output."""

    @property
    def ok(self) -> bool:
        """Whether the outputs agree: with each other, and with eager PyTorch."""
        return self.first_bad is None and (self.export is None or self.export.ok)

    @property
    def layers(self) -> list[Layer]:
        """Scopes (or nodes, where there are none) by the error that they add, most first."""
        sums: dict[str, float] = {}
        for row in self.rows:
            name = row.scope or row.node or row.name
            sums[name] = sums.get(name, 0.0) + row.added
        return sorted((Layer(*p) for p in sums.items() if p[1] > 0), key=lambda layer: -layer.added)

    @property
    def headline(self) -> str:
        """The verdict in one sentence."""
        checked = counted(sum(row.status != "not comparable" for row in self.rows), "shared value")
        if self.first_bad is not None:
            return f'The graphs differ, first at "{self.first_bad}" ({checked} checked).'
        if any(row.status == "not comparable" and row.name in self.tolerances for row in self.rows):
            return f"An output is random, and not comparable ({checked} checked)."
        return f"The outputs agree ({checked} checked)."

    def table(self) -> Table:
        rank = {"wrong": 0, "no effect": 1}
        rows = sorted(self.rows, key=lambda row: rank.get(row.status, 2))

        def cells(row: ComparedValue) -> tuple[Any, ...]:
            kind = row.expected if row.expected == row.actual else f"{row.expected} → {row.actual}"
            counts = (f"{a:,} → {b:,}" if a or b else None for a, b in (row.nan, row.inf))
            return row.name, row.status, kind, row.absolute, row.relative, row.cosine, *counts

        worst = ", ".join(f"{layer.name} (+{layer.added:.2g})" for layer in self.layers[:3])
        notes = [str(self.export or ""), worst and f"Most error is added by {worst}."]
        return Table(
            self.headline,
            ("value", "status", "type", "absolute", "relative", "cosine", "nan", "inf"),
            [Row(cells(row)) for row in rows],
            {"cosine": "{:.6f}".format},
            [note for note in notes if note],
        )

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
            "export": export,
            "rows": [asdict(row) for row in self.rows],
            "layers": [asdict(layer) for layer in self.layers],
        }
        return dict(plain(data))
