"""The ONNX backend for a training step. Left: the export. Right: the optimized gradient graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto

from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, PlacedRun, Sample
from gdebug.backend.optimized import Optimized, PassInfo
from gdebug.backend.protocol import (
    CONFIG_VARIABLE,
    LEVEL_VARIABLE,
    WITHIN_LAYERS,
    Backend,
    Cluster,
    Spec,
)
from gdebug.backend.reference import EagerRecord
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.save import save_model
from gdebug.backends.onnx.model.weights import extent_of
from gdebug.backends.onnx.ort import measuring
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import Building, SessionSettings, StepRequest
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.backends.onnx.training import building, clusters, options, preparing, step_graph
from gdebug.backends.onnx.training.building import Built, Prepared
from gdebug.backends.onnx.training.executor import StepExecutor
from gdebug.backends.onnx.training.failures import explained
from gdebug.backends.onnx.training.origins import Origin
from gdebug.backends.onnx.training.passes import CASTS, Passes, find_passes
from gdebug.backends.onnx.training.precision import LOW_OPS, with_casts
from gdebug.cache import Cache
from gdebug.errors import OptimizerError, RunError, UsageError
from gdebug.graph.lineage import is_same_work
from gdebug.graph.model import Graph, Node, Provenance, Trait
from gdebug.progress import report

_ELSEWHERE = 'needs target="torch".'


@dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(OnnxProgram):
    """`file` holds the graph as it is shown. `step` is what a whole run takes."""

    step: StepRequest


class OnnxTrainingBackend:
    def __init__(self, origin: Origin, runtime: OnnxRuntime) -> None:
        self._origin, self._runtime = origin, runtime
        self.runs_in_kernel = origin.is_live
        self._forwards: Cache[Any, OnnxBackend] = Cache(4)
        self._prepared: Cache[Any, Prepared] = Cache(4)
        self._built: Cache[Any, Built] = Cache(4)
        self._clusters: Cache[Any, list[Cluster]] = Cache(4)
        self._notices: Sequence[str] = ()

    @property
    def title(self) -> str:
        return self._origin.opened.title

    def notices(self) -> Sequence[str]:
        return self._notices

    def choices(self) -> Mapping[str, Sequence[str]]:
        plain = self._forward(Spec()).choices()
        return {**plain, **options.CHOICES, "level": [options.BUILDER, *plain["level"]]}

    def resolve(self, spec: Spec) -> Spec:
        options.check(spec, self._origin.parameters())
        self._origin.allow(dict(spec.dims), spec.shapes == "dynamic")
        plain = self._forward(Spec()).resolve(options.forward_only(spec))
        self._notices = options.unhonoured(spec, self.export(spec))
        return replace(
            spec,
            level=spec.level if spec.level == options.BUILDER else plain.level,
            order=plain.order,
        )

    def specialize(self, spec: Spec) -> Spec:
        trained = frozenset(name for name, is_on in self._parameters(spec).items() if is_on)
        return replace(spec, trainable=trained)

    def _parameters(self, spec: Spec) -> Mapping[str, bool]:
        own = self._origin.parameters()
        return own if spec.trainable is None else {name: name in spec.trainable for name in own}

    def _forward(self, spec: Spec) -> OnnxBackend:
        """The backend of the exported model, with the casts of this precision."""
        opened = self._origin.opened
        low = LOW_OPS | (set() if spec.layer_norm_fp32 else {"LayerNormalization"})
        ops = low - spec.block if spec.precision else frozenset()

        def make() -> OnnxBackend:
            file = opened.file
            if ops:
                model = with_casts(file.model, self._forward(Spec()).export(Spec()), ops)
                file = replace(file, model=model)
            return OnnxBackend(replace(opened, file=file, from_torch=True), self._runtime)

        return self._forwards.get((opened, ops), make)

    def export(self, spec: Spec) -> Graph:
        return self._forward(spec).export(spec)

    @cached_property
    def _passes(self) -> Passes:
        return find_passes(self._runtime)

    def passes(self) -> Sequence[PassInfo]:
        return [*self._forward(Spec()).script_passes, *self._passes.listed]

    def _build(self, spec: Spec) -> Built:
        exported, parameters = self.export(spec), self._parameters(spec)
        off, inputs = self._forward(spec).script_off(spec), exported.program.inputs
        prepared = self._prepared.get(
            (exported, off), lambda: building.prepare(exported, parameters, off)
        )
        given = [
            value.name for value in prepared.model.graph.input if value.name not in prepared.weights
        ]
        asked = Building(
            [],
            [],
            [list(inputs[name].shape) for name in given] if spec.shapes == "static" else None,
            "NONE" if CASTS in spec.disabled else spec.cast_strategy,
            spec.cast_level,
            tuple(sorted(spec.allow)),
            self._passes.flags_for(spec.disabled),
        )
        return self._built.get(
            (prepared, repr(asked), tuple(parameters.values())),
            lambda: building.build(self._runtime.worker("cpu"), prepared, parameters, asked),
        )

    def _step(self, spec: Spec) -> StepRequest:
        built, exported = self._build(spec), self.export(spec)
        exported.program.file.weights.ready()
        inputs, stored = dict(exported.program.inputs), {}
        for name, tensor in built.prepared.weights.items():
            if extent := extent_of(tensor):
                dtype = str(protos.dtype_name(tensor.data_type))
                stored[name] = extent.file, extent.offset, dtype, tuple(tensor.dims)
            else:
                inputs[name] = onnx.numpy_helper.to_array(tensor)
        off = tuple(info.name for info in self._runtime.passes if info.name in spec.disabled)
        plan = [f"{entry}:-1" for entry in sorted(spec.recompute - {WITHIN_LAYERS})]
        settings = SessionSettings("cpu", options.forward_only(spec).level, spec.order, off)
        return StepRequest(
            built.model, settings, inputs, stored, plan, WITHIN_LAYERS in spec.recompute
        )

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        return self._runtime.worker("cpu").call(doing, method, *arguments)

    def _in_session(self, spec: Spec, step: StepRequest) -> Any:
        if spec.level == options.BUILDER:
            return step.model, [], []
        report("Running the training build's passes")
        try:
            return self._call("optimizing the step", "optimize_step", step, spec.order != "default")
        except OptimizerError as error:
            raise explained(error, self._build(spec).prepared.graph) or error from None
        except RunError as error:
            raise RunError(f"The {spec.order} order shows only in a run, and: {error}") from None

    def optimize(self, spec: Spec) -> Optimized:
        exported, built, step = self.export(spec), self._build(spec), self._step(spec)
        data, log, ran = self._in_session(spec, step)
        model, prepared, provenance = ModelProto.FromString(data), built.prepared, Provenance()
        unnamed = frozenset(name_nodes(model))
        step_graph.tidy(model, prepared.model.graph.output[0])
        preparing.as_initializers(model, prepared.weights)
        file = replace(exported.program.file, model=model)
        program = StepProgram(
            file, step.settings, exported.program.inputs, unnamed=unnamed, step=step
        )
        graph = step_graph.step_graph(built.graph, model, provenance)
        graph = replace(graph, program=program, training=built.training)
        if spec.level == options.BUILDER:
            graph = step_graph.forward_first(graph)
        elif ran:
            graph = step_graph.as_it_ran(
                graph, measuring.samples_of(graph, ran[0] + ran[1]), len(ran[0])
            )
        staged, fired = prepared.staged, [name for name, modified in log if modified]
        makers, rewritten = _makers(built, graph)
        return Optimized(
            step_graph.with_costs(graph),
            provenance,
            protos.fingerprint(model),
            tuple(
                dict.fromkeys([*staged.effects, *self._passes.fired_in_builder(built.log), *fired])
            ),
            staged.effects,
            makers,
            staged.removers,
            rewritten,
        )

    def executor(self, graph: Graph) -> Executor:
        program: OnnxProgram = graph.program
        program.file.weights.ready()
        stepper = self._runtime.worker("cpu", stepping=True)
        stepper.start()
        return StepExecutor(graph, program.file, program.inputs, stepper, "cpu", {})

    def measure(self, graph: Graph, warmup: int, repeats: int) -> Measurement:
        if graph.training is None:
            return self._forward(Spec()).measure(graph, warmup, repeats)
        skipped = 1 + warmup
        setup, seconds, passes = self._call(
            "timing", "time_step", graph.program.step, skipped + repeats
        )
        runs = [
            measuring.samples_of(graph, a + b)
            for a, b in zip(passes[::2], passes[1::2], strict=True)
        ]
        return Measurement(setup, seconds[0], tuple(seconds[skipped:]), tuple(runs[skipped:]))

    def measure_memory(self, graph: Graph, reuse: bool) -> Sequence[Sample]:
        return []  # the profiler of this build does not count bytes

    def trial(
        self, spec: Spec, optimize: bool = True, last: Collection[str] = ()
    ) -> Mapping[str, Any]:
        if not optimize:
            return self._forward(spec).trial(spec, optimize=False)
        loss, gradients = self._call("running the step", "run_step", self._step(spec))
        return {self.export(spec).outputs[0]: loss, **gradients}

    def eager(self, spec: Spec) -> EagerRecord | None:
        return self._origin.reference(dict(spec.dims))

    def save(self, spec: Spec, path: Path) -> None:
        """With its YieldOp, for a TrainingAgent of the same build."""
        save_model(self.optimize(spec).graph.program.file, path)

    def clusters(self, spec: Spec, within_layers: bool) -> Sequence[Cluster]:
        """The runtime's saving leaves out what a repeat must keep instead, so ours stands too."""
        spec, defers = replace(spec, recompute=frozenset()), spec.order == "memory_efficient"

        def figures(*plan: str) -> tuple[int, int]:
            order = "default" if defers else spec.order  # which needs no run
            graph = self.optimize(replace(spec, order=order, recompute=frozenset(plan))).graph
            flops = sum(node.flops for node in graph.nodes if node.phase == "recompute")
            return step_graph.held_at_turn(graph, defers), flops

        def make() -> list[Cluster]:
            step = replace(self._step(spec), within_layers=within_layers)
            offered = self._call("asking the memory optimizer", "memory_clusters", step)
            found = clusters.read_clusters(offered, self.export(spec).dims)
            before = 0 if within_layers else figures()[0]
            for at, cluster in enumerate([] if within_layers else found):
                held, flops = figures(f"{cluster.id}:{cluster.strategy}")
                found[at] = replace(cluster, saved_bytes=before - held, flops=flops)
            return found

        if spec.level == options.BUILDER:
            return []
        return self._clusters.get((self._build(spec), spec, within_layers), make)

    def default_plan(self) -> tuple[str, int, str]:
        return *clusters.plan_from_environment(), f"{LEVEL_VARIABLE} or {CONFIG_VARIABLE}"

    def formulas(self, spec: Spec) -> Mapping[str, str]:
        return {}

    def apply(self, spec: Spec) -> Any:
        raise UsageError(
            f"A module that trains with the plan {_ELSEWHERE} For ORTModule, use "
            "recompute.environment() and recompute.save_config()."
        )

    def checkpoint_caveats(self) -> Sequence[str]:
        return []

    def digest(self, spec: Spec) -> str:
        return self._forward(Spec()).digest(Spec())

    def tf32(self, spec: Spec) -> Trait:
        return Trait.NONE

    def register(self, function: Callable[..., Any], name: str, description: str) -> None:
        raise UsageError(f"A pass of your own is an FX pass, and {_ELSEWHERE}")

    def run_in_arena(self, graph: Graph, offsets: Mapping[str, int], size: int) -> PlacedRun:
        raise UsageError(f"ONNX Runtime places its own results; a checked run {_ELSEWHERE}")

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> Backend:
        raise UsageError("A training step cannot be reduced. Try the model with train=False.")

    def workaround(self, spec: Spec, guilty: Collection[str]) -> str:
        return self._forward(spec).workaround(spec, guilty)

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        self.extract((), {}, spec)

    def versions(self) -> Mapping[str, str]:
        return self._forward(Spec()).versions()

    def clear_cache(self) -> None:
        for cache in (self._prepared, self._built, self._clusters):
            cache.clear()

    def close(self) -> None:
        self.clear_cache()
        self._origin.opened.file.weights.close()


def _makers(built: Built, graph: Graph) -> tuple[dict[str, str], frozenset[str]]:
    """The makers that are known, and the nodes that a pass of the build rewrote."""
    before, makers, rewritten = built.prepared.graph, {}, set()
    for node in graph.nodes:
        old, given = built.graph.by_name.get(node.name), before.by_name.get(node.name)
        if node.phase == "recompute":
            makers[node.name] = "MemoryOptimizer"
        elif old is None or not is_same_work(old, node, built.graph, graph):
            rewritten.add(node.name)
        elif given is None:
            makers[node.name] = "the gradient builder"
        elif maker := built.prepared.staged.makers.get(node.name):
            makers[node.name] = maker
    return makers, frozenset(rewritten)
