"""The ONNX backend: export, then onnxscript, then ONNX Runtime."""

import platform
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, PlacedRun, Sample
from gdebug.backend.optimized import Optimized, PassInfo
from gdebug.backend.protocol import Backend, Spec
from gdebug.backend.reference import EagerRecord
from gdebug.backends.onnx import repro
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.digest import digest_of
from gdebug.backends.onnx.model.normalize import blaming_the_model, name_nodes
from gdebug.backends.onnx.model.save import save_model
from gdebug.backends.onnx.model.source import ModelFile, OnnxSource, open_model
from gdebug.backends.onnx.ort import installs, measuring
from gdebug.backends.onnx.ort import passes as runtime_passes
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.backends.onnx.program import OnnxProgram, Staged, describe, describe_rewritten
from gdebug.backends.tf32 import in_tf32
from gdebug.cache import Cache
from gdebug.errors import RunError, UsageError
from gdebug.gc_pause import gc_paused
from gdebug.graph.lineage import Evidence, is_same_work, link
from gdebug.graph.matching import pair_ends
from gdebug.graph.model import Graph, Node, Provenance, Trait
from gdebug.progress import report

_HEAVY_BYTES = 16 << 20
"""From here on, not rewriting the weights saves more than ModelCompiler costs."""
_MANY_WEIGHTS = 2000
"""A session takes quadratic time to set its weights up, and ModelCompiler skips that."""


class OnnxBackend:
    runs_in_kernel = False

    def __init__(self, opened: OnnxSource, runtime: OnnxRuntime) -> None:
        self._opened, self._runtime = opened, runtime
        self._workspace, self._weights = opened.file.workspace, opened.file.weights
        self._exports: Cache[Any, Graph] = Cache(4)
        self._stages: Cache[Any, Staged] = Cache(8)
        self._staged_graphs: Cache[Any, Graph] = Cache(4)
        self._built: Cache[Any, ModelFile] = Cache(1)
        self._placed: Cache[Any, Mapping[str, str]] = Cache(4)
        self._lock = threading.Lock()
        self._weights.prepare()

    @property
    def title(self) -> str:
        return self._opened.title

    def notices(self) -> Sequence[str]:
        return [] if self._runtime.is_installed else [installs.NO_RUNTIME]

    def choices(self) -> Mapping[str, Sequence[str]]:
        return {key: self._runtime.about[f"{key}s"] for key in ("device", "level", "order")}

    def resolve(self, spec: Spec) -> Spec:
        self._workspace.check_open()
        if spec.precision or spec.allow or spec.block:
            raise UsageError(
                'Mixed precision needs target="torch". For ONNX, convert the model and '
                "pass it as against=."
            )
        spec = replace(
            spec,
            device=self._runtime.device(spec.device),
            level=self._runtime.option("level", spec.level),
            order=self._runtime.option("order", spec.order),
        )
        opened, dims = self._opened, dict(spec.dims)
        if opened.module and dims.keys() - feeds.sizes_of(opened.named, opened.given or {}).keys():
            report("Exporting with dynamic shapes")
            self._opened = open_model(
                *opened.module, dims, self._workspace, self._weights, opened.limits
            )
        if dims:
            self._opened.inputs(dims)
        return spec

    def specialize(self, spec: Spec) -> Spec:
        return spec

    def tf32(self, spec: Spec) -> Trait:
        return in_tf32(spec.device)

    def register(self, function: Callable[..., Any], name: str, description: str) -> None:
        raise UsageError('A pass of your own is an FX pass, and needs target="torch".')

    def run_in_arena(self, graph: Graph, offsets: Mapping[str, int], size: int) -> PlacedRun:
        raise UsageError('ONNX Runtime places its own results; a checked run needs target="torch".')

    def export(self, spec: Spec) -> Graph:
        opened = self._opened
        key = opened, spec.dims, spec.device
        return self._exports.get(key, lambda: self._as_it_is(opened, spec))

    def _as_it_is(self, opened: OnnxSource, spec: Spec) -> Graph:
        inputs = opened.inputs(dict(spec.dims))
        with blaming_the_model(opened.title):
            graph = describe(opened.file.model, feeds.sizes_of(opened.named, inputs), opened.title)
        return replace(
            graph, program=OnnxProgram(opened.file, SessionSettings(spec.device), inputs)
        )

    @cached_property
    def script_passes(self) -> Sequence[PassInfo]:
        from gdebug.backends.onnx.stages import script_passes

        return script_passes.listed(on=self._opened.from_torch or not self._runtime.is_installed)

    def passes(self) -> Sequence[PassInfo]:
        return [*self.script_passes, *self._runtime.passes]

    def script_off(self, spec: Spec) -> tuple[str, ...] | None:
        """onnxscript's passes that are off; None if all are."""
        off = tuple(info.name for info in self.script_passes if info.name in spec.disabled)
        return None if len(off) == len(self.script_passes) else off

    def _settings(self, spec: Spec) -> SessionSettings:
        off = tuple(info.name for info in self._runtime.passes if info.name in spec.disabled)
        return SessionSettings(spec.device, spec.level, spec.order, off)

    def _stage(self, spec: Spec) -> Staged:
        file, off = self._opened.file, self.script_off(spec)
        if off is None:
            return Staged(file)
        return self._stages.get((file, off), lambda: _run_stage(file, off))

    def _staged_graph(self, exported: Graph, staged: Staged) -> Graph:
        def make() -> Graph:
            graph = describe(staged.file.model, exported.dims, exported.name)
            return link(exported, graph, Evidence(origins=staged.origins))

        if staged.file is exported.program.file:
            return exported
        return self._staged_graphs.get((exported, staged), make)

    def _rewrite(
        self, file: ModelFile, settings: SessionSettings, weights: str | None
    ) -> tuple[Any, Any]:
        is_heavy = (
            len(file.model.graph.initializer) > _MANY_WEIGHTS or file.weight_bytes > _HEAVY_BYTES
        )
        arguments = file.path, settings, weights, is_heavy
        data, log = self._runtime.worker(settings.device).call(
            "optimizing the model", "optimize", *arguments
        )
        return ModelProto.FromString(data), log

    def optimize(self, spec: Spec) -> Optimized:
        self._workspace.check_open()
        exported, staged = self.export(spec), self._stage(spec)
        before = self._staged_graph(exported, staged)
        settings, provenance = self._settings(spec), Provenance()
        program = OnnxProgram(
            staged.file, settings, self._renamed(exported.program.inputs, staged.file)
        )
        if self._runtime.is_installed:
            report("Running ONNX Runtime's passes")
            model, log = self._rewrite(staged.file, settings, None)
            program = replace(program, is_rewritten=True, unnamed=frozenset(name_nodes(model)))
            graph = describe_rewritten(before, model, provenance)
        else:
            model, log = staged.file.model, []
            graph = link(before, before, Evidence(), provenance)
        graph = replace(graph, program=program)
        if spec.order != "default":
            try:
                graph = measuring.in_run_order(self._runtime.worker(spec.device), graph)
            except RunError as error:
                raise RunError(
                    f"The {spec.order} order shows only in a run, and: {error}"
                ) from None
        makers, rewritten = _makers(before, graph, staged)
        return Optimized(
            graph,
            provenance,
            protos.fingerprint(model),
            tuple(dict.fromkeys([*staged.effects, *(name for name, fired in log if fired)])),
            staged.effects,
            makers,
            staged.removers,
            rewritten,
        )

    def _with_weights(self, file: ModelFile, settings: SessionSettings) -> ModelFile:
        """ONNX Runtime's result with the weights that it folded. Only the latest is kept."""
        return self._built.get((file, settings), lambda: self._build(file, settings))

    def _build(self, file: ModelFile, settings: SessionSettings) -> ModelFile:
        report("Building the weights")
        built = ModelFile(ModelProto(), self._workspace, self._weights)
        weights = self._workspace.new_path(".bin", owner=built)
        try:
            built.model = self._rewrite(file, settings, weights.name)[0]
        except BaseException:
            weights.unlink(missing_ok=True)  # the traceback would keep its owner alive
            raise
        return built

    def _measurable(self, graph: Graph) -> Graph:
        program: OnnxProgram = graph.program
        if program.is_rewritten or program.settings.device != "cpu":
            return graph
        return measuring.in_listed_order(graph, self._build(program.file, program.settings))

    def _runnable(self, program: OnnxProgram) -> ModelFile:
        self._weights.ready()
        if not program.is_rewritten:
            return program.file
        built = self._with_weights(program.file, program.settings)
        with self._lock:
            name_nodes(built.model)
        return built

    def save(self, spec: Spec, path: Path) -> None:
        file = self._stage(spec).file
        if self._runtime.is_installed:
            file = self._with_weights(file, self._settings(spec))
        save_model(file, path)

    def executor(self, graph: Graph) -> Executor:
        program: OnnxProgram = graph.program
        device = program.settings.device
        stepper = self._runtime.worker(device, stepping=True)
        stepper.start()
        file = self._runnable(program)

        def assigned() -> Mapping[str, str]:
            worker = self._runtime.worker(device)
            return (
                worker.call("placing nodes", "placements", file.path, SessionSettings(device)) or {}
            )

        placed = {} if device == "cpu" else self._placed.get(program, assigned)
        is_made_up = self._opened.given is None
        return OnnxExecutor(graph, file, program.inputs, stepper, device, placed, is_made_up)

    def measure(self, graph: Graph, warmup: int, repeats: int) -> Measurement:
        worker = self._runtime.worker(graph.program.settings.device)
        return measuring.time_runs(worker, self._measurable(graph), warmup, repeats)

    def measure_memory(self, graph: Graph, reuse: bool) -> Sequence[Sample]:
        worker = self._runtime.worker(graph.program.settings.device)
        return measuring.watch_allocator(worker, self._measurable(graph), reuse)

    def trial(
        self, spec: Spec, optimize: bool = True, last: Collection[str] = ()
    ) -> Mapping[str, Any]:
        inputs = self._opened.inputs(dict(spec.dims))
        if not optimize:
            return self._run_whole(self._opened.file, SessionSettings(spec.device), inputs)
        first = replace(spec, disabled=spec.disabled | set(last))
        file, settings = self._stage(first).file, self._settings(first)
        staying = {info.inside for info in self.passes() if info.name in last} | set(last)
        others = {info.name for info in self.passes() if not info.tidies} - staying
        if any(info.name in last for info in self.script_passes):
            file = _run_stage(file, others).file
        elif last:
            file = self._with_weights(file, settings)
            settings = self._settings(replace(spec, disabled=frozenset(others)))
        results = self._run_whole(file, settings, self._renamed(inputs, file))
        pairs = pair_ends(self.export(spec).outputs, list(results))
        return {pairs.get(name, name): data for name, data in results.items()}

    def _renamed(self, inputs: feeds.Inputs, file: ModelFile) -> feeds.Inputs:
        """onnxscript renames an input that is also an output."""
        ends = (model.graph.input for model in (self._opened.file.model, file.model))
        names = {old.name: new.name for old, new in zip(*ends, strict=False)}
        present = {value.name for value in file.model.graph.input}
        return {name if name in present else names.get(name, name): d for name, d in inputs.items()}

    def _run_whole(
        self, file: ModelFile, settings: SessionSettings, inputs: feeds.Inputs
    ) -> Mapping[str, Any]:
        worker = self._runtime.worker(settings.device)
        return worker.call("building and running the model", "trial", file.path, settings, inputs)  # type: ignore[no-any-return]

    def eager(self, spec: Spec) -> EagerRecord | None:
        opened = self._opened
        sizes = feeds.sizes_of(opened.named, opened.given) if opened.given else {}
        return opened.eager if set(spec.dims) <= set(sizes.items()) else None

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> Backend:
        model, inputs = repro.cut_model(self._opened.file.model, self.export(spec), nodes, values)
        file = ModelFile(model, self._workspace, self._weights)
        return OnnxBackend(
            OnnxSource(self.title, file, inputs, self._opened.from_torch), self._runtime
        )

    def workaround(self, spec: Spec, guilty: Collection[str]) -> str:
        script = [info.name for info in self.script_passes if info.name in guilty]
        return repro.workaround(script, [name for name in guilty if name not in script])

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        model = self._weights.embedded(self._opened.file.model)
        inputs, settings = self._opened.inputs({}), self._settings(spec)
        repro.write_repro(
            folder,
            model,
            inputs,
            settings,
            self.script_off(spec),
            guilty,
            tolerances,
            self._runtime.libraries,
        )

    def digest(self, spec: Spec) -> str:
        return digest_of(self.export(spec))

    def versions(self) -> Mapping[str, str]:
        return {
            "onnxruntime": self._runtime.about["version"] or "not installed",
            **{name: version(name) for name in ("onnx", "onnxscript", "numpy")},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }

    def clear_cache(self) -> None:
        for cache in (self._stages, self._staged_graphs, self._built, self._placed):
            cache.clear()

    def close(self) -> None:
        self.clear_cache()
        self._weights.close()


def _run_stage(file: ModelFile, disabled: Collection[str]) -> Staged:
    # onnxscript takes half a second to import, and the exported graph needs none of it.
    from gdebug.backends.onnx.stages.script_run import run_stage

    return run_stage(file, disabled)


@gc_paused()
def _makers(before: Graph, after: Graph, staged: Staged) -> tuple[dict[str, str], frozenset[str]]:
    """The makers that are known, and the nodes that ONNX Runtime's passes rewrote."""
    makers, rewritten = {}, set()

    def visit(old_graph: Graph, graph: Graph) -> None:
        for node in graph.nodes:
            old = before.by_name.get(node.name)
            maker = staged.makers.get(node.name)
            if (
                not old
                or old.origins != node.origins
                or not is_same_work(old, node, old_graph, graph)
            ):
                maker = runtime_passes.required_maker(node.op, node.inputs + node.outputs)
                if maker is None:
                    rewritten.add(node.name)
            if maker:
                makers[node.name] = maker
            for key, body in node.subgraphs.items():
                visit(old.subgraphs.get(key, body) if old else body, body)

    visit(before, after)
    return makers, frozenset(rewritten)
