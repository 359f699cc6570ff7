"""`session.recompute`: the options of a training step, and the plan that is made of them."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from gdebug.backend.protocol import CONFIG_VARIABLE, LEVEL_VARIABLE, Spec, TrainingBackend
from gdebug.cache import Cache
from gdebug.errors import BudgetError, SetupError, UsageError, suggestion
from gdebug.files import write_whole
from gdebug.graph.model import Graph
from gdebug.recompute.checkpoint_code import checkpoint_code
from gdebug.recompute.footprint import Footprint, footprint
from gdebug.recompute.graph_planner import GraphPlanner
from gdebug.recompute.parse import parse_config, parse_size
from gdebug.recompute.plans import Occurrence, Pattern, Plan, Planner, Point, switched
from gdebug.recompute.runtime_planner import RuntimePlanner
from gdebug.tables import Result, Row, Table, format_bytes, format_flops


@dataclass(frozen=True)
class Step:
    """A training step under the session's present setting."""

    backend: TrainingBackend
    spec: Spec
    optimized: Callable[[Spec], Graph]

    def under(self, plan: Plan) -> Graph:
        return self.optimized(replace(self.spec, recompute=plan))


@dataclass(frozen=True, eq=False)
class RecomputeOption:
    """The activations that one pattern of ops makes. Figures are for all its occurrences."""

    id: str
    count: int
    saved_bytes: int
    """How much less is kept for the backward pass."""
    flops: int
    strategy: int
    occurrences: tuple[Occurrence, ...] = field(repr=False)
    _pattern: Pattern = field(repr=False)
    _owner: "Recompute" = field(repr=False)

    @property
    def chosen(self) -> int:
        """How many of its occurrences are recomputed."""
        plan = self._owner._step().spec.recompute
        return sum(occurrence.name in plan for occurrence in self.occurrences)

    @property
    def enabled(self) -> bool:
        """Whether any of its occurrences is recomputed."""
        return self.chosen > 0

    @property
    def formula(self) -> str:
        """The bytes saved in terms of the input sizes: `batch × seq × 12288`."""
        return self._owner._planner().formula(self._pattern)

    @property
    def peak_change(self) -> int:
        """The peak with it on less the peak with it off. For torch the rest of the plan stays as
        it is; for ONNX Runtime it is judged alone."""
        return self._owner._planner().peak_change(self._owner.plan, self._pattern)

    @property
    def stated_bytes(self) -> int | None:
        """The saving that ONNX Runtime's memory optimizer itself states; `formula` is its too."""
        return self._pattern.stated_bytes


class Recompute(Result):
    """Iterate over it for the options, or index it by id. All its figures are predicted."""

    def __init__(self, step: Callable[[], Step], set_plan: Callable[[Plan], None]) -> None:
        self._step, self._set_plan = step, set_plan
        self._planners: Cache[Graph, Planner] = Cache(4)
        self._level = 0
        """The last one asked for. Two levels can come to the same plan."""

    def _planner(self) -> Planner:
        step = self._step()
        graph, backend = step.under(Plan()), step.backend

        def make() -> Planner:
            if backend.clusters(step.spec, False) is None:
                return GraphPlanner(graph, lambda: backend.formulas(step.spec))
            return RuntimePlanner(
                lambda within: backend.clusters(step.spec, within) or (), step.under
            )

        return self._planners.get(graph, make)

    def _adopt(self, plan: Plan) -> "Recompute":
        self._set_plan(self._planner().settled(plan))
        return self

    def __iter__(self) -> Iterator[RecomputeOption]:
        for pattern in self._planner().patterns:
            found = pattern.occurrences
            saved, flops = sum(o.saved_bytes for o in found), sum(o.flops for o in found)
            yield RecomputeOption(
                pattern.id, len(found), saved, flops, pattern.strategy, found, pattern, self
            )

    def __len__(self) -> int:
        return len(self._planner().patterns)

    def __contains__(self, id: object) -> bool:
        return any(option.id == getattr(id, "id", id) for option in self)

    def __getitem__(self, id: str | int) -> RecomputeOption:
        if isinstance(id, int):
            return list(self)[id]
        for option in self:
            if option.id == id:
                return option
        raise self._unknown(f'There is no recompute option "{id}".', id)

    def _unknown(self, problem: str, id: object) -> UsageError:
        near = suggestion(id, (pattern.id for pattern in self._planner().patterns))
        return UsageError(problem + (near or " print(session.recompute) lists them."))

    def _occurrences(
        self, id: Any, count: int = -1, strategy: int | None = None
    ) -> Sequence[Occurrence]:
        """Those of an option, or the one that makes an activation."""
        planner, id = self._planner(), getattr(id, "id", getattr(id, "name", id))
        matching = [p for p in planner.patterns if p.id == id and strategy in (None, p.strategy)]
        everyone = (o for pattern in planner.patterns for o in pattern.occurrences)
        single = [o for o in everyone if planner.can_pick and isinstance(id, str) and id in o.owns]
        found = matching[0].occurrences if matching else single
        if not found:
            how = f" with strategy {strategy}" if id in self else ""
            raise self._unknown(f'There is no recompute option "{id}"{how}.', id)
        if not planner.can_pick and 0 < count < len(found):
            raise UsageError(
                f'This runtime recomputes every occurrence of "{id}" whatever the count, so '
                f'{count} of {len(found)} cannot be had. Use -1, or target="torch".'
            )
        return found

    def enable(self, id: str, count: int = -1) -> "Recompute":
        """Recompute the first `count` occurrences of an option (-1: all), or one activation."""
        if not isinstance(count, Integral) or count < -1:
            raise UsageError(f"count is a whole number, or -1 for all, not {count!r}.")
        return self._adopt(switched(self.plan, self._occurrences(id, count), count))

    def disable(self, id: str) -> "Recompute":
        """Keep the activations of an option, or one activation."""
        return self._adopt(switched(self.plan, self._occurrences(id), 0))

    def reset(self) -> "Recompute":
        """Recompute nothing."""
        return self._adopt(Plan())

    def configure(self, text: str = "", *, level: int = 0) -> "Recompute":
        """Replace the plan. One bad entry changes nothing.

        `text` is `id:strategy:count,…`, with strategy 0 for off and 1 for recompute, and count -1
        for all. Level 1 begins with every option within each layer. ONNX Runtime also has
        strategy 2 and level 2: its compromised recompute.
        """
        plan, self._level = self._configured(text, level), level
        return self._adopt(plan)

    def _default(self) -> Plan:
        text, level, where = self._step().backend.default_plan()
        self._level = level
        try:
            return self._configured(text, level) if text or level else Plan()
        except UsageError as error:
            raise UsageError(f"In {where}: {error}") from None

    def _configured(self, text: str, level: int) -> Plan:
        planner = self._planner()
        if level not in planner.strategies:
            raise UsageError(f"level is one of {list(planner.strategies)} here, not {level!r}.")
        plan = planner.level(level)
        for entry in parse_config(text, planner.strategies):
            try:
                found = self._occurrences(
                    entry.id, entry.count * bool(entry.strategy), entry.strategy or None
                )
            except UsageError as error:
                raise UsageError(f'The entry "{entry.text}" cannot be used. {error}') from None
            plan = switched(plan, found, entry.count if entry.strategy else 0)
        return plan

    @property
    def level(self) -> int:
        """1 while every option within each layer is on, 2 with the compromised ones too, else 0.

        It can be set.
        """
        planner, plan = self._planner(), self.plan
        levels = sorted(planner.strategies, key=lambda level: level != self._level)
        return next(
            (n for n in levels if n and plan and planner.settled(planner.level(n)) == plan), 0
        )

    @level.setter
    def level(self, level: int) -> None:
        self.configure(level=level)

    @property
    def plan(self) -> Plan:
        """The exact plan, as a set of names. It can be set, to a point of `frontier()` too."""
        return self._step().spec.recompute

    @plan.setter
    def plan(self, plan: Iterable[str] | Point) -> None:
        if isinstance(plan, str):
            raise UsageError(f'A plan is a set of names. For the text "{plan}", use configure().')
        self._adopt(plan.plan if isinstance(plan, Point) else Plan(plan))

    @property
    def config(self) -> str:
        """The chosen options as `configure` takes them. A plan from `fit` can be finer."""
        return ",".join(
            f"{option.id}:{option.strategy}:{-1 if chosen == option.count else chosen}"
            for option in self
            if (chosen := option.chosen)
        )

    def environment(self, path: str | os.PathLike[str] = "recompute.json") -> dict[str, str]:
        """The variables that give ORTModule this plan. `save_config` writes the file at `path`."""
        if self._planner().can_pick:
            raise UsageError('These variables are ORTModule\'s, and need target="onnx".')
        level = self.level
        return {LEVEL_VARIABLE: str(level)} | ({} if level else {CONFIG_VARIABLE: os.fspath(path)})

    def save_config(self, path: str | os.PathLike[str]) -> None:
        """Write `config` as the JSON list that ONNX Runtime's memory optimizer reads."""
        write_whole(Path(path), json.dumps(list(filter(None, self.config.split(",")))).encode())

    @property
    def peak_bytes(self) -> int:
        """`session.memory().peak_bytes`: activations, gradients and scratch space."""
        return self._planner().price(self.plan).peak_bytes

    @property
    def extra_flops(self) -> int:
        """What the repeats add to one step."""
        return self._planner().price(self.plan).extra_flops

    def footprint(self, optimizer: str = "adam") -> Footprint:
        """All that a card must hold. `optimizer` is sgd, momentum or adam."""
        return footprint(self._step().under(Plan()), self.peak_bytes, optimizer)

    def frontier(self) -> Sequence[Point]:
        """The best plans that were found, from the cheapest to the one with the lowest peak."""
        return self._planner().frontier()

    def fit(
        self,
        budget: int | str | None = None,
        *,
        total: int | str | None = None,
        optimizer: str = "adam",
    ) -> "Recompute":
        """Take the cheapest plan that can be found whose peak is at most `budget`.

        `total` is a whole card instead, which also holds the weights, the inputs and the
        optimizer's state. If nothing fits, `BudgetError` gives the lowest peak, and the plan stays.
        """
        if (budget is None) == (total is None):
            raise UsageError('fit takes a budget for the peak, or total="24 GiB" for a whole card.')
        planner, held = self._planner(), self.footprint(optimizer)
        asked = parse_size(budget if total is None else total)
        apart = 0 if total is None else held.total_bytes - held.peak_bytes
        point = planner.price(Plan())
        point = point if point.peak_bytes + apart <= asked else planner.fit(asked - apart)
        if (lowest := point.peak_bytes) + apart > asked:
            whole = f", or {format_bytes(lowest + apart)} with weights and optimizer state"
            raise BudgetError(
                f"No plan fits in {format_bytes(asked)}. The lowest reachable peak is "
                f"{format_bytes(lowest)} ({lowest} bytes){whole if apart else ''}. "
                "Try a smaller batch with gradient accumulation, or mixed precision.",
                lowest,
            )
        return self._adopt(point.plan)

    def apply(self) -> Any:
        """A module that trains with this plan, on the model's own parameters.

        It is called as the model is, and outlives the session.
        """
        step = self._step()
        return step.backend.apply(step.spec)

    def checkpoint_code(self) -> str:
        """The nearest plain `torch.utils.checkpoint` code, with its predicted cost."""
        planner = self._planner()
        if not planner.can_pick:
            raise UsageError('Checkpoint code needs target="torch".')
        now = planner.price(self.plan)
        nearest = planner.checkpointing(now.peak_bytes if self.plan else 0)
        if nearest is None:
            return "# This model has no layers to checkpoint."
        return checkpoint_code(nearest, now, self._step().backend.checkpoint_caveats())

    def to_dict(self) -> dict[str, Any]:
        try:
            found = self._figures(with_peaks=True)
        except SetupError:  # a file holds only the plans that had been built
            found = self._figures(with_peaks=False)
        for entry, option in zip(found["options"], self, strict=True):
            entry["formula"] = option.formula
        return found

    def _figures(self, with_peaks: bool) -> dict[str, Any]:
        """All that needs no further look at the model."""
        planner, plan = self._planner(), self.plan
        figures = (
            "id",
            "count",
            "chosen",
            "enabled",
            "strategy",
            "saved_bytes",
            "stated_bytes",
            "flops",
        )
        options = [
            {name: getattr(option, name) for name in figures}
            | {
                "peak_change": option.peak_change if with_peaks else None,
                "occurrences": [
                    {name: getattr(o, name) for name in ("name", "scope", "saved_bytes", "flops")}
                    | {"enabled": o.name in plan}
                    for o in option.occurrences
                ],
            }
            for option in self
        ]
        return {
            "options": options,
            "plan": sorted(plan),
            "config": self.config,
            "level": self.level,
            "peak_bytes": self.peak_bytes,
            "unplanned_peak_bytes": planner.price(Plan()).peak_bytes,
            "extra_flops": self.extra_flops,
            "step_flops": sum(node.flops for node in self._step().under(Plan()).nodes),
            "footprint": asdict(self.footprint()),
        }

    def table(self) -> Table:
        found = self.to_dict()
        rows = [
            Row(
                (
                    o["id"],
                    f"{o['chosen']} of {o['count']}",
                    o["saved_bytes"],
                    o["flops"],
                    o["peak_change"],
                    o["formula"],
                )
            )
            for o in found["options"]
        ]
        peak, before = (format_bytes(found[key]) for key in ("peak_bytes", "unplanned_peak_bytes"))
        share = found["extra_flops"] / max(found["step_flops"], 1)
        return Table(
            f"Predicted peak: {peak}"
            + (f", from {before}, for {share:.1%} more FLOPs" if self.plan else ""),
            ("option", "on", "saves", "costs", "peak", "bytes saved"),
            rows,
            {"saves": format_bytes, "peak": format_bytes, "costs": format_flops},
            [str(self.footprint())],
        )

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except UsageError as error:
            return f"<gdebug.Recompute: {error}>"
