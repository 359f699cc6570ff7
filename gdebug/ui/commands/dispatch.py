"""Taking a request from the page to its command, in turn with the others."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import msgspec

from gdebug.errors import Cancelled, UsageError
from gdebug.progress import check_cancelled
from gdebug.tables import plain
from gdebug.ui.cells import between_cells, watch_cells
from gdebug.ui.commands.analyses import AnalysisCommands
from gdebug.ui.commands.base import COMMANDS
from gdebug.ui.commands.planning import PlanningCommands
from gdebug.ui.commands.settings import SettingCommands
from gdebug.ui.commands.stepping import SteppingCommands
from gdebug.ui.commands.taking import TakingCommands
from gdebug.ui.presenter import Presenter, message_of
from gdebug.ui.protocol.messages import Reply


class Commands(
    SettingCommands, SteppingCommands, AnalysisCommands, PlanningCommands, TakingCommands
):
    def __init__(self, presenter: Presenter) -> None:
        super().__init__(presenter)
        if self._engine.request.is_pytorch:
            watch_cells()

    def handle(self, message: Mapping[str, Any], send: Callable[[Reply], None]) -> None:
        """Queue a request, and return at once."""
        method = str(message.get("method"))
        known = COMMANDS.get(method)

        def answer() -> None:
            reply: Reply = {"id": str(message.get("id")), "revision": 0}
            try:
                check_cancelled()
                reply["result"] = plain(self._call(method, message.get("arguments") or {}))
            except Cancelled:
                reply["cancelled"] = True
            except Exception as error:
                reply["error"] = message_of(error)
            reply["revision"] = self._page.revision
            send(reply)

        if known is None or not known.is_queued:
            answer()
            return
        if known.changes_config:
            self._page.jobs.cancel()
        self._page.submit(answer, known.label, cancel_on_change=known.cancel_on_change)

    def _call(self, method: str, given: Any) -> Any:
        try:
            known = COMMANDS[method]
            arguments = msgspec.structs.asdict(msgspec.convert(given, known.arguments))
        except (KeyError, msgspec.ValidationError) as error:
            raise UsageError(
                f'The kernel knows no such request "{method}" ({error}). Reload the page.'
            ) from None
        # An export and a run of an ATen graph share PyTorch's global state with the user's cells.
        exports = known.may_export and self._engine.request.is_pytorch
        shares_state = exports or self._engine.snapshot().backend.info.runs_in_kernel
        waits = known.is_queued and known.touches_model and shares_state
        with between_cells() if waits else nullcontext():
            return getattr(self, method)(**arguments)
