"""Running, timing and saving the graphs of ONNX models, whichever stage made them."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from onnx import ModelProto

from gdebug.backend.capabilities import DeviceOutputs, Inputs, Runner, Timer
from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import drop_repeated_constants, name_nodes
from gdebug.backends.onnx.model.save import save_model
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.validation import opset_advice
from gdebug.backends.onnx.ort import measuring
from gdebug.backends.onnx.ort.built import BuiltModel, build
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import Assignment, NewWeights, SessionSettings
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.backends.onnx.providers.executor import Cuts, PartitionExecutor
from gdebug.backends.onnx.providers.folding import with_caveat
from gdebug.backends.oversize import check_values
from gdebug.cache import Cache, Caches
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.matching import pair_ends
from gdebug.graph.model import Graph, Trait
from gdebug.graph.partitions import NO_REASON, Partitions, in_a_row
from gdebug.limits import Limits
from gdebug.progress import report
from gdebug.workers.process import Worker

_HEAVY_BYTES = 16 << 20
"""From here on, not rewriting the weights saves more than ModelCompiler costs."""
_MANY_WEIGHTS = 2000
"""A session takes quadratic time to set its weights up, and ModelCompiler skips that."""
_DOING = "optimizing the model"
_CPU = "CPUExecutionProvider"
_session_keys = itertools.count()
_will_step: ContextVar[str | None] = ContextVar("will_step", default=None)


@contextmanager
def _advising(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except OptimizerError as error:
        raise OptimizerError(f"{error}{opset_advice(file.model)}") from None


def _optimizing(
    file: ModelFile, settings: SessionSettings, weights: NewWeights | None
) -> tuple[str, str, SessionSettings, NewWeights | None, bool]:
    file = file.whole if file.whole and weights is None else file
    is_heavy = len(file.model.graph.initializer) > _MANY_WEIGHTS or file.weight_bytes > _HEAVY_BYTES
    return "optimize", file.path, settings, weights, is_heavy


def begin_rewrite(runtime: OnnxRuntime, file: ModelFile, settings: SessionSettings) -> None:
    """Set the worker to it without waiting. `OnnxRunning.rewrite` then takes up the result."""
    runtime.begin_asking(settings)
    runtime.worker(settings.build).begin(*_optimizing(file, settings, None))


def _before_the_copy(worker: Worker, file: ModelFile, settings: SessionSettings) -> Any:
    """The optimized graph from the user's own files, so that a picture waits for no copy."""
    weights = file.weights
    if weights.is_ready or file.weight_bytes <= _HEAVY_BYTES or weights.have_originals_changed():
        return None
    found = file.on_originals()
    answer = found and worker.call(_DOING, "optimize_in_place", *found, settings)
    return None if weights.have_originals_changed() else answer


class OnnxRunning:
    def __init__(self, runtime: OnnxRuntime, caches: Caches, limits: Limits) -> None:
        self.runtime, self.limits = runtime, limits
        self._placed: Cache[OnnxProgram, Assignment] = caches.new(4)
        self._built: Cache[Hashable, BuiltModel] = caches.new(1)
        self._cuts: Cache[Hashable, Cuts] = caches.new(1)
        self._lock, self._with_names = threading.Lock(), WeakSet[ModelFile]()

    def rewrite(
        self, file: ModelFile, settings: SessionSettings, weights: NewWeights | None = None
    ) -> tuple[ModelProto, list[tuple[str, bool]]]:
        """What ONNX Runtime makes of a model, and for each pass that ran whether it fired."""
        worker = self.runtime.worker(settings.build)
        with _advising(file):
            early = None if weights else _before_the_copy(worker, file, settings)
            data, log = early or worker.call(_DOING, *_optimizing(file, settings, weights))
        model = ModelProto.FromString(data)
        drop_repeated_constants(model)
        return model, log

    @contextmanager
    def before_stepping(self, graph: str) -> Iterator[None]:
        token = _will_step.set(graph)
        try:
            yield
        finally:
            _will_step.reset(token)

    def optimized(self, program: OnnxProgram) -> tuple[ModelProto, list[tuple[str, bool]]]:
        """Like `rewrite`. If a run follows, the same optimization builds its weights."""
        key = program.file, program.settings
        if _will_step.get() != "optimized" or self._built.peek(key):
            return self.rewrite(*key)
        self.runtime.worker(program.settings.build, stepping=True).start()
        built = self._build(program)
        model = protos.copy_of(built.model)
        self._built.get(key, lambda: built)
        return model, built.log

    def _build(self, program: OnnxProgram) -> BuiltModel:
        report("Building the weights")
        earlier = next(iter(self._built.values()), None)
        return build(program.file, earlier, partial(self.rewrite, program.file, program.settings))

    def materialized(self, program: OnnxProgram) -> ModelFile:
        """The model that a program runs, with the weights that ONNX Runtime folded."""
        if not program.is_rewritten:
            return program.file
        program = replace(program, settings=program.settings.handed())
        return self._built.get((program.file, program.settings), lambda: self._build(program))

    def _named(self, program: OnnxProgram) -> ModelFile:
        program.file.weights.ready()
        file = self.materialized(program)
        with self._lock:
            if program.is_rewritten and file not in self._with_names:
                name_nodes(file.model)
                self._with_names.add(file)
        return file

    def assignment(self, file: ModelFile, settings: SessionSettings) -> Assignment:
        worker, doing = self.runtime.worker(settings.build), f"placing nodes on {settings.device}"
        with _advising(file):
            found: Assignment = worker.call(doing, "assignment", file.path, settings)
        return found

    def _placement(self, program: OnnxProgram) -> Assignment:
        """For a device that has a kernel for each node."""

        def ask() -> Assignment:
            try:
                return self.assignment(self._named(program), program.settings.plain())
            except OptimizerError:  # its nodes may still run one at a time
                return Assignment(program.settings.device, None, {}, ())

        is_cpu = program.settings.device == "cpu"
        return Assignment(_CPU, (), {}, ()) if is_cpu else self._placed.get(program, ask)

    def fallbacks(self, graph: Graph) -> Mapping[str, str]:
        program: OnnxProgram = graph.program
        if program.delegation:
            reasons = program.delegation.reasons
            fallen = [node.name for node in graph.nodes if Trait.DELEGATED not in node.traits]
        else:
            found, device = self._placement(program), program.settings.device
            others = (group for group in found.groups or () if group.device != device)
            reasons, fallen = found.reasons, [name for group in others for name, _ in group.nodes]
        return {name: reasons.get(name, NO_REASON) for name in fallen}

    def partitions(self, graph: Graph) -> Partitions:
        """Of a graph that no provider's stage made."""
        found, device = self._placement(graph.program), graph.program.settings.device
        providers = {"cpu": _CPU, device: found.provider}
        listed = in_a_row(graph, device, providers, self.fallbacks(graph), found.reasons)
        return with_caveat(listed, found)

    def executor(self, graph: Graph, inputs: Inputs) -> Executor:
        program: OnnxProgram = graph.program
        check_values(graph, self.limits)
        workers = partial(self.runtime.worker, program.settings.build)
        workers(True).start()
        if program.delegation:
            file = self._named(program)
            cuts = self._cuts.get((program, file), dict)
            return PartitionExecutor(graph, file, inputs, workers, cuts)
        file, fallbacks = self._named(program), self.fallbacks(graph)
        if _will_step.get() and program.settings.device.startswith("cuda"):
            workers(False).rest()  # its CUDA context alone takes hundreds of MiB of the card
        return OnnxExecutor(graph, file, inputs, workers(True), fallbacks)

    @contextmanager
    def _in_one_session(self, program: OnnxProgram, method: str) -> Iterator[Callable[..., Any]]:
        worker, key = self.runtime.worker(program.settings.build), f"session {next(_session_keys)}"

        def call(inputs: Inputs, *more: Any) -> Any:
            arguments = key, program.file.path, program.settings, program.feeds(inputs.values)
            with _advising(program.file):
                return worker.call("building and running the model", method, *arguments, *more)

        try:
            yield call
        finally:
            worker.release(key)

    def timer(self, program: OnnxProgram) -> AbstractContextManager[Timer]:
        return self._in_one_session(program, "time_model")

    @contextmanager
    def runner(self, program: OnnxProgram, outputs: Sequence[str]) -> Iterator[Runner]:
        """`outputs` are the exported graph's."""

        def run(inputs: Inputs) -> Mapping[str, Any]:
            results = call(inputs)
            pairs = pair_ends(outputs, list(results), program.output_keys)
            return {pairs[name]: data for name, data in results.items() if name in pairs}

        with self._in_one_session(program, "run_model") as call:
            yield run

    @contextmanager
    def runner_beside_cpu(self, program: OnnxProgram, outputs: Sequence[str]) -> Iterator[Runner]:
        twin, refusal = replace(program, settings=program.settings.on_cpu()), ""

        def run(inputs: Inputs) -> DeviceOutputs:
            nonlocal refusal
            own = on_device(inputs)
            try:
                return DeviceOutputs(own, refusal or on_cpu(inputs))
            except (OptimizerError, RunError) as error:
                refusal = str(error) if isinstance(error, OptimizerError) else ""
                return DeviceOutputs(own, str(error))

        with self.runner(program, outputs) as on_device, self.runner(twin, outputs) as on_cpu:
            yield run

    def _measurable(self, graph: Graph) -> Graph:
        program: OnnxProgram = graph.program
        check_values(graph, self.limits)
        if program.is_rewritten or program.settings.device != "cpu":
            return graph
        return measuring.in_listed_order(graph, self._build(program))

    def profile(self, graph: Graph, inputs: Inputs, warmup: int, repeats: int) -> Measurement:
        worker = self.runtime.worker(graph.program.settings.build)
        measured = measuring.time_runs(
            worker, self._measurable(graph), inputs, warmup, repeats, self.limits
        )
        # A partition's time in the profile is that of the whole call into the provider.
        is_host = graph.program.delegation is not None or graph.program.settings.device == "cpu"
        return replace(measured, has_waited=is_host)

    def measure_memory(self, graph: Graph, inputs: Inputs, reuse: bool) -> Sequence[Sample]:
        worker = self.runtime.worker(graph.program.settings.build)
        return measuring.watch_allocator(
            worker, self._measurable(graph), inputs, reuse, self.limits
        )

    def save(self, graph: Graph, inputs: Inputs, path: Path) -> None:
        save_model(self.materialized(graph.program), path)
