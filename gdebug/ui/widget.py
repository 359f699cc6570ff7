"""The notebook widget. It routes messages, and does nothing else."""

import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any

import anywidget
import traitlets

from gdebug.session import Session
from gdebug.ui.assets import asset
from gdebug.ui.commands import Commands
from gdebug.ui.display import Still
from gdebug.ui.presenter import Presenter

_MOST_CLOSED = 8
_closed: deque["Debugger"] = deque()
"""A closed session's page stays for a while. ipywidgets would keep every one for ever."""


def _document() -> Any:
    # JSON text: ipywidgets would walk a dict of 20,000 nodes in search of binary buffers.
    return traitlets.Unicode("null").tag(sync=True)


class Debugger(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)
    name = traitlets.Unicode().tag(sync=True)
    """The id of its model, and the class of its still picture."""
    revision = traitlets.Int(0).tag(sync=True)
    exported, optimized, state, attribution = (_document() for _ in range(4))
    activity, selection, run = (_document() for _ in range(3))
    compare, blame, memory, profile = (_document() for _ in range(4))
    recompute, frontier = (_document() for _ in range(2))

    def __init__(self, session: Session) -> None:
        self._presenter = presenter = Presenter(session)
        self._summary = repr(session)
        name = f"gdebug-{uuid.uuid4().hex}"
        self._still = Still(presenter, name)
        super().__init__(
            model_id=name,
            name=name,
            _esm=asset("widget.js"),
            _css=asset("widget.css"),
            revision=presenter.revision,
            layout={"width": "100%"},
            **presenter.documents,
        )
        commands = Commands(presenter)
        self.on_msg(lambda _widget, message, _buffers: commands.handle(message, self.send))
        presenter.send = self._push
        presenter.start()
        session._listeners.append(self._retire)

    def _retire(self, what: str, _result: Any) -> None:
        if what == "closed":
            _closed.append(self)
            if len(_closed) > _MOST_CLOSED:
                oldest = _closed.popleft()
                oldest.layout.close()
                oldest.close()

    def with_still(self, **options: Any) -> Any:
        bundle: Any = self._repr_mimebundle_(**options)
        return self._still.beside(bundle[0]), bundle[1]

    def _push(self, documents: Mapping[str, str], revision: int) -> None:
        with self.hold_sync():
            for name, text in documents.items():
                setattr(self, name, text)
            self.revision = revision
        self._still.follow(documents)

    def __repr__(self) -> str:
        return self._summary

    def close(self) -> None:
        if presenter := getattr(self, "_presenter", None):
            presenter.stop()
            if presenter.session._widget is self:
                presenter.session._widget = None
        super().close()
