"""`session.recompute`: choosing a plan for a training step, and taking it to training."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Integral
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.backend.planner import Loop, Plan, Planner, Point
from gdebug.errors import BudgetError, UsageError
from gdebug.files import SourceFiles, write_whole
from gdebug.progress import current_task
from gdebug.recompute.budget_planner import BudgetPlanner
from gdebug.recompute.cards.footprint import Footprint
from gdebug.recompute.cards.iteration import Iteration
from gdebug.recompute.cards.largest import Largest, largest
from gdebug.recompute.checkpoint_code import checkpoint_code
from gdebug.recompute.options import RecomputeOption, config_text, options_of
from gdebug.recompute.ortmodule import Environment, environment
from gdebug.recompute.parse import parse_size
from gdebug.recompute.plan_code import plan_code
from gdebug.recompute.plans import switched
from gdebug.recompute.report import full_figures, options_table
from gdebug.recompute.step import PlannedStep
from gdebug.tables import Result, Table, format_bytes

Followed = Callable[[], AbstractContextManager[None]]
"""A context that shows the progress of slow work."""


class Recompute(Result):
    """Iterate over it for the options, or index it by id. All its figures are predicted."""

    def __init__(
        self,
        step: Callable[[], PlannedStep],
        set_plan: Callable[..., None],
        sources: SourceFiles | None = None,
        followed: Followed = nullcontext,
    ) -> None:
        self._step, self._set_plan, self._sources = step, set_plan, sources
        self._followed = followed

    def _planner(self) -> Planner:
        return self._step().planner

    def _adopt(
        self, step: PlannedStep, plan: Plan, level: int | None = None, **more: Any
    ) -> "Recompute":
        level = step.config.recompute_level if level is None else level
        self._set_plan(step.config.mode, step.planner.settled(plan), level, **more)
        return self

    def __iter__(self) -> Iterator[RecomputeOption]:
        return options_of(self._step)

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
        raise self._step().unknown(f'There is no recompute option "{id}".', id)

    def enable(self, id: str, count: int = -1) -> "Recompute":
        """Recompute the first `count` occurrences of an option (-1: all), or one activation."""
        if not isinstance(count, Integral) or count < -1:
            raise UsageError(f"count is a whole number, or -1 for all, not {count!r}.")
        step = self._step()
        return self._adopt(step, switched(step.plan, step.occurrences(id, count), count))

    def disable(self, id: str) -> "Recompute":
        """Keep the activations of an option, or one activation."""
        return self.enable(id, 0)

    def reset(self) -> "Recompute":
        """Recompute nothing."""
        return self._adopt(self._step(), Plan())

    def configure(self, text: str = "", *, level: int = 0) -> "Recompute":
        """Replace the plan. One bad entry changes nothing.

        `text` is `id:strategy:count,…`, with strategy 0 for off and 1 for recompute, and count -1
        for all. Level 1 begins with every option within each layer. ONNX Runtime also has
        strategy 2 and level 2: its compromised recompute.
        """
        step = self._step()
        return self._adopt(step, step.configured(text, level), level)

    @property
    def level(self) -> int:
        """1 while every option within each layer is on, 2 with the compromised ones too, else 0.

        It can be set.
        """
        return self._step().level

    @level.setter
    def level(self, level: int) -> None:
        self.configure(level=level)

    @property
    def plan(self) -> Plan:
        """The exact plan, as a set of names. It can be set, to a point of `frontier()` too."""
        return self._step().plan

    @plan.setter
    def plan(self, plan: Iterable[str] | Point) -> None:
        if isinstance(plan, str):
            raise UsageError(f'A plan is a set of names. For the text "{plan}", use configure().')
        self._adopt(self._step(), plan.plan if isinstance(plan, Point) else Plan(plan))

    @property
    def config(self) -> str:
        """The chosen options as `configure` takes them. A plan from `fit` can be finer."""
        return config_text(self._step())

    def environment(self, path: str | os.PathLike[str] = "recompute.json") -> Environment:
        """The variables that give ORTModule this plan. `save_config` writes the file at `path`.

        It is a dict. Its `.caveats`, also given as a warning, say where ORTModule would differ.
        """
        if self._planner().can_pick or isinstance(self._planner(), BudgetPlanner):
            raise UsageError('These variables are ORTModule\'s, and need target="onnx".')
        found = environment(self._step(), self.level, os.fspath(path))
        if found.caveats and current_task() is None:  # the page shows them itself
            warnings.warn(" ".join(found.caveats), stacklevel=2)
        return found

    def save_config(self, path: str | os.PathLike[str]) -> None:
        """Write `config` as the JSON list that ONNX Runtime's memory optimizer reads."""
        entries = list(filter(None, self.config.split(",")))
        write_whole(path, json.dumps(entries).encode(), self._sources)

    @property
    def peak_bytes(self) -> int:
        """`session.memory().peak_bytes`: activations, gradients and scratch space."""
        return self._planner().price(self.plan).peak_bytes

    @property
    def extra_flops(self) -> int:
        """What the repeats add to one step."""
        return self._planner().price(self.plan).extra_flops

    def footprint(
        self, optimizer: Any = "adam", accumulate: int = 1, *, margin: int | str | None = None
    ) -> Footprint:
        """All that a card holds over one iteration: `accumulate` steps, and the optimizer's.

        `optimizer` is sgd, momentum, adam, adamw, adamw_fused or adafactor, or a function from the
        trained parameters to any torch optimizer, or to a list of them. `margin` is what to leave
        free beyond the total, in place of the rule of thumb that `plan_for` has.
        """
        step = self._step()
        return Iteration(step, Loop(optimizer, accumulate, margin)).footprint(step.plan)

    def frontier(self) -> Sequence[Point]:
        """The best plans that were found, from the cheapest to the one with the lowest peak."""
        return self._planner().frontier()

    def fit(
        self,
        budget: int | str | None = None,
        *,
        total: int | str | None = None,
        optimizer: Any = "adam",
        accumulate: int = 1,
        margin: int | str | None = None,
    ) -> "Recompute":
        """Take the cheapest plan that can be found whose peak is at most `budget`.

        `total` is a whole card instead, and bounds the `footprint` with its margin. If nothing
        fits, `BudgetError` gives the lowest peak, and the plan stays.
        """
        if (budget is None) == (total is None):
            raise UsageError('fit takes a budget for the peak, or total="24 GiB" for a whole card.')
        step = self._step()
        iteration = Iteration(step, Loop(optimizer, accumulate, margin))
        if total is not None:
            plan = iteration.fit(room := iteration.room(card := parse_size(total)))
            if iteration.total(plan) > room:
                raise iteration.refusal(plan, card)
            return self._adopt(step, plan, loop=iteration.loop)
        asked, point = parse_size(budget), step.planner.price(Plan())
        point = point if point.peak_bytes <= asked else step.planner.fit(asked)
        if (lowest := point.peak_bytes) > asked:
            raise BudgetError(
                f"No plan fits in {format_bytes(asked)}. The lowest reachable peak is "
                f"{format_bytes(lowest)} ({lowest} bytes). "
                "Try a smaller batch with gradient accumulation, or mixed precision.",
                lowest,
            )
        return self._adopt(step, point.plan)

    def largest(
        self,
        axis: str = "batch",
        *,
        total: int | str,
        optimizer: Any = "adam",
        accumulate: int = 1,
        margin: int | str | None = None,
    ) -> Largest:
        """The largest size along a named axis that fits a card. The other arguments are `fit`'s.

        The session takes that size, and the cheapest plan for it. The result is an int that also
        has `.without_recompute` and `.footprint`. If not even 1 fits, `BudgetError` says why.
        """
        with self._followed():
            first = Iteration(self._step(), Loop(optimizer, accumulate, margin))
            found, iteration, plan = largest(first, axis, parse_size(total))
        self._adopt(iteration.step, plan, loop=iteration.loop, dims=iteration.step.config.dims)
        if found.limit:
            warnings.warn(found.headline, stacklevel=2)
        return found

    def install(self) -> Any:
        """Put this plan on the model itself, in place of any earlier one.

        It runs inside the model's own `forward`, for any shapes, and outlives the session.
        The result's `remove()` takes it off again; it is a context manager too. Between a
        forward pass and its backward pass, write to no weight through `.data`: that is not seen.
        """
        step = self._step()
        return require(step.can.install or step.can.apply)(step.keyed())

    def apply(self) -> Any:
        """A module that trains with this plan, while calls of the model itself stay plain.

        It shares everything with the model, is called as the model is, and outlives the session.
        """
        step = self._step()
        return require(step.can.apply)(step.keyed())

    def code(self, *, compiled: bool = False) -> str:
        """Code that does what `install` does, to the variable `model`, and needs only PyTorch.

        `compiled` adds the part for `torch.compile`. Without it the model runs eagerly, and warns.
        """
        step = self._step()
        if isinstance(step.planner, BudgetPlanner):
            return step.planner.code(step.plan)
        if not step.planner.can_pick:
            raise UsageError('Code for a plan needs target="torch".')
        if step.can.install is not None:
            require(step.can.install)
        return plan_code(step.under(Plan()), step.keyed(), step.planner.price(step.plan), compiled)

    def checkpoint_code(self) -> str:
        """The nearest plain `torch.utils.checkpoint` code, with its predicted cost.

        Where the model can run, the code is first tried on it, against eager's gradients. Its
        comments give the result, and say what it does not keep.
        """
        step = self._step()
        if not step.planner.can_pick:
            raise UsageError('Checkpoint code needs target="torch".')
        now = step.planner.price(step.plan)
        nearest = step.planner.checkpointing(now.peak_bytes if step.plan else 0)
        if nearest is None:
            return "# This model has no layers to checkpoint."
        run = partial(step.can.try_code, step.config)
        return checkpoint_code(step.under(Plan()), nearest, now, step.can.checkpoint_caveats(), run)

    def to_dict(self) -> dict[str, Any]:
        return full_figures(self._step())

    def table(self) -> Table:
        return options_table(self._step())

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except UsageError as error:
            return f"<gdebug.Recompute: {error}>"


def view_of(step: PlannedStep) -> Recompute:
    """For reading one step alone."""

    def refuse(*_arguments: Any, **_more: Any) -> None:
        raise AssertionError("A view changes no plan.")

    return Recompute(lambda: step, refuse)
