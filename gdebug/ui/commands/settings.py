"""Commands that change what the page shows, or the session's settings."""

from typing import Any

from gdebug.backends.stand_in import stand_in_loss
from gdebug.engine.switches import PassList
from gdebug.ui.commands.base import CommandGroup, command
from gdebug.ui.protocol.names import Side
from gdebug.ui.variables import function_named, samples_named


class SettingCommands(CommandGroup):
    @command(is_queued=False)
    def select(self, graph: str = "exported", name: str | None = None) -> None:
        self._engine.cursor.select(graph, self._page.panes.node(graph, name) if name else None)

    @command(is_queued=False)
    def show(self, side: Side, graph: str) -> None:
        self._page.show_in(side, graph)

    @command(is_queued=False)
    def cancel(self) -> None:
        self._page.jobs.cancel(everything=True)

    @command(is_queued=False)
    def resend(self, is_lost: bool) -> None:
        """For a page that may have missed documents while it opened."""
        self._page.resend(is_lost)

    @command(is_queued=False)
    def retry(self) -> None:
        self._page.refresh()

    @command(changes_config=True, touches_model=False)
    def switch(self, names: list[str], on: bool | None) -> None:
        """`on` is None to go back to the defaults."""
        passes = PassList(self._engine)
        if on is None:
            self._change(passes.reset)
        else:
            self._change(lambda: (passes.enable if on else passes.disable)(*names))
        # Before the reply, or the checkbox would show its old state until the redraw.
        self._page.show_state(self._engine.snapshot())

    @command("Changing the setting", changes_config=True, may_export=True)
    def configure(self, settings: dict[str, str | bool | dict[str, int]]) -> None:
        def change() -> None:
            options = self._engine.snapshot().base.options.declared()
            samples = {
                name: samples_named(str(text))
                for name, text in settings.items()
                if name in options and options[name].takes_samples
            }
            self._engine.configure(settings | samples)

        self._change(change)

    @command("Recording a training step", changes_config=True, may_export=True)
    def train(self, loss: str = "", stand_in: bool = False) -> None:
        """In PyTorch's own ops, where the model has them. `loss` names a notebook's function."""

        def change() -> None:
            settings: dict[str, Any] = {"train": True}
            if ("torch", True) in self._engine.modes:
                settings["target"] = "torch"
            if loss or stand_in:
                settings["loss"] = stand_in_loss if stand_in else function_named(loss)
            self._engine.configure(settings)

        self._change(change)
