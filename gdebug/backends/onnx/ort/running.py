"""Running, timing and saving the graphs of ONNX models, whichever stage made them."""

import itertools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backend.capabilities import Inputs, Runner
from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backends.onnx.model.bounds import check_values
from gdebug.backends.onnx.model.normalize import drop_repeated_constants, name_nodes
from gdebug.backends.onnx.model.save import save_model
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.validation import opset_advice
from gdebug.backends.onnx.ort import measuring
from gdebug.backends.onnx.ort.executor import OnnxExecutor, fallbacks_of
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.cache import Cache, Caches
from gdebug.errors import OptimizerError
from gdebug.graph.matching import pair_ends
from gdebug.graph.model import Graph
from gdebug.limits import Limits
from gdebug.progress import report

_HEAVY_BYTES = 16 << 20
"""From here on, not rewriting the weights saves more than ModelCompiler costs."""
_MANY_WEIGHTS = 2000
"""A session takes quadratic time to set its weights up, and ModelCompiler skips that."""
_session_keys = itertools.count()


@contextmanager
def _advising(file: ModelFile) -> Iterator[None]:
    try:
        yield
    except OptimizerError as error:
        raise OptimizerError(f"{error}{opset_advice(file.model)}") from None


class OnnxRunning:
    def __init__(self, runtime: OnnxRuntime, caches: Caches, limits: Limits) -> None:
        self.runtime, self.limits = runtime, limits
        self._built: Cache[Hashable, ModelFile] = caches.new(1)
        self._placed: Cache[OnnxProgram, Mapping[str, str]] = caches.new(4)
        self._lock = threading.Lock()

    def rewrite(
        self, file: ModelFile, settings: SessionSettings, weights: str | None = None
    ) -> tuple[ModelProto, list[tuple[str, bool]]]:
        """What ONNX Runtime makes of a model, and for each pass that ran whether it fired."""
        is_heavy = (
            len(file.model.graph.initializer) > _MANY_WEIGHTS or file.weight_bytes > _HEAVY_BYTES
        )
        with _advising(file):
            data, log = self.runtime.worker(settings.device).call(
                "optimizing the model", "optimize", file.path, settings, weights, is_heavy
            )
        model = ModelProto.FromString(data)
        drop_repeated_constants(model)
        return model, log

    def _build(self, program: OnnxProgram) -> ModelFile:
        report("Building the weights")
        built = ModelFile(ModelProto(), program.file.workspace, program.file.weights)
        weights = built.workspace.new_path(".bin", owner=built)
        try:
            built.model = self.rewrite(program.file, program.settings, weights.name)[0]
        except BaseException:
            weights.unlink(missing_ok=True)  # the traceback would keep its owner alive
            raise
        return built

    def materialized(self, program: OnnxProgram) -> ModelFile:
        """The model that a program runs, with the weights that ONNX Runtime folded."""
        if not program.is_rewritten:
            return program.file
        return self._built.get((program.file, program.settings), lambda: self._build(program))

    def _named(self, program: OnnxProgram) -> ModelFile:
        program.file.weights.ready()
        file = self.materialized(program)
        if program.is_rewritten:
            with self._lock:
                name_nodes(file.model)
        return file

    def _assigned(self, program: OnnxProgram) -> Mapping[str, str]:
        """node → its device in a whole session"""
        device = program.settings.device

        def ask() -> Mapping[str, str]:
            arguments = self._named(program).path, SessionSettings(device)
            return self.runtime.worker(device).call("placing nodes", "placements", *arguments) or {}

        return {} if device == "cpu" else self._placed.get(program, ask)

    def fallbacks(self, graph: Graph) -> Mapping[str, str]:
        return fallbacks_of(self._assigned(graph.program), graph.program.settings.device)

    def executor(self, graph: Graph, inputs: Inputs) -> Executor:
        program: OnnxProgram = graph.program
        check_values(graph, self.limits)
        stepper = self.runtime.worker(program.settings.device, stepping=True)
        stepper.start()
        return OnnxExecutor(graph, self._named(program), inputs, stepper, self._assigned(program))

    @contextmanager
    def runner(self, program: OnnxProgram, outputs: Sequence[str]) -> Iterator[Runner]:
        """One session for all calls. `outputs` are the exported graph's."""
        worker, key = self.runtime.worker(program.settings.device), f"session {next(_session_keys)}"

        def run(inputs: Inputs) -> Mapping[str, Any]:
            arguments = key, program.file.path, program.settings, program.feeds(inputs.values)
            with _advising(program.file):
                results = worker.call("building and running the model", "run_model", *arguments)
            pairs = pair_ends(outputs, list(results), program.output_keys)
            return {pairs[name]: data for name, data in results.items() if name in pairs}

        try:
            yield run
        finally:
            worker.release(key)

    def _measurable(self, graph: Graph) -> Graph:
        program: OnnxProgram = graph.program
        check_values(graph, self.limits)
        if program.is_rewritten or program.settings.device != "cpu":
            return graph
        return measuring.in_listed_order(graph, self._build(program))

    def profile(self, graph: Graph, inputs: Inputs, warmup: int, repeats: int) -> Measurement:
        worker = self.runtime.worker(graph.program.settings.device)
        return measuring.time_runs(
            worker, self._measurable(graph), inputs, warmup, repeats, self.limits
        )

    def measure_memory(self, graph: Graph, inputs: Inputs, reuse: bool) -> Sequence[Sample]:
        worker = self.runtime.worker(graph.program.settings.device)
        return measuring.watch_allocator(
            worker, self._measurable(graph), inputs, reuse, self.limits
        )

    def save(self, graph: Graph, inputs: Inputs, path: Path) -> None:
        save_model(self.materialized(graph.program), path)
