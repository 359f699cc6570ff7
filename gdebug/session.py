"""One model, its choices and its cached graphs."""

import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

from gdebug.backend.protocol import Backend, Spec, TrainingBackend
from gdebug.engine.optimizer import Optimizer, Specialization
from gdebug.engine.results import Results
from gdebug.engine.settings import changed, checked_dims, shown
from gdebug.engine.switches import PassList
from gdebug.errors import CLOSED, GdebugError, InputError, SetupError, UsageError, suggestion
from gdebug.execution.breakpoints import Breakpoint
from gdebug.execution.profile import Profile, profile
from gdebug.execution.shapes import measure_sizes
from gdebug.execution.stepper import HISTORY_BYTES, Run
from gdebug.files import write_whole
from gdebug.graph.diff import Diff
from gdebug.graph.model import Graph, Node
from gdebug.graph.sizes import concrete, nbytes_of
from gdebug.memory.report import Memory
from gdebug.progress import Task, current_task
from gdebug.recompute.api import Recompute, Step
from gdebug.verdicts.blame import Blame, blame
from gdebug.verdicts.compare import compare
from gdebug.verdicts.comparison import Comparison
from gdebug.verdicts.tolerances import Overrides
from gdebug.verdicts.trials import Trials

Listener = Callable[[str, Any], None]
"""Called with what changed (`setting`, `selection`, `run`, `closed`) or with a new result."""
Found = TypeVar("Found")
_KEEP: Any = object()
_MOST_SEEN = 64


class Session:
    """A model under the debugger. `gdebug.debug` makes one; a notebook displays it."""

    def __init__(
        self,
        open_backend: Callable[[Spec], Backend],
        spec: Spec,
        targets: Sequence[str],
        is_pair: bool,
        source: Path | None,
        inputs: Any = None,
        live: bool = True,
    ) -> None:
        self._open_backend, self._targets = open_backend, targets
        self._is_pair, self._source = is_pair, source
        self._opened: dict[tuple[str, bool], tuple[Backend, Optimizer]] = {}
        self._lock = threading.RLock()
        self._listeners: list[Listener] = []
        self._selected: tuple[str, str] | None = None
        self._run: Run | None = None
        self._widget: Any = None
        self._inputs, self._results = inputs, Results()
        self._inherited: Sequence[Breakpoint] = ()
        self._seen: dict[Spec, None] = {}
        """The latest settings that were looked at."""
        self.closed = False
        self.live = live
        """False if it was loaded without its model. It then shows what was saved."""
        self.passes = PassList(
            lambda: self._backend.passes(),  # noqa: PLW0108 (the backend follows the target)
            lambda: self._current().attribution,
            lambda: self._tell("setting"),
            self._register,
        )
        """The optimizer's passes, each with a switch."""
        self._recompute = Recompute(self._training_step, self._set_plan)
        self._base = Spec()
        try:
            self._adopt(spec)
        except BaseException:
            self.close()
            raise

    def _check_open(self) -> None:
        if self.closed:
            raise UsageError(CLOSED)

    def _adopt(self, spec: Spec) -> None:
        old = self._base
        self._base = spec = self._settle(spec)
        if spec.train and (spec.target, True) != (old.target, old.train):
            try:
                self._base = replace(spec, recompute=self._recompute._default())
            except BaseException:
                self._base = old
                raise

    def _settle(self, spec: Spec) -> Spec:
        """Open what a setting needs, so that it fails before it takes effect."""
        self._check_open()
        key = spec.target, spec.train
        if key not in self._opened:
            backend = self._open_backend(spec)
            self._opened[key] = backend, Optimizer(backend)
        backend = self._opened[key][0]
        spec = backend.resolve(spec)
        backend.export(spec)
        return spec

    @property
    def _backend(self) -> Backend:
        return self._opened[self._base.target, self._base.train][0]

    @property
    def _optimizer(self) -> Optimizer:
        return self._opened[self._base.target, self._base.train][1]

    @property
    def _spec(self) -> Spec:
        return self._backend.specialize(replace(self._base, disabled=self.passes.disabled))

    def _register(self, function: Callable[..., Any], name: str, description: str) -> None:
        self._backend.register(function, name, description)
        self._results.clear()
        self._optimizer.clear()

    def _current(self) -> Specialization:
        return self._at(self._spec)

    def _at(self, spec: Spec) -> Specialization:
        self._see(spec)
        return self._optimizer.get(spec)

    def _see(self, spec: Spec) -> None:
        self._seen = dict.fromkeys([*self._seen, spec][-_MOST_SEEN:])

    def _found(self, name: str, spec: Spec, side: str, result: Found) -> Found:
        self._results.keep(name, spec, side, result)
        self._tell(name, (spec, side, result))
        return result

    def _saved(self, name: str, side: str = "optimized") -> Any:
        if (found := self._results.under(self._spec).get((name, side))) is None:
            raise SetupError(
                f"The file holds no result of {name}() for this setting, and computing one needs "
                "the model. Give it to gdebug.load(path, model)."
            )
        return found

    def _tell(self, what: str, result: Any = None) -> None:
        for listener in list(self._listeners):
            listener(what, result)

    def _graph(self, which: str) -> Graph:
        if which not in ("exported", "optimized"):
            raise UsageError(f'graph= is "exported" or "optimized", not {which!r}.')
        return self.exported if which == "exported" else self.optimized

    @property
    def exported(self) -> Graph:
        """The model as it was exported or read."""
        return self._backend.export(self._base)

    @property
    def optimized(self) -> Graph:
        """The model after the passes that are on. It is made on first use, and cached."""
        return self._current().result.graph

    def diff(self) -> Diff:
        """Which nodes the optimizer kept, changed, added and removed."""
        return self._current().diff

    @property
    def settings(self) -> dict[str, Any]:
        """What `configure` sets."""
        return shown(self._base) | {"dims": dict(self.exported.dims)}

    def configure(
        self,
        *,
        target: str = _KEEP,
        device: str = _KEEP,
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
        trainable: Collection[str] | None = _KEEP,
    ) -> None:
        """Change settings. If one of them is refused, none changes.

        `level` is disable, basic, extended, layout or all, and `order` is default or priority.
        `dims` adds to the sizes given before; inputs are repeated or cut to fit.
        Under mixed precision, the ops in `allow` run in low precision and those in `block` in
        float32, whatever autocast would do.

        The rest are onnxruntime-training's: `cast_strategy` (NONE, INSERT_AND_REDUCE, FLOOD_FILL),
        `cast_level` (0 takes `allow` as its list; 1 or 2), `layer_norm_fp32`, `shapes` (static or
        dynamic), and `trainable` (parameter names; None leaves it to the model).
        """
        given = {"target": target, "device": device, "train": train, "precision": precision}
        given |= {"dims": dims, "level": level, "order": order, "allow": allow, "block": block}
        given |= {"cast_strategy": cast_strategy, "cast_level": cast_level, "shapes": shapes}
        given |= {"layer_norm_fp32": layer_norm_fp32, "trainable": trainable}
        with self._lock:
            known = self._backend.notices()
            changes = {name: value for name, value in given.items() if value is not _KEEP}
            self._adopt(changed(self._base, changes))
        self._tell("setting")
        if current_task() is None:  # the page shows them itself
            for notice in (notice for notice in self._backend.notices() if notice not in known):
                warnings.warn(notice, stacklevel=2)

    @property
    def selection(self) -> Node | None:
        """The node that is selected on the page. Set it to a node, a node's name or None."""
        if self._selected is None:
            return None
        side, name = self._selected
        return self._graph(side).by_name.get(name)

    @selection.setter
    def selection(self, node: Node | str | None) -> None:
        self._select(None if node is None else self._locate(node))

    def _select(self, selected: tuple[str, str] | None) -> None:
        self._selected = selected
        self._tell("selection")

    def _locate(self, node: Node | str) -> tuple[str, str]:
        name, left = node.name if isinstance(node, Node) else node, self.exported.by_name
        if isinstance(node, Node) and left.get(name) is node:
            return "exported", name
        try:
            right = self.optimized.by_name
        except GdebugError:
            right = {}
        if name not in right and name not in left:
            raise UsageError(f'There is no node "{name}".' + suggestion(name, [*right, *left]))
        return "optimized" if name in right else "exported", name

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write the optimized model, as it is now. For torch, an ExportedProgram (`.pt2`)."""
        self._backend.save(self._spec, self._writable(path))

    def save(self, path: str | os.PathLike[str], *, inputs: bool = True) -> None:
        """Write the graphs, choices, breakpoints and results to a file for `gdebug.load`.

        It holds the inputs unless `inputs` is false, and no weights beyond the smallest constants.
        """
        from gdebug.saved.saving import save

        with _followed(None):
            save(self, self._writable(path), inputs)

    def to_html(self, path: str | os.PathLike[str], *, source: bool = True) -> None:
        """Write the debugger, with the results so far, as one page that works offline.

        It holds no weights, input data or absolute paths; with `source=False`, no source lines.
        """
        from gdebug.ui.export.page import page_html

        with _followed(None):
            write_whole(self._writable(path), page_html(self, source).encode())

    def _writable(self, path: str | os.PathLike[str]) -> Path:
        self._check_open()
        target = Path(path).expanduser()
        if (
            self._source
            and target.exists()
            and self._source.exists()
            and target.samefile(self._source)
        ):
            raise UsageError(f"{path} is the model that is being debugged. Choose another path.")
        return target

    def run(self, graph: str = "optimized", *, history_bytes: int = HISTORY_BYTES) -> Run:
        """Start a run that is paused before the first node. The page follows the latest run.

        Past values are kept up to `history_bytes`; earlier ones are computed again when needed.
        """
        if not isinstance(history_bytes, Integral) or history_bytes < 0:
            raise UsageError(f"history_bytes must be a number of bytes, not {history_bytes!r}.")
        chosen = self._graph(graph)
        self._run = Run(
            chosen, self._backend.executor(chosen), history_bytes, lambda: self._tell("run")
        )
        for point in self._inherited:
            with suppress(UsageError):  # this graph has no such node
                self._run.break_on(**vars(point))
        self._inherited = ()
        self._tell("run")
        return self._run

    @property
    def breakpoints(self) -> Sequence[Breakpoint]:
        """Those of the latest run. After `gdebug.load`, the saved ones: the next run's."""
        return tuple(self._run.breakpoints) if self._run else self._inherited

    def profile(self, graph: str = "optimized", *, warmup: int = 2, repeats: int = 10) -> Profile:
        """Time each node, op type and scope over `repeats` whole runs."""
        spec, chosen = self._spec, self._graph(graph)
        if not self.live:
            return cast(Profile, self._saved("profile", graph))
        found = profile(self._backend, chosen, spec.device, warmup, repeats)
        return self._found("profile", spec, graph, found)

    def choose_faster(self, name: str, *, repeats: int = 10) -> dict[bool, float]:
        """Time whole runs with a pass off and on, such as `ChannelsLast`, and keep the faster.

        Returns the median seconds, by whether the pass was on.
        """
        spec, name = self._spec, self.passes[name].name
        seconds = {}
        for is_on, disabled in ((False, spec.disabled | {name}), (True, spec.disabled - {name})):
            graph = self._optimizer.get(replace(spec, disabled=disabled)).result.graph
            seconds[is_on] = profile(self._backend, graph, spec.device, 2, repeats).seconds
        (self.passes.enable if seconds[True] < seconds[False] else self.passes.disable)(name)
        return seconds

    def compare(self, *, atol: float | None = None, rtol: float | None = None) -> Comparison:
        """Check every value that the two graphs share, and a PyTorch model's export too.

        With `atol` or `rtol`, an element may be off by `atol + rtol·|expected|`. Without them,
        the tolerance follows each value's dtype, magnitude and quantization step.
        """
        if not self.live:
            return cast(Comparison, self._saved("compare"))
        return self._compare(self._spec, Overrides(atol, rtol))

    def _compare(self, spec: Spec, overrides: Overrides, whole_run: Any = None) -> Comparison:
        now = self._at(spec)
        found = compare(
            self._backend, spec, now.exported, now.result.graph, overrides, self._is_pair, whole_run
        )
        return self._found("compare", spec, "optimized", found)

    def blame(
        self,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> Blame:
        """Find the passes that break the model on these inputs. The switches stay as they are.

        `progress` is called with a line of text at each stage; without it, a search that takes
        a while shows a status line. Interrupting the kernel cancels it.
        """
        if not self.live:
            return cast(Blame, self._saved("blame"))
        spec, overrides = self._spec, Overrides(atol, rtol)
        self._see(spec)
        with _followed(progress):
            trials = Trials(self._backend, spec, overrides, self._is_pair)
            found = blame(
                trials,
                lambda: self._optimizer.get(spec).result,
                lambda: self._compare(spec, overrides, trials.actual),
                self._is_pair,
            )
        return self._found("blame", spec, "optimized", found)

    def memory(self, graph: str = "optimized", *, dims: Mapping[str, int] | None = None) -> Memory:
        """Liveness, storage clusters and an arena plan. `dims` forecasts other sizes."""
        spec, chosen = self._spec, self._graph(graph)
        if not dims and not self.live and ("memory", graph) in self._results.under(spec):
            return cast(Memory, self._saved("memory", graph))
        if not dims:
            measured, sizes = measure_sizes(self._backend, chosen)
            found = Memory(
                measured,
                sizes,
                lambda reuse: self._backend.measure_memory(chosen, reuse),
                partial(self._backend.run_in_arena, chosen),
            )
            self._results.keep("memory", spec, graph, found)
            return found
        for name in dims.keys() - chosen.dims.keys():
            known = ", ".join(chosen.dims) or "none: name some with debug(..., dims=)"
            raise InputError(f'There is no dimension "{name}". The model has {known}.')
        asked = {**chosen.dims, **dict(checked_dims(dims))}
        return Memory(
            chosen,
            {n: nbytes_of(v.dtype, concrete(v.shape, asked)) for n, v in chosen.values.items()},
        )

    @property
    def recompute(self) -> Recompute:
        """What a training step computes again instead of keeping. It needs `train=True`."""
        return self._recompute

    def _training_step(self) -> Step:
        backend, optimizer = self._backend, self._optimizer
        if not self._base.train:
            raise UsageError(
                "Recompute is for a training step: pass train=True to debug() or configure()."
            )
        return Step(
            cast(TrainingBackend, backend), self._spec, lambda s: optimizer.get(s).result.graph
        )

    def _set_plan(self, plan: frozenset[str]) -> None:
        with self._lock:
            self._base = replace(self._base, recompute=plan)
        self._tell("setting")

    def to_dot(self, graph: str = "optimized", *, scope: str | None = None) -> str:
        """A graph, or one scope of it, in Graphviz's language, with the diff marked."""
        from gdebug.ui.export.dot import to_dot

        chosen = self._graph(graph)
        try:
            states = self.diff().left if graph == "exported" else self.diff().right
        except GdebugError:  # the exported graph draws whatever the optimizer does
            states = {}
        return to_dot(chosen, states, scope)

    def draw(
        self, path: str | os.PathLike[str], graph: str = "optimized", *, scope: str | None = None
    ) -> None:
        """Write a graph as `.dot`, `.svg`, `.png` or `.pdf`. All but the first need Graphviz."""
        from gdebug.ui.export.dot import write_picture

        write_picture(self.to_dot(graph, scope=scope), Path(path).expanduser())

    @property
    def widget(self) -> Any:
        """The debugger as an ipywidgets widget, for use in layouts such as `VBox`."""
        from gdebug.ui.widget import Debugger

        with self._lock:
            self._check_open()
            self._widget = self._widget or Debugger(self)
        return self._widget

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return None if self.closed else self.widget.with_still(**options)

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self.exported.nodes):,} nodes exported"
        return f"<gdebug.Session {self._backend.title}: {state}>"

    def clear_cache(self) -> None:
        """Forget every optimized graph. They are made again when they are needed."""
        self._optimizer.clear()

    def close(self) -> None:
        """End the worker processes and delete the temporary files."""
        if not self.closed:
            self.closed = True
            self._tell("closed")
            self._listeners.clear()
            self._run = self._widget = self._inputs = None
            self._results.clear()
            self._recompute._planners.clear()
            for backend, optimizer in self._opened.values():
                optimizer.clear()
                backend.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()


@contextmanager
def _followed(progress: Callable[[str], None] | None) -> Iterator[None]:
    from gdebug.ui.status import status_line

    if progress is None and current_task() is not None:  # the page follows it already
        yield
        return
    with status_line() as show, Task(progress or show).active():
        yield
