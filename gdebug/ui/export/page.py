"""`session.to_html()`: the debugger as one file that needs no Python and no network."""

import base64
import gzip
import json
from contextlib import suppress
from html import escape
from typing import Any

from gdebug.backend.protocol import Spec
from gdebug.errors import GdebugError, SetupError
from gdebug.graph.outline import Paths
from gdebug.saved.settings import Outcome, stored_settings
from gdebug.session import Session
from gdebug.ui.assets import asset
from gdebug.ui.documents import state as documents
from gdebug.ui.documents.panes import exported_document, optimized_document
from gdebug.ui.documents.recompute import frontier_document, recompute_document
from gdebug.ui.export.privacy import Scrubber

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'wasm-unsafe-eval' blob:; "
    "worker-src blob:; style-src 'unsafe-inline'; img-src data:"
)
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,">
<title>{title} · gdebug</title>
<style>{style}</style>
</head>
<body class="gd-page">
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="gdebug-page">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def page_html(session: Session, with_source: bool) -> str:
    spec, scrubber = session._spec, Scrubber(session.exported, session._source, with_source)
    exported, paths = exported_document(session.exported, spec.train)
    settings: list[dict[str, Any]] = []
    for own, outcome in stored_settings(session):
        found = scrubber.documents(_setting(session, own, outcome, paths, is_shown=own == spec))
        packed = base64.b64encode(gzip.compress(_as_json(found).encode(), mtime=0)).decode()
        settings.append(
            {"disabled": sorted(own.disabled)}
            | ({"packed": packed} if settings else {"documents": found})
        )
    common = {
        "exported": exported,
        "state": documents.state_document(session, spec) | {"needs": "kernel"},
        "selection": documents.selection_document(session),
    }
    data = {"common": scrubber.documents(common), "settings": settings}
    return _PAGE.format(
        policy=_POLICY,
        title=escape(scrubber.text(session._backend.title)),
        style=asset("widget.css"),
        data=_as_json(data).replace("<", "\\u003c"),
        script=asset("widget.js").replace("<!--", "\\x3c!--"),
    )


def _as_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _setting(
    session: Session, spec: Spec, outcome: Outcome, paths: Paths, is_shown: bool
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for (name, side), result in session._results.under(spec).items():
        found.setdefault(name, {})[side] = documents.result_document(result)
    if isinstance(outcome, GdebugError):
        return found | {"error": str(outcome)}
    found["optimized"] = optimized_document(outcome, paths)
    found["attribution"] = attribution = documents.early_attribution(outcome)
    if is_shown:
        with suppress(SetupError):  # a loaded file holds only so much
            for _ in documents.attribute(outcome, attribution):
                pass
            attribution["done"] = True
            if spec.train:
                found["recompute"] = recompute_document(session.recompute)
            if spec.train and session.recompute._planner().is_quick:
                found["frontier"] = {"optimized": frontier_document(session.recompute)}
    return found
