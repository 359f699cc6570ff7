"""`Session`: the public face of an engine. It holds no state but its widget."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, cast, overload

from gdebug.backend.capabilities import require
from gdebug.check.report import CheckReport
from gdebug.engine.analyses import forecast_memory
from gdebug.engine.engine import Engine
from gdebug.engine.partitions import timed_partitions
from gdebug.engine.settings import settings_of
from gdebug.engine.switches import PassList, choose_faster, choose_faster_of
from gdebug.engine.tuning import tune_and_apply
from gdebug.errors import GdebugError, UsageError
from gdebug.execution.breakpoints import Breakpoint
from gdebug.execution.profile import Profile
from gdebug.execution.stepper import HISTORY_BYTES, Run
from gdebug.faster.choice import FasterChoice
from gdebug.files import replacing
from gdebug.gc_pause import collect_soon
from gdebug.graph.diff import Diff
from gdebug.graph.model import Graph, Node
from gdebug.graph.partitions import Partitions
from gdebug.graph.tracing import Breaks, Guards, tracing_of, why_not_fused
from gdebug.memory.report import Memory
from gdebug.progress import current_task
from gdebug.recompute.api import Recompute
from gdebug.tuning.result import Tuning
from gdebug.ui.status import with_progress
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.comparison import Comparison
from gdebug.verdicts.criterion import Metric

_KEEP: Any = object()


class Session:
    """A model under the debugger. `gdebug.debug` makes one; a notebook displays it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._widget: Any = None
        self._widget_lock = threading.Lock()
        self._forgotten = weakref.finalize(self, collect_soon)
        self._forgotten.atexit = False

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._engine.is_closed

    @property
    def live(self) -> bool:
        """False if it was loaded without its model. It then shows what was saved."""
        return self._engine.is_live

    @property
    def passes(self) -> PassList:
        """The optimizer's passes, each with a switch."""
        return PassList(self._engine)

    @property
    def exported(self) -> Graph:
        """The model as it was exported or read."""
        return self._engine.snapshot().graph("exported")

    @property
    def optimized(self) -> Graph:
        """The model after the passes that are on. It is made on first use, and cached."""
        return self._engine.snapshot().graph("optimized")

    @property
    def graphs(self) -> dict[str, Graph]:
        """By name, in pipeline order: "exported", each stage that is on, and "optimized"."""
        return self._engine.snapshot().graphs

    @property
    def partitions(self) -> Partitions:
        """What the device's provider took and what fell back to the CPU, in run order."""
        now = self._engine.snapshot()
        measure = partial(self._engine.analyze, "profile", now, warmup=1, repeats=5)
        return timed_partitions(now, measure)

    @property
    def breaks(self) -> Breaks:
        """For `target="compile"`: where Dynamo ends a graph, each with its reason and line."""
        return Breaks(tracing_of(self.exported).breaks)

    @property
    def guards(self) -> Guards:
        """For `target="compile"`: what must stay as it is, or the model is compiled again."""
        return Guards(tracing_of(self.exported).guards)

    def why_not_fused(self, first: Node | str, second: Node | str) -> str:
        """For `target="compile"`: why two neighbouring kernels or extern calls are apart."""
        tracing_of(self.exported)
        return why_not_fused(self.optimized, first, second)

    def diff(self) -> Diff:
        """Which nodes the optimizer kept, changed, added and removed."""
        return self._engine.snapshot().optimized.diff

    @property
    def settings(self) -> dict[str, Any]:
        """What `configure` sets, but the inputs."""
        snapshot = self._engine.snapshot()
        return settings_of(snapshot.base, snapshot.exported.graph.dims)

    def configure(
        self,
        *,
        target: str = _KEEP,
        device: str = _KEEP,
        provider_options: Mapping[str, Any] | None = _KEEP,
        train: bool = _KEEP,
        precision: str | None = _KEEP,
        dims: Mapping[str, int] | None = _KEEP,
        level: str = _KEEP,
        order: str = _KEEP,
        allow: Collection[str] = _KEEP,
        block: Collection[str] = _KEEP,
        cast_strategy: str = _KEEP,
        cast_level: int = _KEEP,
        layer_norm_fp32: bool = _KEEP,
        shapes: str = _KEEP,
        calibration: Any = _KEEP,
        trainable: Collection[str] | None = _KEEP,
        inputs: Any = _KEEP,
        loss: Callable[[Any], Any] | str | None = _KEEP,
        **options: Any,
    ) -> None:
        """Change settings. If one of them is refused, none changes.

        Each target and mode keeps its own settings and recompute plan for when you come back.
        `inputs` are as for `debug`; a module is exported again only if their shapes demand it.
        `loss` is too, and can be given until the first training step is recorded.
        `level` is disable, basic, extended, layout or all, and `order` is default or priority.
        `provider_options` are the device's own, and are dropped when the device changes.
        `dims` adds to the sizes given before; inputs are repeated or cut to fit.
        Under mixed precision, the ops in `allow` run in low precision and those in `block` in
        float32, whatever autocast would do. For ONNX inference, `precision` is int8, int8-static,
        int4 or fp16; `block` then takes op types, nodes and scopes, `calibration` takes samples as
        `check` does, and the quantizer's settings, such as `per_channel`, are further options.

        The rest are onnxruntime-training's: `cast_strategy` (NONE, INSERT_AND_REDUCE, FLOOD_FILL),
        `cast_level` (0 takes `allow` as its list; 1 or 2), `layer_norm_fp32`, `shapes` (static or
        dynamic), and `trainable` (parameter names; None leaves it to the model).
        """
        given = {**locals(), **options}
        del given["self"], given["options"]
        notices = self._engine.configure({n: v for n, v in given.items() if v is not _KEEP})
        for notice in notices if current_task() is None else ():  # the page shows them itself
            warnings.warn(notice, stacklevel=2)

    @property
    def selection(self) -> Node | None:
        """The selected node, which follows the latest run. Set it to a node, its name or None."""
        return self._engine.cursor.selected(self._engine.snapshot())

    @selection.setter
    def selection(self, node: Node | str | None) -> None:
        if node is None:
            self._engine.cursor.select("exported", None)
        else:
            self._engine.cursor.select_anywhere(self._engine.snapshot(), node)

    def save_model(self, path: str | os.PathLike[str], graph: str = "optimized") -> None:
        """Write one of `graphs` as a model. For torch, an ExportedProgram (`.pt2`)."""
        now = self._engine.checked_snapshot()
        with self._replacing(path) as file:
            require(now.can.save_model)(now.graph(graph), now.exported.inputs, file)

    def save(self, path: str | os.PathLike[str], *, inputs: bool = True) -> None:
        """Write the graphs, choices, breakpoints and results to a file for `gdebug.load`.

        It holds the inputs unless `inputs` is false, and no weights beyond the smallest constants.
        """
        from gdebug.saved.saving import archive_of

        with self._replacing(path, is_archive=True) as file, with_progress():
            data, omissions = archive_of(self._engine, self._engine.checked_snapshot(), inputs)
            file.write_bytes(data)
        for omission in omissions:
            warnings.warn(omission, stacklevel=2)

    def to_html(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Write the debugger, with the results so far, as one page that works offline.

        It holds no weights, input data or absolute paths; with `source=False`, no source lines.
        """
        from gdebug.ui.export.page import page_html

        with self._replacing(path) as file, with_progress():
            html, omissions = page_html(self._engine, self._engine.checked_snapshot(), source)
            file.write_bytes(html.encode())
        for omission in omissions:
            warnings.warn(omission, stacklevel=2)

    def _replacing(
        self, path: str | os.PathLike[str], is_archive: bool = False
    ) -> AbstractContextManager[Path]:
        self._engine.check_open()
        return replacing(path, self._engine.request.sources, is_archive)

    def run(self, graph: str = "optimized", *, history_bytes: int | str = HISTORY_BYTES) -> Run:
        """Start a run that is paused before the first node. The page follows the latest run.

        Past values are kept up to `history_bytes`; earlier ones are computed again when needed.
        """
        return self._engine.cursor.start_run(self._engine.snapshot(), graph, history_bytes)

    @property
    def breakpoints(self) -> Sequence[Breakpoint]:
        """Those of the latest run. After `gdebug.load`, the saved ones: the next run's."""
        return self._engine.cursor.breakpoints

    def _analyze(self, name: str, graph: str = "optimized", **parameters: Any) -> Any:
        return self._engine.analyze(name, self._engine.snapshot(), graph, **parameters)

    def profile(self, graph: str = "optimized", *, warmup: int = 2, repeats: int = 10) -> Profile:
        """Time each node, op type and scope over `repeats` whole runs."""
        return cast(Profile, self._analyze("profile", graph, warmup=warmup, repeats=repeats))

    @overload
    def choose_faster(self, name: str, *, repeats: int = 10) -> dict[bool, float]: ...

    @overload
    def choose_faster(
        self,
        name: None = None,
        *,
        repeats: int = 10,
        samples: Any = None,
        metric: Metric | None = None,
        limit: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> FasterChoice: ...

    def choose_faster(
        self,
        name: str | None = None,
        *,
        repeats: int = 10,
        samples: Any = None,
        metric: Metric | None = None,
        limit: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> dict[bool, float] | FasterChoice:
        """Time each stage and pass switched, and keep what is faster beyond the noise and passes
        `check(samples, metric=, limit=)`. `repeats` are the rounds of one timing, 8 at least.

        With the `name` of a pass, such as `ChannelsLast`, it times that one off and on and keeps
        the faster, unchecked. It then returns the median seconds, by whether the pass was on.
        """
        checks = {"samples": samples, "metric": metric, "limit": limit}
        if name is not None and any(given is not None for given in checks.values()):
            raise UsageError("samples=, metric= and limit= are for choose_faster() with no name.")
        with with_progress(progress):
            if name is not None:
                return choose_faster_of(self._engine, name, repeats)
            return choose_faster(self._engine, repeats=repeats, **checks)

    def compare(
        self,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        metric: Metric | None = None,
        limit: float | None = None,
    ) -> Comparison:
        """Check every value that the two graphs share, and a PyTorch model's export too.

        With `atol` or `rtol`, an element may be off by `atol + rtol·|expected|`. With `limit`, the
        outputs' error by `metric` may reach that. Without them, the tolerance follows each value's
        dtype and magnitude; behind a lossy stage, the outputs may be 0.05 off.
        """
        found = self._analyze("compare", atol=atol, rtol=rtol, metric=metric, limit=limit)
        return cast(Comparison, found)

    def blame(
        self,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        metric: Metric | None = None,
        limit: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> Blame:
        """Find the passes that break the model on these inputs. The switches stay as they are.

        The bounds are those of `compare()`.
        `progress` is called with a line of text at each stage; without it, a search that takes
        a while shows a status line. Interrupting the kernel cancels it.
        """
        with with_progress(progress):
            found = self._analyze("blame", atol=atol, rtol=rtol, metric=metric, limit=limit)
            return cast(Blame, found)

    def check(
        self,
        samples: Any = None,
        *,
        dims: Mapping[str, Iterable[int] | int] | None = None,
        steps: int = 1,
        metric: Metric | None = None,
        limit: float | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> CheckReport:
        """Judge the outputs on many inputs, a row for each. The session's own stay as they are.

        `samples` is any iterable of inputs, or a folder or glob of input files; the default is
        the session's inputs. `dims` has sizes to sweep, as `{"seq": [1, 7, 512]}`. `steps` are
        calls in a row, with buffers and a key-value cache carried along. The bounds are those of
        `compare()`, and `progress` is as for `blame()`.
        """
        asked: dict[str, Any] = {
            "samples": samples,
            "dims": dims,
            "steps": None if steps == 1 else steps,
        }
        asked |= {"metric": metric, "limit": limit, "atol": atol, "rtol": rtol}
        if any(given is not None for given in asked.values()):  # a saved report is of others
            require(self._engine.snapshot().can.run)
        with with_progress(progress):
            return cast(
                CheckReport, self._analyze("check", "optimized", **asked | {"steps": steps})
            )

    def tune(
        self,
        samples: Any = None,
        *,
        metric: Metric | None = None,
        limit: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> Tuning:
        """Find the fastest model of the session's precision whose error on every sample is within
        `limit`, and apply it. If there is none, nothing changes, and `.ok` is false.

        It searches the quantizer's settings and the nodes that stay in float32. The arguments are
        those of `check()`. Interrupting the kernel ends the search with the best plan so far.
        """
        with with_progress(progress):
            found = tune_and_apply(self._engine, samples, metric=metric, limit=limit)
        if not found.ok:  # a script would else go on to save the untuned model
            warnings.warn(found.finding, stacklevel=2)
        return found

    def memory(self, graph: str = "optimized", *, dims: Mapping[str, int] | None = None) -> Memory:
        """Liveness, storage clusters and an arena plan. `dims` forecasts other sizes."""
        if dims:
            return forecast_memory(self._engine.snapshot().graph(graph), dims)
        return cast(Memory, self._analyze("memory", graph))

    @property
    def recompute(self) -> Recompute:
        """What a training step computes again instead of keeping. It needs `train=True`."""
        return self._engine.recompute(with_progress)

    def to_dot(self, graph: str = "optimized", *, scope: str | None = None) -> str:
        """A graph, or one scope of it, in Graphviz's language, with the diff marked."""
        from gdebug.ui.export.dot import to_dot

        snapshot = self._engine.snapshot()
        name, states = snapshot.graph_name(graph), cast(Mapping[str, str], {})
        with suppress(GdebugError):  # the exported graph draws whatever the optimizer does
            now = snapshot.optimized
            states = (
                now.diff.left if name == "exported" else now.diff_between("exported", name).right
            )
        return to_dot(snapshot.graph(name), states, scope)

    def draw(
        self, path: str | os.PathLike[str], graph: str = "optimized", *, scope: str | None = None
    ) -> None:
        """Write a graph as `.dot`, `.svg`, `.png` or `.pdf`. All but the first need Graphviz."""
        from gdebug.ui.export.dot import write_picture

        with self._replacing(path) as file:
            write_picture(self.to_dot(graph, scope=scope), file)

    @property
    def widget(self) -> Any:
        """The debugger as an ipywidgets widget, for use in layouts such as `VBox`."""
        from gdebug.ui.widget import Debugger

        with self._widget_lock:
            self._engine.check_open()
            if self._widget is None or not self._widget.is_open:
                if self._widget is not None:
                    self._widget.close()
                self._widget = Debugger(self._engine, self)
        return self._widget

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return None if self.closed else self.widget.with_preview(**options)

    def __repr__(self) -> str:
        return str(self._engine)

    def clear_cache(self) -> None:
        """Forget every optimized graph. They are made again when they are needed."""
        self._engine.clear_cache()

    def close(self) -> None:
        """End the worker processes and delete the temporary files."""
        self._forgotten.detach()
        self._engine.close()
        self._widget = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()


def engine_of(session: Session) -> Engine:
    """For the command and for tests. It is no part of the public surface."""
    return session._engine
