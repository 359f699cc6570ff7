"""The result of `session.tune()`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from gdebug.check.report import CheckReport
from gdebug.errors import printable
from gdebug.graph.model import LIVE_ONLY
from gdebug.tables import Result, Row, Table, counted, format_bytes, format_seconds, plain
from gdebug.verdicts.float16.ranges import ValueRange, describe_ranges

_NAMED = 8


@dataclass(frozen=True)
class PrecisionPlan:
    """One model that the search ran on every sample."""

    error: float
    """The largest on any sample."""
    seconds: float | None
    """For one call. None if the search was cancelled before it was timed."""
    nbytes: int
    block: list[str] = field(repr=False)
    """The nodes of your model that stay in float32."""
    options: Mapping[str, Any]
    """`settings` without the calibration samples."""
    is_checked: bool = False
    """Its error is that of the real quantizer's model, and not of a trial."""
    _calibration: Any = field(default=None, repr=False, compare=False, metadata=LIVE_ONLY)

    @property
    def settings(self) -> dict[str, Any]:
        """`session.configure(**plan.settings)` applies it."""
        return {**self.options, **({"calibration": self._calibration} if self._calibration else {})}

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        names = ("error", "seconds", "nbytes", "block", "options", "is_checked")
        return dict(plain({name: getattr(self, name) for name in names}))


@dataclass(frozen=True)
class LayerEffect:
    name: str
    op: str
    effect: float
    """The outputs' error if this layer alone leaves float32, on the hardest samples."""
    nodes: tuple[str, ...] = field(repr=False)


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """The plan that was applied or, if none meets the limit, the one that came nearest."""

    ok: bool
    """Whether a plan meets the limit on every sample, as the real quantizer makes it."""
    precision: str
    metric: str
    limit: float
    samples: int
    plan: PrecisionPlan | None
    """None if the search was cancelled before one had run, or if float16 fits no node."""
    frontier: tuple[PrecisionPlan, ...]
    """The plans that no other betters in error, time and size at once, the most accurate first."""
    layers: tuple[LayerEffect, ...]
    """The most harmful first."""
    float_seconds: float | None
    float_bytes: int
    untuned_error: float | None
    """With the settings that the search began from."""
    code: str = ""
    """Python that makes the same model without gdebug. Empty unless `ok`."""
    overflows: tuple[ValueRange, ...] = ()
    """For fp16: every value whose range on the samples does not fit."""
    warnings: tuple[str, ...] = ()
    cancelled: bool = False
    trials: int = 0
    time_noise: float | None = None
    """How far the plan's time may be off, as a share of it."""
    worst_sample: str = ""
    layer_metric: str = ""
    """Of the layers' effects: the relative error, where `metric` cannot tell them apart."""
    pinned: tuple[str, ...] = ()
    """What `block=` held of your own, which every plan keeps."""
    report: CheckReport | None = None
    """The last check, a row for each sample."""

    @property
    def block(self) -> list[str]:
        """The nodes of your model that stay in float32."""
        return list(self.plan.block) if self.plan else []

    @property
    def error(self) -> float:
        """The largest on any sample."""
        return self.plan.error if self.plan else float("inf")

    @property
    def settings(self) -> dict[str, Any]:
        """As `configure` takes them."""
        return self.plan.settings if self.plan else {}

    @property
    def finding(self) -> str:
        """The headline without its warnings."""
        plan, on = self.plan, f"on {counted(self.samples, 'sample')}"
        start = "The search was cancelled. " * self.cancelled
        if plan is None:
            unfit = "No fp16 plan exists, as every node touches a value that needs float32."
            return (
                f"{start}{'No plan had run yet.' if self.cancelled else unfit} Nothing was changed."
            )
        figure = f"largest {self.metric} {plan.error:.3g}"
        figure += f" ({self.worst_sample})" * (not self.ok and self.samples > 1)
        figure += f", with {counted(len(plan.block), 'node')} kept in float32"
        if not self.ok:
            figure += " in a trial that the real quantizer did not confirm" * (
                plan.error <= self.limit
            )
            return (
                f"{start}No {self.precision} plan {'so far ' * self.cancelled}meets the limit of "
                f"{self.limit:g} {on}. The nearest has {figure}. Nothing was changed."
            )
        costs = f"{plan.nbytes / self.float_bytes:.0%} of float32's size"
        if plan.seconds and self.float_seconds:
            share = plan.seconds / self.float_seconds
            costs += f" and {share:.0%} ± {share * (self.time_noise or 0):.0%} of its time"
        what = f"The best {self.precision} plan so far" if self.cancelled else self.precision
        return f"{start}{what} meets the limit of {self.limit:g} {on}: {figure}. It takes {costs}."

    @property
    def headline(self) -> str:
        """The verdict with its figures, and all that qualifies it."""
        return printable(" ".join([self.finding, *self.warnings]))

    def table(self) -> Table:
        def cells(plan: PrecisionPlan) -> tuple[Any, ...]:
            mark = ("applied" if self.ok else "nearest") if plan == self.plan else None
            return mark, plan.error, plan.seconds, plan.nbytes, len(plan.block), words_for(plan)

        rows = [Row(cells(plan)) for plan in self.frontier]
        rows.insert(0, Row(("float32", None, self.float_seconds, self.float_bytes, None, None)))
        worst = ", ".join(f"{layer.name} ({layer.effect:.2g})" for layer in self.layers[:3])
        kept = ", ".join(self.block[:_NAMED]) + ", … (.block has all)" * (len(self.block) > _NAMED)
        notes = [
            ""
            if self.untuned_error is None
            else f"Untuned, the error is {self.untuned_error:.3g}.",
            worst
            and f"The {self.layer_metric} if one layer alone is in {self.precision}: {worst}.",
            describe_ranges(self.overflows),
            kept and f"In float32: {kept}",
        ]
        return Table(
            self.headline,
            ("plan", "error", "time", "size", "blocked", "settings"),
            rows,
            {"error": "{:.3g}".format, "time": format_seconds, "size": format_bytes},
            [note for note in notes if note],
        )

    def to_dict(self) -> dict[str, Any]:
        names = ["ok", "headline", "precision", "metric", "limit", "samples", "error", "block"]
        names += ["float_seconds", "float_bytes", "untuned_error", "warnings", "cancelled"]
        data = {
            name: getattr(self, name)
            for name in (*names, "trials", "time_noise", "worst_sample", "layer_metric", "code")
        }
        data |= {
            "plan": self.plan and self.plan.to_dict(),
            "frontier": [plan.to_dict() for plan in self.frontier],
            "layers": [asdict(layer) for layer in self.layers],
            "overflows": [asdict(each) for each in self.overflows],
        }
        return dict(plain(data))


def words_for(plan: PrecisionPlan) -> str:
    """Its quantizer's settings, without those that are off or empty."""
    words = (
        name if value is True else f"{name}={'+'.join(value) if isinstance(value, list) else value}"
        for name, value in plan.options.items()
        if value and name not in ("precision", "block")
    )
    return ", ".join(words)
