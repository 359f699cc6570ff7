"""Commands of the Recompute panel."""

from collections.abc import Callable
from typing import Literal

from gdebug.backend.planner import Loop
from gdebug.recompute.cards.iteration import Iteration
from gdebug.recompute.cards.largest import Largest
from gdebug.ui.commands.base import CommandGroup, command


class PlanningCommands(CommandGroup):
    @command("Planning", changes_config=True, touches_model=False)
    def plan(
        self,
        how: Literal["enable", "disable", "reset", "configure", "fit", "take"],
        id: str = "",
        level: int = 0,
        budget: str | None = None,
        total: str | None = None,
        peak: int = 0,
    ) -> None:
        recompute, loop = self._engine.recompute(), vars(self._engine.snapshot().base.loop)

        def take() -> None:  # by its peak, since a fit may have added points since the drawing
            recompute.plan = next(p for p in recompute.frontier() if p.peak_bytes <= peak)

        changes: dict[str, Callable[[], object]] = {
            "enable": lambda: recompute.enable(id),
            "disable": lambda: recompute.disable(id),
            "reset": recompute.reset,
            "configure": lambda: recompute.configure(level=level),
            "fit": lambda: recompute.fit(budget, total=total, **loop),
            "take": take,
        }
        self._change(changes[how])
        # Before the reply, or the checkbox would show its old state until the redraw.
        self._page.show_plan(self._engine.snapshot())

    @command("Running the optimizer", changes_config=True, touches_model=False)
    def loop(self, optimizer: str | None = None, accumulate: int | None = None) -> None:
        """What is left out stays as it is."""

        def change() -> None:
            step = self._engine.snapshot().step
            old = step.config.loop
            count = old.accumulate if accumulate is None else accumulate
            asked = Loop(optimizer or old.optimizer, count, old.margin)
            level, loop = step.config.recompute_level, Iteration(step, asked).loop
            self._engine.set_plan(step.config.mode, step.plan, level, loop=loop)

        self._change(change)
        self._page.show_plan(self._engine.snapshot())

    @command("Looking for the largest size", changes_config=True)
    def largest(self, axis: str, total: str) -> str:
        loop, found = vars(self._engine.snapshot().base.loop), list[Largest]()
        search = self._engine.recompute().largest
        self._change(lambda: found.append(search(axis, total=total, **loop)))
        self._page.show_plan(self._engine.snapshot())
        return found[0].headline
