"""Commands of the stepper and the inspector."""

from typing import Literal

from gdebug.errors import RunError
from gdebug.execution.stepper import Run
from gdebug.ui.commands.base import CommandGroup, command
from gdebug.ui.documents.values import inspected_document, parse_number
from gdebug.ui.protocol.values import InspectedDoc, WindowRequest

Move = Literal["step", "back", "step_into", "step_over", "step_out", "resume", "restart", "goto"]


class SteppingCommands(CommandGroup):
    def _run_on(self, graph: str, follow: bool = True) -> Run:
        return self._engine.cursor.run_on(self._engine.snapshot(), graph, follow)

    @command("Running")
    def move(self, graph: str, how: Move, node: str | None = None) -> None:
        """`goto` with no node goes back to the start."""
        run = self._run_on(graph)
        try:
            if how != "goto":
                getattr(run, how)()
            elif node is None:
                run.back(run.position)
            else:
                run.goto(node)
        except RunError:
            if run.error is None:
                raise
        finally:
            self._page.show_run()

    @command()
    def breakpoint(
        self,
        graph: str,
        remove: str | None = None,
        node: str | None = None,
        op: str | None = None,
        scope: str | None = None,
        nonfinite: bool = False,
    ) -> None:
        run = self._run_on(graph, follow=False)
        if remove is None:
            run.break_on(node, op, scope, nonfinite)
        else:
            self._engine.cursor.runs[graph].remove_breakpoint(remove)
        self._page.show_run()

    @command()
    def replace(self, graph: str, value: str, text: str) -> None:
        number = parse_number(text)
        self._run_on(graph).replace(value, number)

    @command()
    def inspect(
        self, graph: str, value: str, window: WindowRequest, node: str | None = None
    ) -> InspectedDoc | None:
        """A summary and a window of a value, or None if no run has reached it."""
        now = self._engine.snapshot()
        if (run := self._engine.cursor.run_of(now, graph)) is None:
            chosen = now.graph(graph)
            known = chosen.values.get(value)
            if known is None or not (known.is_constant or known.kind == "input"):
                return None
            run = Run(chosen, now.subject.executor(chosen), 0, lambda _run: None)
        return inspected_document(run, value, node, window)
