"""Commands that compute a result, or follow one."""

from contextlib import nullcontext, suppress
from typing import Any

from gdebug.engine.analyses import ANALYSES
from gdebug.engine.switches import choose_faster
from gdebug.engine.tuning import set_blocked, tune_and_apply
from gdebug.errors import CrashError, OptimizerError, UsageError
from gdebug.flags import parse_sweep
from gdebug.progress import report
from gdebug.ui.commands.base import CommandGroup, command, judged_by
from gdebug.ui.variables import redefined

_SHOWN_IN_THE_PANE = (OptimizerError, CrashError)


class AnalysisCommands(CommandGroup):
    @command("Working", cancel_on_change=True)
    def analyze(self, name: str) -> None:
        """Of the graphs that the panes show. Its result arrives as a document."""
        if name not in ANALYSES:
            raise UsageError(f'There is no analysis "{name}". Reload the page.')
        analysis, now = ANALYSES[name], self._engine.snapshot()
        report(analysis.label)
        if analysis.needs == "profile":
            self._page.background.wait()  # its work would show in the timings
        graphs = self._page.panes.shown[::-1] if analysis.is_per_graph else ["optimized"]
        bounds = self._bounds() if analysis.keyed_by else {}
        rounds = [self._engine.refine(name, now, graph, **bounds) for graph in graphs]
        for results in rounds * 2:  # a first answer for each graph, and then a better one
            is_drawn = self._page.documents.get("right") is not None
            with nullcontext() if is_drawn or len(rounds) == 1 else suppress(*_SHOWN_IN_THE_PANE):
                next(results, None)
        if analysis.needs == "recompute":
            self._page.show_plan(now)

    def _bounds(self) -> dict[str, Any]:
        """Those of the last check, so that a row which failed it does not agree here."""
        mode, stored = self._engine.snapshot().base.mode, self._engine.results.all()
        reports = [s.value for s in stored if s.name == "check" and s.config.mode == mode]
        bounds = (reports[-1].bounds if reports else None) or {}
        return {name: redefined(bound) for name, bound in bounds.items()}

    @command("Checking", cancel_on_change=True, may_export=True)
    def check(self, samples: str, sweep: str, steps: str, metric: str, limit: str) -> None:
        """Each is as it was typed, and '' leaves the default."""
        try:
            count = int(steps.strip() or 1)
        except ValueError:
            raise UsageError("Steps are a whole number.") from None
        asked, now = judged_by(samples, metric, limit), self._engine.snapshot()
        self._engine.analyze(
            "check", now, dims=parse_sweep([sweep] if sweep.strip() else []), steps=count, **asked
        )

    @command("Changing the inputs", changes_config=True, may_export=True)
    def follow(self, row: int) -> None:
        """Make a row of the report the session's input."""

        def change() -> None:
            rows = self._stored("check", "optimized").rows
            if not 0 <= row < len(rows):
                raise UsageError(f"The report has no row {row}.")
            self._engine.configure({"inputs": rows[row].inputs})

        self._change(change)

    @command("Timing the switches", cancel_on_change=True, may_export=True)
    def faster(self, samples: str, metric: str, limit: str) -> None:
        """The check of each winner is as the Check tab has it typed."""
        asked = judged_by(samples, metric, limit)
        self._page.background.wait()  # its work would show in the timings
        choose_faster(self._engine, **asked)

    @command("Tuning", may_export=True)
    def tune(self, samples: str, metric: str, limit: str) -> None:
        """Each is as it was typed. Cancel ends it with the best plan so far."""
        asked = judged_by(samples, metric, limit)
        self._page.background.wait()
        tune_and_apply(self._engine, **asked)

    @command("Changing the setting", changes_config=True)
    def adopt(self, plan: int) -> None:
        """Apply a plan of the tuning's frontier."""

        def change() -> None:
            plans = self._stored("tune", "optimized").frontier
            if not 0 <= plan < len(plans):
                raise UsageError(f"The frontier has no plan {plan}.")
            self._engine.configure(plans[plan].settings)

        self._change(change)

    @command("Changing the setting", changes_config=True)
    def block(self, entries: list[str], on: bool) -> None:
        """Keep exported nodes, scopes or op types in float32, or no longer."""
        self._change(lambda: set_blocked(self._engine, entries, on))
