"""Keeping the page's documents in step with an engine."""

import json
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Unpack

import msgspec

from gdebug.engine.analyses import ANALYSES
from gdebug.engine.engine import Engine
from gdebug.engine.events import (
    Closed,
    ConfigChanged,
    Event,
    ResultStored,
    RunChanged,
    SelectionChanged,
)
from gdebug.engine.optimizer import Optimization
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import Cancelled, GdebugError
from gdebug.gc_pause import gc_paused, gc_paused_for
from gdebug.progress import Task, check_cancelled
from gdebug.ui.documents import state
from gdebug.ui.documents.panes import Panes
from gdebug.ui.documents.partitions import partitions_document
from gdebug.ui.documents.recompute import recompute_document
from gdebug.ui.documents.results import result_documents
from gdebug.ui.jobs import Job, JobThread
from gdebug.ui.naming import Names
from gdebug.ui.protocol.messages import DOCUMENT_TYPES, Documents
from gdebug.ui.protocol.names import Side
from gdebug.ui.protocol.state import StatusDoc

_STATUS_SECONDS, _FRAME_SECONDS = 0.1, 0.03
_UNDER_WAY_SECONDS, _PAUSE_SECONDS = 3.0, 5.0
_DRAWING_SECONDS = 70e-6
"""What the browser needs for each node. Background work leaves it the cores for that long."""
_MANY_NODES = 5_000
"""Above it, the picture waits neither for the list of changes nor for the cycle collector."""


def message_of(error: Exception) -> str:
    if isinstance(error, GdebugError):
        return str(error)
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({where.filename}:{where.lineno})"


def _as_json(name: str, document: object) -> str:
    if name in ("left", "right", "diff"):  # large, and with no NaN for msgspec to make a null of
        with suppress(UnicodeError):
            # Boxes have an ellipsis in their labels, and a browser decodes ASCII far faster.
            return msgspec.json.encode(document).replace("…".encode(), rb"\u2026").decode()
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def _optimize_quietly(now: Snapshot) -> None:
    with suppress(Exception):  # the redraw meets it again, and shows it
        now.backend.info.choices()  # or the page's switches would wait behind the optimizer
        now.optimize()


@gc_paused()  # a collection would hold up the thread that sends the documents
def _wait_until(moment: float) -> None:
    with suppress(Cancelled):
        while time.monotonic() < moment:
            check_cancelled()
            time.sleep(_FRAME_SECONDS)


class Presenter:
    """Documents are pushed, never asked for, so the page draws while the kernel is busy."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.panes = engine, Panes()
        self.documents: Documents = {}
        self.texts = dict.fromkeys(DOCUMENT_TYPES, "null")
        """The documents as JSON."""
        self.revision = 0
        self._sent_at: dict[str, float] = {}
        """Of the documents that have changed since the start."""
        self.send: Callable[[Mapping[str, str], int], None] = lambda _texts, _revision: None
        self.jobs = JobThread()
        self._followed_at = 0.0
        self.background = JobThread()  # attribution takes seconds, and a click must not wait
        self._lock = threading.RLock()
        self._is_stopped, self.names = False, Names()
        now = engine.snapshot()
        self._is_outdated: Callable[[], bool] = lambda: False
        self._context = now.base.context
        """Of the last picture."""
        self._head_start = Job(lambda: _optimize_quietly(now))
        """A worker optimizes while the first documents are made. It ends with the first redraw."""
        if not (now.backend.info.runs_in_kernel or now.backend.info.optimizes_by_running):
            self.background.submit(self._head_start)
        self.publish(
            left=self.panes.exported(now),
            state=state.early_state(engine, now),
            status={"busy": True},
            selection=state.selection_document(engine.cursor.selection),
        )

    def start(self) -> None:
        self._sent_at.clear()
        self.engine.events.subscribe(self._on_event)
        self.refresh()

    def stop(self) -> None:
        self.engine.events.unsubscribe(self._on_event)
        self._is_stopped = True
        self.jobs.cancel(everything=True)
        self.background.cancel(everything=True)

    def publish(self, of: Snapshot | None = None, **documents: Unpack[Documents]) -> None:
        """Send documents, unless they are of a snapshot whose config has since changed."""
        shown: Mapping[str, Any] = self.documents
        texts = {
            name: self.texts[name]
            if name in ("left", "right") and document is shown.get(name)
            else _as_json(name, document)
            for name, document in self.names.in_documents(documents).items()
        }
        with self._lock:
            if of and (self._is_stopped or of.generation != self.engine.snapshot().generation):
                return
            self.documents.update(documents)
            if changed := {name: text for name, text in texts.items() if text != self.texts[name]}:
                self.texts.update(changed)
                self._sent_at.update(dict.fromkeys(changed, time.monotonic()))
                self.revision += 1
                self.send(changed, self.revision)

    def resend(self, is_lost: bool) -> None:
        """All that has changed since the start. A page that only waits gets nothing twice that
        may still be on its way."""
        with self._lock:
            settled = time.monotonic() - _UNDER_WAY_SECONDS
            names = [name for name, at in self._sent_at.items() if is_lost or at < settled]
            self.revision += 1
            self.send({name: self.texts[name] for name in names}, self.revision)

    def rename(self, names: Names) -> None:
        with self._lock:
            if names != self.names:
                self.names, shown = names, self.documents
                self.publish(recompute=shown.get("recompute"), blame=shown.get("blame"))
                self.publish(faster=shown.get("faster"), variables=names.offered)

    def submit(
        self,
        work: Callable[[], None],
        label: str | None,
        key: str | None = None,
        cancel_on_change: bool = False,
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

        self.jobs.submit(Job(run, key, cancel_on_change, Task(progress)))

    def _on_event(self, event: Event) -> None:
        match event:
            case ConfigChanged():
                self.refresh()
            case SelectionChanged():
                selection = self.engine.cursor.selection
                self.publish(selection=state.selection_document(selection))
                if selection and self.panes.reveal(selection.graph):
                    self.refresh()
            case RunChanged():
                self.jobs.submit(Job(self._follow_run, "run"))
            case ResultStored(name):
                self._show_results(self.engine.snapshot(), [name])
                if name == "profile" and self.documents.get("partitions"):
                    self.jobs.submit(Job(self._show_partitions, "partitions"))
            case Closed():
                self.stop()
                self.publish(status={"busy": False, "closed": True}, activity=None)

    def follow_cell(self) -> None:
        """A cell may have frozen parameters or written to weights, which no event tells of. This
        runs on the cell's thread: a recording must not have the model while the next cell does."""
        now = self.engine.snapshot()
        if self._is_stopped:
            return
        if not now.backend.info.runs_in_kernel:
            shown = self.documents.get("state")
            if shown and self._is_outdated() != (state.OUTDATED in shown["notices"]):
                self.submit(lambda: self.show_state(self.engine.snapshot()), None, "notices")
            return
        try:
            if now.context != self._context:
                self._context = now.context
                self.engine.take_context(now)
        except GdebugError as error:
            self.publish(status={"busy": False, "error": str(error)})

    def show_in(self, side: Side, graph: str) -> None:
        self.panes.choose(side, graph)
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            self.jobs.cancel()
            self.background.cancel()
            self.publish(status={"busy": True}, generation=self.engine.snapshot().generation)
            self.submit(self._redraw, "Optimizing", "redraw", cancel_on_change=True)

    def _redraw(self) -> None:
        now = self.engine.snapshot()
        try:
            check_cancelled()
            self._context = now.context
            is_large = len(now.exported.graph.nodes) > _MANY_NODES
            with gc_paused_for(_PAUSE_SECONDS) if is_large else nullcontext():
                self._draw(now)
        except Exception as error:
            status: StatusDoc = {"busy": False, "error": message_of(error)}
            status["stopped"] = isinstance(error, Cancelled)
            if status["stopped"] and self.jobs.is_waiting("redraw"):
                return
            with suppress(GdebugError):  # it is closed
                self.publish(now, left=self.panes.exported(now))
            self.publish(now, partitions=None)
            self.publish(
                now, right=None, diff=None, attribution=None, recompute=None, status=status
            )
        finally:
            self._head_start.task.cancel()
        self.show_run()

    def _draw(self, now: Snapshot) -> None:
        if self.panes.chosen["left"] == "exported":
            self.publish(now, left=self.panes.exported(now))
        self._is_outdated = now.exported.is_outdated
        self.show_state(now)
        self._show_results(now, ANALYSES)
        is_plan_slow = now.backend.info.optimizes_by_running
        if not is_plan_slow:  # first, so that the curve moves at once
            self.show_plan(now)
        optimized = now.optimized
        if is_plan_slow:
            self.publish(now, **self.panes.documents(now, optimized))
            self.show_plan(now)
        with gc_paused():
            documents = self.panes.documents(now, optimized)
            documents["state"] = state.state_document(self.engine, now, list(optimized.graphs))
            is_large = len(optimized.result.graph.nodes) > _MANY_NODES
            documents["attribution"] = None if is_large else state.early_attribution(optimized)
            documents["status"] = {"busy": False}
            drawn_at = time.monotonic() + _DRAWING_SECONDS * len(optimized.result.graph.nodes)
            self.background.submit(Job(lambda: _wait_until(drawn_at), "draw", True))
            self.publish(now, **documents)
        self.background.submit(Job(lambda: self._attribute(now, optimized), "attribute", True))

    def _attribute(self, now: Snapshot, optimized: Optimization) -> None:
        document = state.early_attribution(optimized)
        try:
            self.publish(now, attribution=document)
            for _ in state.attribute(optimized, document):
                self.publish(now, attribution=document)
        except Cancelled:
            if self.jobs.is_waiting("redraw"):
                return
        except Exception as error:
            document["error"] = message_of(error)
        document["done"] = True
        self.publish(now, attribution=document)

    def _show_results(self, now: Snapshot, names: Collection[str]) -> None:
        with self._lock:  # or an older list could overtake a newer one
            self.publish(now, **result_documents(names, now.results.latest(now.config).values()))

    def _show_partitions(self) -> None:
        with suppress(GdebugError):  # the redraw shows it
            self.publish(now := self.engine.snapshot(), partitions=partitions_document(now))

    def show_state(self, now: Snapshot) -> None:
        graphs = (self.documents.get("state") or {"graphs": []})["graphs"]
        self.publish(now, state=state.state_document(self.engine, now, graphs))

    def show_plan(self, now: Snapshot) -> None:
        self.publish(now, recompute=recompute_document(now.step) if now.base.train else None)

    def _follow_run(self) -> None:
        """A program steps far faster than a page draws, and should not wait for each picture."""
        time.sleep(max(0.0, self._followed_at + _FRAME_SECONDS - time.monotonic()))
        self.show_run()
        self._followed_at = time.monotonic()

    def show_run(self) -> None:
        active, now = self.engine.cursor.active, self.engine.snapshot()
        with suppress(GdebugError):  # the job was cancelled, or the session closed
            points = state.breakpoints_document(self.engine.cursor, now)
            if active is None:
                self.publish(breakpoints=points)
                return
            run = state.run_document(active, now, self.engine.cursor.runs.values())
            shown = self.documents.get("run")
            selection = state.selection_document(self.engine.cursor.selection)
            self.publish(run=run, selection=selection, breakpoints=points)
            if run != shown and run["graph"] and self.panes.reveal(run["graph"]):
                self.refresh()
