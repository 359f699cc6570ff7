"""Commands that give the user something to take away."""

import base64
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.files import output_path, replacing
from gdebug.flags import unquoted
from gdebug.saved.saving import archive_of
from gdebug.ui.commands.base import CommandGroup, command
from gdebug.ui.export.page import page_html
from gdebug.ui.protocol.messages import Download, Written
from gdebug.verdicts.repro.folder import holds_repro


class TakingCommands(CommandGroup):
    @command("Writing the code")
    def code(self) -> str:
        """A script that makes the model of the present precision and settings."""
        now = self._engine.snapshot()
        return self._page.names.in_code(require(now.can.tune).code(now.config, None))

    @command("Saving the model")
    def save_model(self, path: str, graph: str, overwrite: bool = False) -> Written:
        now, path = self._engine.checked_snapshot(), unquoted(path)
        self._engine.request.sources.check_spares(output_path(path))
        if output_path(path).is_file() and not overwrite:
            return {"is_saved": False, "text": f"{path} exists."}
        with replacing(path, self._engine.request.sources) as file:
            require(now.can.save_model)(now.graph(graph), now.exported.inputs, file)
        return {"is_saved": True, "text": f"Saved {output_path(path)}"}

    @command("Reducing the model", cancel_on_change=True)
    def repro(
        self, folder: str, passes: list[str] | None = None, overwrite: bool = False
    ) -> Written:
        """`passes` picks the latest blame of those, which may have been switched off since."""
        results = self._engine.results
        stored = [*results.all(), *results.under(self._engine.snapshot().config)]
        found = [s.value for s in stored if s.name == "blame" and s.value.passes == passes]
        blame = found[-1] if passes and found else self._stored("blame", "optimized")
        if holds_repro(folder) and not overwrite:
            return {"is_saved": False, "text": f"{folder} holds a reproduction already."}
        saved = blame.save_repro(folder)
        where = f"Saved {len(saved.nodes)} nodes to {saved.folder.absolute()}."
        return {"is_saved": True, "text": f"{where} {saved.privacy}"}

    @command()
    def trace(self, graph: str) -> dict[str, Any]:
        return dict(self._stored("profile", graph).trace())

    @command("Making the page")
    def page(self, source: bool) -> Download:
        html, omissions = page_html(self._engine, self._engine.checked_snapshot(), source)
        return {"data": html, "omissions": omissions}

    @command("Saving the session")
    def archive(self, inputs: bool) -> Download:
        data, omissions = archive_of(self._engine, self._engine.checked_snapshot(), inputs)
        return {"data": base64.b64encode(data).decode(), "omissions": omissions}
