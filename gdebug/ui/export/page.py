"""`session.to_html()`: the debugger as one file that needs no Python and no network."""

import json
from contextlib import suppress
from html import escape
from typing import Any

from gdebug.engine.engine import Engine
from gdebug.engine.optimizer import Optimization
from gdebug.engine.results import Stored
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import GdebugError, SetupError
from gdebug.recompute.step import Frontier
from gdebug.saved.settings import Attempt, omissions, stored_settings
from gdebug.ui.assets import asset
from gdebug.ui.documents import state
from gdebug.ui.documents.panes import FIRST_PAIR, Panes
from gdebug.ui.documents.recompute import recompute_document
from gdebug.ui.documents.results import result_documents
from gdebug.ui.export.privacy import Scrubber
from gdebug.ui.packing import packed
from gdebug.ui.protocol.messages import Documents, PageData, PaneChoices, StoredSetting

_MOST_NODES = 60_000
"""To optimize for the effects and plans of all settings but the first."""
_LEAST_NODES = 200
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


def page_html(engine: Engine, now: Snapshot, with_source: bool) -> tuple[str, list[str]]:
    """The page, and a sentence for each thing that it cannot hold."""
    scrubber, panes = Scrubber(now.exported.graph, engine.request.path, with_source), Panes()
    settings: list[StoredSetting] = []
    held: list[Stored] = []
    budget = _MOST_NODES
    for own, found in stored_settings(now, engine.is_live, other_plans=False):
        results = list(now.results.latest(own.config).values())
        held += results
        if settings and isinstance(found, Optimization):
            budget -= (len(found.result.fired) + 1) * max(
                len(found.result.graph.nodes), _LEAST_NODES
            )
        in_full = not settings or (budget >= 0 and not now.backend.info.optimizes_by_running)
        documents = scrubber.clean(_documents(own, found, results, panes, in_full), Documents)
        setting: StoredSetting = {"disabled": sorted(own.disabled), "graphs": list(FIRST_PAIR)}
        if isinstance(found, Optimization) and (
            not settings or any(stored.graph in found.result.earlier for stored in results)
        ):
            setting["graphs"] = list(found.graphs)
            setting["packedChoices"] = _packed(
                scrubber.clean(panes.choices(own, found), PaneChoices)
            )
        if settings:
            _borrow_effects(documents, settings[0]["documents"])
            setting["packed"] = _packed(documents)
        else:
            setting["documents"] = documents
        settings.append(setting)
    shown = state.state_document(engine, now, settings[0]["graphs"])
    shown["needs"] = "kernel"
    selection = state.selection_document(engine.cursor.selection)
    common = Documents(left=panes.exported(now), state=shown, selection=selection)
    data = PageData(common=scrubber.clean(common, Documents), settings=settings)
    html = _PAGE.format(
        policy=_POLICY,
        title=escape(scrubber.text(now.backend.info.title)),
        style=asset("widget.css"),
        data=_as_json(data).replace("<", "\\u003c"),
        script=asset("widget.js").replace("<!--", "\\x3c!--"),
    )
    return html, omissions(now, held)


def _borrow_effects(documents: Documents, first: Documents) -> None:
    own, known = documents.get("attribution"), first.get("attribution")
    for name, effect in known["effects"].items() if own and known else ():
        if own and effect and own["effects"].get(name, effect) is None:
            text = f"Not measured for this setting. With the first: {effect['text']}"
            own["effects"][name] = {"nodes": effect["nodes"], "text": text, "isBorrowed": True}


def _as_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _packed(data: Any) -> str:
    return packed(_as_json(data))


def _documents(
    now: Snapshot, found: Attempt, results: list[Stored], panes: Panes, in_full: bool
) -> Documents:
    documents = result_documents({stored.name for stored in results}, results)
    if isinstance(found, GdebugError):
        documents["status"] = {"busy": False, "error": str(found)}
        return documents
    drawn = panes.documents(now, found)
    documents["right"], documents["diff"] = drawn["right"], drawn["diff"]
    if drawn["partitions"]:  # their boxes are each setting's own
        documents["left"], documents["partitions"] = drawn["left"], drawn["partitions"]
    documents["status"] = {"busy": False}
    documents["attribution"] = attribution = state.early_attribution(found)
    with suppress(SetupError):  # a loaded file holds only so much
        for _ in state.attribute(found, attribution) if in_full else ():
            pass
    with suppress(SetupError):
        if now.base.train and (in_full or not now.backend.info.optimizes_by_running):
            documents["recompute"] = recompute_document(now.step)
        if now.base.train and in_full and now.step.planner.is_quick:
            frontier = Stored("frontier", "optimized", now.config, Frontier.of(now.step.planner))
            documents.update(result_documents(["frontier"], [frontier]))
    return documents
