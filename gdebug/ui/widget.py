"""The notebook widget. It routes messages, and does nothing else."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from gdebug.errors import SetupError
from gdebug.session import Session
from gdebug.ui.commands import Commands
from gdebug.ui.presenter import Presenter


@cache
def _asset(name: str) -> str:
    try:
        return Path(__file__).with_name("static").joinpath(name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise SetupError(
            "The front end is not built. In a checkout, run `make frontend`."
        ) from None


def _document() -> Any:
    # JSON text: ipywidgets would walk a dict of 20,000 nodes in search of binary buffers.
    return traitlets.Unicode("null").tag(sync=True)


class Debugger(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)
    revision = traitlets.Int(0).tag(sync=True)
    exported, optimized, state, attribution = (_document() for _ in range(4))
    activity, selection, run = (_document() for _ in range(3))
    compare, blame, memory, profile = (_document() for _ in range(4))
    recompute, frontier = (_document() for _ in range(2))

    def __init__(self, session: Session) -> None:
        self._presenter = presenter = Presenter(session)
        self._summary = repr(session)
        super().__init__(
            _esm=_asset("widget.js"),
            _css=_asset("widget.css"),
            revision=presenter.revision,
            layout={"width": "100%"},
            **presenter.documents,
        )
        commands = Commands(presenter)
        self.on_msg(lambda _widget, message, _buffers: commands.handle(message, self.send))
        presenter.send = self._push
        presenter.start()

    def _push(self, documents: Mapping[str, str], revision: int) -> None:
        with self.hold_sync():
            for name, text in documents.items():
                setattr(self, name, text)
            self.revision = revision

    def __repr__(self) -> str:
        return self._summary

    def close(self) -> None:
        if presenter := getattr(self, "_presenter", None):
            presenter.stop()
            if presenter.session._widget is self:
                presenter.session._widget = None
        super().close()
