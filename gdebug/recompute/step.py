"""A training step under one config, with its planner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gdebug.backend.capabilities import Recomputing
from gdebug.backend.config import Config
from gdebug.backend.planner import Checkpointing, KeyedPlan, Occurrence, Plan, Planner, Point
from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import Graph
from gdebug.recompute.parse import parse_config
from gdebug.recompute.plan_code import keyed
from gdebug.recompute.plans import switched


@dataclass(frozen=True)
class PlannedStep:
    config: Config
    can: Recomputing
    planner: Planner
    under: Callable[[Plan], Graph]
    """The optimized graph under any plan."""
    resized: Callable[[str, int], "PlannedStep"]
    """The same step, with another size along a named axis."""

    @property
    def plan(self) -> Plan:
        return self.config.recompute

    @property
    def level(self) -> int:
        """The one that the plan stands for, else 0. Two can come to the same plan."""
        planner, plan = self.planner, self.plan
        levels = sorted(planner.strategies, key=lambda level: level != self.config.recompute_level)
        return next(
            (n for n in levels if n and plan and planner.settled(planner.level(n)) == plan), 0
        )

    def keyed(self) -> KeyedPlan:
        precision = getattr(self.config.options, "precision", None)
        return keyed(self.under(Plan()), self.planner.settled(self.plan), precision)

    def unknown(self, problem: str, id: object) -> UsageError:
        near = suggestion(id, (pattern.id for pattern in self.planner.patterns))
        return UsageError(problem + (near or " print(session.recompute) lists them."))

    def occurrences(
        self, id: Any, count: int = -1, strategy: int | None = None
    ) -> Sequence[Occurrence]:
        """Those of an option, or the one that makes an activation."""
        planner, id = self.planner, getattr(id, "id", getattr(id, "name", id))
        named = [pattern for pattern in planner.patterns if pattern.id == id]
        matching = [pattern for pattern in named if strategy in (None, pattern.strategy)]
        everyone = (o for pattern in planner.patterns for o in pattern.occurrences)
        single = [o for o in everyone if planner.can_pick and isinstance(id, str) and id in o.owns]
        found = matching[0].occurrences if matching else single
        if not found:
            how = f" with strategy {strategy}" if named else ""
            raise self.unknown(f'There is no recompute option "{id}"{how}.', id)
        if not planner.can_pick and 0 < count < len(found):
            raise UsageError(
                f'This runtime recomputes every occurrence of "{id}" whatever the count, so '
                f'{count} of {len(found)} cannot be had. Use -1, or target="torch".'
            )
        return found

    def configured(self, text: str, level: int) -> Plan:
        """The plan that a level and an `id:strategy:count` list stand for."""
        planner = self.planner
        if level not in planner.strategies:
            raise UsageError(f"level is one of {list(planner.strategies)} here, not {level!r}.")
        plan = planner.level(level)
        for entry in parse_config(text, planner.strategies):
            count = entry.count if entry.strategy else 0
            try:
                found = self.occurrences(entry.id, count, entry.strategy or None)
            except UsageError as error:
                raise UsageError(f'The entry "{entry.text}" cannot be used. {error}') from None
            plan = switched(plan, found, count)
        return plan


@dataclass(frozen=True)
class Frontier:
    """What the search found. It holds for every plan of one step."""

    points: Sequence[Point]
    checkpointing: Checkpointing | None
    formulas: Mapping[str, str]
    """By option id."""

    @staticmethod
    def of(planner: Planner) -> "Frontier":
        formulas = {pattern.id: planner.formula(pattern) for pattern in planner.patterns}
        return Frontier(planner.frontier(), planner.checkpointing(), formulas)

    def to_dict(self) -> dict[str, Any]:
        return {
            "points": [vars(point) for point in self.points],
            "checkpointing": self.checkpointing and vars(self.checkpointing),
            "formulas": dict(self.formulas),
        }
