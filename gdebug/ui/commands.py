"""What the page can ask of the kernel."""

import base64
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gdebug.errors import Cancelled, CrashError, OptimizerError, RunError, SetupError, UsageError
from gdebug.execution.stepper import Run
from gdebug.progress import check_cancelled
from gdebug.tables import plain
from gdebug.ui.cells import between_cells, watch_cells
from gdebug.ui.documents.recompute import frontier_document
from gdebug.ui.documents.state import result_document
from gdebug.ui.export.page import page_html
from gdebug.ui.presenter import Presenter, message_of
from gdebug.ui.timing import profile_in_good_time

_MOVES = ("step", "back", "step_into", "step_over", "step_out", "resume", "restart")
# command → what the page shows while it runs, and whether a change of setting cancels it
_QUEUED: dict[str, tuple[str | None, bool]] = {
    "switch": (None, False),
    "configure": ("Changing the setting", False),
    "move": ("Running", False),
    "breakpoint": (None, False),
    "replace": (None, False),
    "inspect": (None, False),
    "compare": ("Comparing", True),
    "blame": ("Looking for the cause", True),
    "repro": ("Reducing the model", True),
    "memory": ("Planning memory", True),
    "profile": ("Profiling", True),
    "trace": (None, False),
    "page": ("Making the page", False),
    "archive": ("Saving the session", False),
    "plan": ("Planning", False),
    "frontier": ("Searching for plans", False),
}


class Commands:
    def __init__(self, presenter: Presenter) -> None:
        self._page, self._session = presenter, presenter.session
        if self._session._targets:
            watch_cells()

    def _result(self, name: str, side: str) -> Any:
        found = self._session._results.under(self._session._spec).get((name, side))
        if found is None:
            raise UsageError(f"There is no {name} result for this setting yet.")
        return found

    def handle(self, message: Mapping[str, Any], send: Callable[[Any], None]) -> None:
        """Queue a request, and return at once."""
        method, arguments = message.get("method"), message.get("arguments") or {}

        def answer() -> None:
            reply: dict[str, Any] = {}
            try:
                check_cancelled()
                if method not in (*_QUEUED, "select", "cancel", "retry"):
                    raise UsageError(f'The kernel knows no request "{method}". Reload the page.')
                with between_cells() if self._touches_torch(method, arguments) else nullcontext():
                    reply["result"] = plain(getattr(self, str(method))(**arguments))
            except Cancelled:
                reply["cancelled"] = True
            except Exception as error:
                reply["error"] = message_of(error)
            send({"id": message.get("id"), "revision": self._page.revision, **reply})

        if method not in _QUEUED:
            answer()
            return
        if method in ("switch", "configure", "plan"):
            self._page.jobs.cancel()
        label, yields = _QUEUED[method]
        self._page.submit(answer, label, yields=yields)

    def _touches_torch(self, method: Any, arguments: Mapping[str, Any]) -> bool:
        """Another target means an export; a run draws from the random generators."""
        works = method in _QUEUED and method not in ("switch", "plan")
        return works and (
            "target" in arguments or "train" in arguments or self._session._backend.runs_in_kernel
        )

    def select(self, side: str | None = None, name: str | None = None) -> None:
        self._session._select((side, name) if side and name else None)

    def cancel(self) -> None:
        self._page.jobs.cancel(everything=True)

    def retry(self) -> None:
        self._page.refresh()

    def switch(self, names: list[str], on: bool | None) -> None:
        """`on` is None to go back to the defaults."""
        passes = self._session.passes
        if on is None:
            passes.reset()
        else:
            (passes.enable if on else passes.disable)(*names)

    def configure(self, **settings: Any) -> None:
        self._session.configure(**settings)

    def _run_on(self, side: str) -> Run:
        """The session's run if it is of that graph, else a new one with the same breakpoints."""
        old = self._session._run
        if old is not None and self._page.side_of(old.graph) == side:
            return old
        run = self._session.run(side)
        for point in old.breakpoints if old else ():
            with suppress(UsageError):  # this graph has no such node
                run.break_on(**vars(point))
        return run

    def move(self, side: str, how: str, node: str | None = None) -> None:
        run = self._run_on(side)
        try:
            if how in _MOVES:
                getattr(run, how)()
            elif node is None:
                run.back(run.position)
            else:
                run.goto(node)
        except RunError:
            if run.error is None:
                raise
        finally:
            self._page.show_run()

    def breakpoint(self, side: str, remove: int | None = None, **conditions: Any) -> None:
        run = self._run_on(side)
        if remove is None:
            run.break_on(**conditions)
        else:
            del run.breakpoints[remove : remove + 1]
        self._page.show_run()

    def replace(self, side: str, value: str, text: str) -> None:
        try:
            number = float(text)
        except ValueError:
            raise UsageError(
                f'"{text}" is not a number. From Python: run.replace(name, array).'
            ) from None
        self._run_on(side).replace(value, number)

    def inspect(self, side: str, value: str, window: Mapping[str, Any]) -> Any:
        """A summary and a window of a value, or None if no run has reached it."""
        run = self._session._run
        if run is None or self._page.side_of(run.graph) != side:
            graph = self._session._graph(side)
            known = graph.values.get(value)
            if known is None or not (known.is_constant or known.kind == "input"):
                return None
            run = Run(graph, self._session._backend.executor(graph), 0, lambda: None)
        stored = run.graph.values.get(value)
        if stored and stored.layout and stored.origin:
            value = stored.origin  # read in the exported graph's order, not the runtime's
        try:
            summary = run.summary(value)
        except UsageError:
            return None
        return {"summary": summary.to_dict(), "window": asdict(run.window(value, **window))}

    def compare(self) -> None:
        self._session.compare()

    def blame(self) -> None:
        self._session.blame()

    def repro(self, folder: str) -> str:
        saved = self._result("blame", "optimized").save_repro(folder)
        return f"Saved {len(saved.nodes)} nodes to {saved.folder.absolute()}. {saved.privacy}"

    def memory(self) -> None:
        spec = self._session._spec
        sides = ["optimized"] + ["exported"] * (not self._page.has_result("memory", "exported"))
        plans = {}
        for side in sides:
            with suppress(OptimizerError, CrashError):  # the right pane shows that
                plans[side] = self._session.memory(side)
                self._page.show_result("memory", spec, side, result_document(plans[side]))
        for side, plan in plans.items():
            with suppress(OptimizerError, RunError, CrashError, SetupError):
                for reuse in (False, True):
                    plan.measured(reuse)
            self._page.show_result("memory", spec, side, result_document(plan))

    def plan(self, how: str, **given: Any) -> None:
        recompute = self._session.recompute
        if how == "take":  # by its peak, since a fit may have added points since the drawing
            recompute.plan = next(p for p in recompute.frontier() if p.peak_bytes <= given["peak"])
        elif how in ("enable", "disable", "reset", "configure", "fit"):
            getattr(recompute, how)(**given)
        self._page.show_plan(self._session._spec)  # with the reply, so that no tick springs back

    def frontier(self) -> None:
        document = frontier_document(self._session.recompute)
        self._page.show_result("frontier", self._session._spec, "optimized", document)
        self._page.show_plan(self._session._spec)

    def profile(self) -> None:
        self._page.background.wait()  # its work would show in the timings
        for side in ("optimized", "exported"):
            profile_in_good_time(self._session, side)

    def trace(self, side: str) -> Any:
        return self._result("profile", side).trace()

    def page(self, source: bool) -> str:
        return page_html(self._session, source)

    def archive(self, inputs: bool) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self._session.save(path := Path(folder, "session"), inputs=inputs)
            return base64.b64encode(path.read_bytes()).decode()
