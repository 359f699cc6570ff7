"""What a notebook cell shows of a session: the widget, and a static preview that stands in for it.

The picture is an output of its own, which follows the page and which the live page hides. So a
saved notebook holds the latest state, and a notebook whose kernel is gone shows it again.
"""

import json
from html import escape
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from gdebug.ui.export.static_preview import preview_html, preview_svg, summary
from gdebug.ui.jobs import Job
from gdebug.ui.presenter import Presenter

_PICTURED = ("left", "right", "status", "attribution", "compare", "blame", "memory", "recompute")


class Preview:
    def __init__(self, presenter: Presenter, name: str) -> None:
        self._presenter, self._name = presenter, name
        self._handle: Any = None
        self._shown = ""

    def _documents(self) -> dict[str, Any]:
        """A job may be adding to the presenter's own attribution, so that one is a copy."""
        shown: dict[str, Any] = {**dict.fromkeys(_PICTURED), "diff": None}
        attribution = json.loads(self._presenter.texts["attribution"])
        return {**shown, **self._presenter.documents, "attribution": attribution}

    def beside(self, bundle: dict[str, Any]) -> dict[str, Any]:
        """The widget's bundle with forms for viewers that have no widgets."""
        shell: Any = get_ipython()
        kernel = getattr(shell, "kernel", None)
        if kernel is None or not kernel.get_parent().get("content", {}).get("allow_stdin"):
            self._presenter.jobs.wait()  # no one is watching, and no later update would be kept
        documents = self._documents()
        picture = preview_svg(documents)
        lines, html = summary(documents), preview_html(documents, self._name, picture)
        if kernel is not None:
            self._handle = self._handle or DisplayHandle()  # type: ignore[no-untyped-call]
            self._handle.display({"text/html": html, "text/plain": ""}, raw=True)
            self._shown, html = (
                html,
                f"<small>gdebug · {escape(documents['state']['title'])}</small>",
            )
        return bundle | {
            "text/plain": "\n".join(lines),
            "text/html": html,
            "image/svg+xml": picture,
        }

    def follow(self, changed: Any) -> None:
        if self._handle is not None and not set(changed).isdisjoint(_PICTURED):
            self._presenter.background.submit(Job(self._update, "preview"))

    def _update(self) -> None:
        if (self._presenter.documents.get("status") or {"busy": True})["busy"]:
            return
        documents = self._documents()
        html = preview_html(documents, self._name, preview_svg(documents))
        if html != self._shown:
            self._shown = html
            self._handle.update({"text/html": html, "text/plain": ""}, raw=True)
