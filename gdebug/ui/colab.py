"""Google Colab drops what a background thread sends to a widget (colabtools#3373).

So there a cell or a request waits for the jobs, and the main thread sends what they made.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any
from weakref import WeakSet

from IPython.core.getipython import get_ipython

from gdebug.ui.commands import Commands
from gdebug.ui.presenter import Presenter
from gdebug.ui.protocol.messages import Reply

_relays: WeakSet["MainThreadRelay"] = WeakSet()


def in_colab() -> bool:
    return "google.colab.output" in sys.modules


class MainThreadRelay:
    def __init__(
        self,
        presenter: Presenter,
        commands: Commands,
        push: Callable[[Mapping[str, str], int], None],
    ) -> None:
        self._presenter, self._commands, self._push = presenter, commands, push
        self._replies: list[tuple[Callable[[Reply], None], Reply]] = []
        self._sent = presenter.revision
        _relays.add(self)
        _follow_cells(get_ipython())

    def handle(self, message: Mapping[str, Any], send: Callable[[Reply], None]) -> None:
        self._commands.handle(message, lambda reply: self._replies.append((send, reply)))
        self.catch_up()

    def catch_up(self) -> None:
        """Interrupting the kernel cancels the work, as the page's Cancel does elsewhere."""
        presenter = self._presenter
        for jobs in (presenter.jobs, presenter.background):
            try:
                jobs.wait()
            except KeyboardInterrupt:
                jobs.cancel(everything=True)
                jobs.wait()
            if presenter.revision != self._sent:
                self._sent = presenter.revision
                self._push(dict(presenter.texts), self._sent)
            while self._replies:
                send, reply = self._replies.pop(0)
                send(reply)


@cache
def _follow_cells(shell: Any) -> None:
    def catch_up(_result: Any) -> None:
        for relay in list(_relays):
            relay.catch_up()

    if shell is not None:
        shell.events.register("post_run_cell", catch_up)
