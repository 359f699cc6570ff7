"""The notebook widget. It routes messages, and does nothing else."""

import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any

import anywidget
import traitlets

from gdebug.engine.engine import Engine
from gdebug.engine.events import Closed, Event
from gdebug.ui.assets import asset
from gdebug.ui.colab import MainThreadRelay, in_colab
from gdebug.ui.commands import Commands
from gdebug.ui.display import Preview
from gdebug.ui.naming import Names, NameWatcher
from gdebug.ui.packing import packed_if_large
from gdebug.ui.presenter import Presenter
from gdebug.ui.protocol.messages import DOCUMENT_TYPES

_MOST_CLOSED = 8
_closed: deque["Debugger"] = deque()
"""A closed session's page stays for a while. ipywidgets would keep every one for ever."""
# JSON text: ipywidgets would walk a dict of 20,000 nodes in search of binary buffers.
_TRAITS = {name: traitlets.Unicode("null").tag(sync=True) for name in DOCUMENT_TYPES}
_WithDocuments: Any = type("_WithDocuments", (anywidget.AnyWidget,), _TRAITS)


class Debugger(_WithDocuments):  # type: ignore[misc]
    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)
    script = traitlets.Unicode().tag(sync=True)
    """The debugger itself, which `_esm` loads."""
    name = traitlets.Unicode().tag(sync=True)
    """The id of its model, and the class of its static preview."""
    revision = traitlets.Int(0).tag(sync=True)

    def __init__(self, engine: Engine, session: object) -> None:
        self._presenter = presenter = Presenter(engine)

        def after_cell(names: Names) -> None:
            presenter.rename(names)
            presenter.follow_cell()

        self._names = NameWatcher(session, engine.request, after_cell)
        self._summary = str(engine)
        name = f"gdebug-{uuid.uuid4().hex}"
        self._preview = Preview(presenter, name)
        super().__init__(
            model_id=name,
            name=name,
            _esm=asset("loader.js"),
            script=asset("widget.js"),
            _css=asset("widget.css"),
            revision=presenter.revision,
            layout={"width": "100%"},
            **{name: packed_if_large(text) for name, text in presenter.texts.items()},
        )
        commands = Commands(presenter)
        if in_colab():
            handle = MainThreadRelay(presenter, commands, self._push).handle
        else:
            handle, presenter.send = commands.handle, self._push
        self.on_msg(lambda _widget, message, _buffers: handle(message, self.send))
        presenter.start()
        engine.events.subscribe(self._retire)

    def _retire(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._names.stop()
            _closed.append(self)
            if len(_closed) > _MOST_CLOSED:
                oldest = _closed.popleft()
                oldest.layout.close()
                oldest.close()

    @property
    def is_open(self) -> bool:
        """When a cell runs again, marimo closes its widget's channel and tells no one."""
        return self.comm is not None and not getattr(self.comm, "_closed", False)

    def with_preview(self, **options: Any) -> Any:
        bundle: Any = self._repr_mimebundle_(**options)
        return self._preview.beside(bundle[0]), bundle[1]

    def _push(self, texts: Mapping[str, str], revision: int) -> None:
        texts = {name: packed_if_large(text) for name, text in texts.items()}
        if unchanged := [name for name, text in texts.items() if getattr(self, name) == text]:
            self.send_state(unchanged)  # asked for again, and a trait sends only changes
        with self.hold_sync():
            for name, text in texts.items():
                setattr(self, name, text)
            self.revision = revision
        self._preview.follow(texts)

    def __repr__(self) -> str:
        return self._summary

    def close(self) -> None:
        if presenter := getattr(self, "_presenter", None):
            presenter.stop()
        if names := getattr(self, "_names", None):
            names.stop()
        super().close()
