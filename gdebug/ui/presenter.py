"""Keeping the page's documents in step with a session."""

import json
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gdebug.backend.protocol import Spec
from gdebug.engine.optimizer import Specialization
from gdebug.errors import Cancelled, GdebugError, SetupError
from gdebug.graph.model import Graph
from gdebug.graph.outline import Paths
from gdebug.progress import Task, check_cancelled
from gdebug.session import Session
from gdebug.ui.documents.panes import exported_document, optimized_document
from gdebug.ui.documents.recompute import recompute_document
from gdebug.ui.documents.state import (
    attribute,
    early_attribution,
    result_document,
    selection_document,
    state_document,
)
from gdebug.ui.jobs import Job, JobThread

RESULTS = ("compare", "blame", "memory", "profile", "frontier")
DOCUMENTS = (
    "exported",
    "optimized",
    "state",
    "attribution",
    "activity",
    "selection",
    "run",
    "recompute",
    *RESULTS,
)
_STATUS_SECONDS = 0.1


def message_of(error: Exception) -> str:
    if isinstance(error, GdebugError):
        return str(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({where.filename}:{where.lineno})"


class Presenter:
    """Documents are pushed, never asked for, so the page draws while the kernel is busy."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.documents = dict.fromkeys(DOCUMENTS, "null")
        self.revision = 0
        self.send: Callable[[Mapping[str, str], int], None] = lambda _documents, _revision: None
        self.jobs = JobThread()
        self.background = JobThread()  # attribution takes seconds, and a click must not wait
        self._lock = threading.RLock()
        self._generation = 0
        self._spec: Spec | None = None
        self._exported: Graph | None = None
        self._paths: Paths = {}
        self._results: dict[str, dict[str, Any]] = {}
        self._show_exported()
        self.publish(
            state=state_document(session, None, busy=True),
            selection=selection_document(self.session),
        )

    def start(self) -> None:
        self.session._listeners.append(self._on_change)
        self._on_change("setting", None)

    def stop(self) -> None:
        if self._on_change in self.session._listeners:
            self.session._listeners.remove(self._on_change)
        self._generation += 1
        self.jobs.cancel(everything=True)
        self.background.cancel(everything=True)

    def publish(self, generation: int | None = None, **documents: Any) -> None:
        """Send documents, unless they were made for a setting that has since changed."""
        texts = {
            name: json.dumps(document, separators=(",", ":"), allow_nan=False)
            for name, document in documents.items()
        }
        with self._lock:
            changed = {name: text for name, text in texts.items() if text != self.documents[name]}
            if changed and generation in (None, self._generation):
                self.documents.update(changed)
                self.revision += 1
                self.send(changed, self.revision)

    def submit(
        self,
        work: Callable[[], None],
        label: str | None,
        key: str | None = None,
        yields: bool = False,
    ) -> None:
        """Queue a job. With a label, the page shows it and its progress while it runs."""
        shown = 0.0

        def progress(text: str) -> None:
            nonlocal shown
            if time.monotonic() - shown > _STATUS_SECONDS:
                shown = time.monotonic()
                self.publish(activity=text)

        def run() -> None:
            # Quick work is not announced: each message to the page delays its answer.
            announcement = threading.Timer(_STATUS_SECONDS, lambda: self.publish(activity=label))
            announcement.start()
            try:
                work()
            finally:
                announcement.cancel()
                announcement.join()
                self.publish(activity=None)

        self.jobs.submit(Job(run, key, yields, Task(progress)))

    def _on_change(self, what: str, result: Any) -> None:
        if what == "setting":
            self.refresh()
        elif what == "selection":
            self.publish(selection=selection_document(self.session))
        elif what == "run":
            self.jobs.submit(Job(self.show_run, "run"))
        elif what == "closed":
            self.stop()
            self.publish(
                state=json.loads(self.documents["state"]) | {"busy": False, "closed": True},
                activity=None,
            )
        else:
            spec, side, found = result
            self.show_result(what, spec, side, result_document(found))

    def refresh(self) -> None:
        with self._lock:
            self._generation += 1
            generation = self._generation
            self.jobs.cancel()
            self.background.cancel()
            self.publish(state=json.loads(self.documents["state"]) | {"busy": True})
        self.submit(lambda: self._redraw(generation), "Optimizing", "redraw", yields=True)

    def _redraw(self, generation: int) -> None:
        try:
            check_cancelled()
            spec = self.session._spec
            self._show_exported()
            self.publish(generation, state=state_document(self.session, spec, busy=True))
            self._forget_results(spec)
            if not spec.train or spec.target == "torch":  # first, so that the curve moves at once
                self.show_plan(spec, generation)
            now = self.session._at(spec)
            optimized = self._optimized(now, spec)
            if spec.train and spec.target != "torch":  # a runtime builds each option to price it
                self.publish(generation, optimized=optimized)
                self.show_plan(spec, generation)
            state = state_document(self.session, spec)
            self.publish(
                generation, optimized=optimized, state=state, attribution=early_attribution(now)
            )
            self.background.submit(Job(lambda: self._attribute(now, generation), "attribute", True))
        except Exception as error:
            failure = {
                "busy": False,
                "error": message_of(error),
                "stopped": isinstance(error, Cancelled),
            }
            state = json.loads(self.documents["state"]) | failure
            self.publish(generation, optimized=None, attribution=None, recompute=None, state=state)
        if generation == self._generation:
            self.show_run()
            self._show_known_results()

    def _show_known_results(self) -> None:
        """Those from before the page was shown, or from an earlier visit to this setting."""
        if self._spec is not None:
            for (name, side), found in self.session._results.under(self._spec).items():
                if not self.has_result(name, side):
                    self.show_result(name, self._spec, side, result_document(found))

    def show_plan(self, spec: Spec, generation: int | None = None) -> None:
        document = recompute_document(self.session.recompute) if spec.train else None
        self.publish(generation, recompute=document)

    def _show_exported(self) -> None:
        graph = self.session.exported
        if graph is not self._exported:
            document, self._paths = exported_document(graph, self.session._base.train)
            self.publish(exported=document)
            self._exported = graph

    def _optimized(self, now: Specialization, spec: Spec) -> dict[str, Any]:
        graph = now.result.graph
        document = optimized_document(now, self._paths)
        if spec.device != "cpu" and self.session.live:
            with suppress(SetupError):  # a model without weights is only planned
                placement = self.session._backend.executor(graph).placement
                document["offDevice"] = {
                    n.name: why for n in graph.walk() if (why := placement(n).reason)
                }
        return document

    def _attribute(self, now: Specialization, generation: int) -> None:
        document = early_attribution(now)
        try:
            for _ in attribute(now, document):
                self.publish(generation, attribution=document)
        except Exception as error:
            document["error"] = message_of(error)
        self.publish(generation, attribution=document | {"done": True})

    def _forget_results(self, spec: Spec) -> None:
        """Figures of the exported graph outlast a pass switch, and the frontier a plan."""
        with self._lock:
            if spec != self._spec:
                old = self._spec and replace(self._spec, recompute=spec.recompute)
                same = old and replace(old, disabled=spec.disabled) == spec
                frontier = self._results.get("frontier") if old == spec else None
                self._results = {
                    name: {"exported": sides["exported"]}
                    for name, sides in self._results.items()
                    if same and "exported" in sides
                } | ({"frontier": frontier} if frontier else {})
                self._spec = spec
                self.publish(None, **{name: self._results.get(name) for name in RESULTS})

    def has_result(self, name: str, side: str) -> bool:
        return side in self._results.get(name, {})

    def show_result(self, name: str, spec: Spec, side: str, document: Any) -> None:
        with self._lock:
            if spec == self.session._spec:
                self._forget_results(spec)
                self._results.setdefault(name, {})[side] = document
                self.publish(None, **{name: self._results[name]})

    def side_of(self, graph: Graph) -> str | None:
        """None for the graph of an earlier setting."""
        if graph is self.session.exported:
            return "exported"
        now = self.session._optimizer.peek(self.session._spec)
        return "optimized" if now and now.result.graph is graph else None

    def show_run(self) -> None:
        run = self.session._run
        if run is None:
            return
        try:
            side = self.side_of(run.graph)
        except GdebugError:
            return
        document = run.to_dict() | {"side": side}
        moved = (json.loads(self.documents["run"]) or {}) | {
            "breakpoints": document["breakpoints"]
        } != document
        node = run.error.node if run.error else run.node
        if moved and side and node:
            self.session._selected = side, node.name
        self.publish(run=document, selection=selection_document(self.session))
