"""The ONNX backend for a training step. Left: the export. Right: the optimized gradient graph."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import onnx
from onnx import ModelProto

from gdebug.backend.capabilities import (
    NO_REDUCTION,
    Capabilities,
    Inputs,
    Pipeline,
    Recomputing,
    Runner,
    Unavailable,
)
from gdebug.backend.config import Config
from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement
from gdebug.backend.optimized import Optimized, PrecisionLoss, StageInfo
from gdebug.backend.planner import Cluster, Plan, Planner
from gdebug.backend.protocol import Backend, BackendInfo, Exported
from gdebug.backend.request import OpenRequest
from gdebug.backends.onnx.exports import Exports
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.origin import FixedOrigin, open_origin
from gdebug.backends.onnx.model.source import ModelFile, Store
from gdebug.backends.onnx.model.weights import extent_of
from gdebug.backends.onnx.ort import installs, measuring
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.ort.worker.settings import Building, SessionSettings, StepRequest
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.backends.onnx.stages.script import ScriptStage
from gdebug.backends.onnx.stages.stage import Script
from gdebug.backends.onnx.training import building, checks, clusters, preparing, step_graph
from gdebug.backends.onnx.training.building import Built, Prepared
from gdebug.backends.onnx.training.executor import StepExecutor
from gdebug.backends.onnx.training.failures import explained
from gdebug.backends.onnx.training.file_origin import LossFileOrigin
from gdebug.backends.onnx.training.options import BUILDER, OnnxTrainingOptions
from gdebug.backends.onnx.training.passes import CASTS, REPEATS, STAGE, Passes, find_passes
from gdebug.backends.onnx.training.precision import LOW_OPS, with_casts
from gdebug.cache import Cache, Caches
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.lineage import is_same_work
from gdebug.graph.model import Graph, Provenance
from gdebug.progress import report
from gdebug.recompute.runtime_planner import WITHIN_LAYERS, RuntimePlanner

if TYPE_CHECKING:
    from gdebug.backends.onnx.training.module_origin import LossModuleOrigin

_APPLY = Unavailable(
    'A module that trains with the plan needs target="torch". For ORTModule, use '
    "recompute.environment() and recompute.save_config()."
)


def open_backend(request: OpenRequest, config: Config) -> Backend:
    checks.check_device(config.device)
    build, model = installs.choose_training(request.runtime), request.model
    with Store.opening(request.limits) as store:
        runtime = OnnxRuntime(store.workspace, build.folder or build.name, "cpu")
        if request.is_pytorch and callable(model):
            from gdebug.backends.onnx.training.module_origin import LossModuleOrigin

            origin: LossFileOrigin | LossModuleOrigin = LossModuleOrigin(model, request.loss, store)
        else:
            origin = LossFileOrigin(cast(FixedOrigin, open_origin(model, store)), request.loss)
        return OnnxTrainingBackend(origin, runtime, request.caches)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepProgram(OnnxProgram):
    """`file` holds the graph as it is shown. `step` is what a whole run takes, but the inputs."""

    step: StepRequest


def _options(config: Config) -> OnnxTrainingOptions:
    return config.options_as(OnnxTrainingOptions)


def _fed(step: StepRequest, inputs: Inputs) -> StepRequest:
    return replace(step, inputs={**inputs.values, **step.inputs})


class OnnxTrainingBackend:
    def __init__(
        self, origin: "LossFileOrigin | LossModuleOrigin", runtime: OnnxRuntime, caches: Caches
    ) -> None:
        self._origin, self._runtime = origin, runtime
        self._exports = Exports(origin)
        self._running = OnnxRunning(runtime, caches, origin.store.limits)
        self._script = ScriptStage(True, caches)
        self._lowered: Cache[Hashable, ModelFile] = Cache(4)
        self._prepared: Cache[Hashable, Prepared] = caches.new(4)
        self._built: Cache[Hashable, Built] = caches.new(4)
        self.info = BackendInfo(
            origin.title,
            partial(runtime.versions, origin.from_torch),
            self._choices,
            runs_in_kernel=origin.from_torch,
            optimizes_by_running=True,
        )
        self.can = Capabilities(
            new_inputs=self._exports.sizes_in,
            run=self._runner,
            step=self._executor,
            fallbacks=lambda _graph: {},
            profile=self._profile,
            measure_memory=Unavailable("The profiler of the training build counts no bytes."),
            reduce=NO_REDUCTION,
            workaround=self._workaround,
            save_model=self._running.save,  # with its YieldOp, for a TrainingAgent of this build
            recompute=Recomputing(self._planner, _APPLY, clusters.plan_from_environment),
        )

    def _choices(self) -> Mapping[str, Sequence[str]]:
        plain = self._runtime.choices()
        return {**plain, "device": ["cpu"], "level": [BUILDER, *plain["level"]]}

    def resolve(self, config: Config) -> Config:
        options, option = _options(config), self._runtime.option
        checks.check_device(config.device)
        self.export(config)  # a function's parameters are found by calling it
        own = self._origin.parameters()
        checks.check(options, own)
        level = BUILDER if options.level == BUILDER else option("level", options.level)
        trained = options.trainable
        return replace(
            config,
            options=replace(options, level=level, order=option("order", options.order)),
            context=frozenset(n for n in own if own[n]) if trained is None else trained,
        )

    def export(self, config: Config) -> Exported:
        """The forward pass, with the casts of this precision."""
        options = _options(config)
        exported = self._exports.get(config, is_dynamic=options.shapes == "dynamic")
        graph, low = exported.graph, set() if options.layer_norm_fp32 else {"LayerNormalization"}
        if ops := options.precision and (LOW_OPS | low) - options.block:
            file: ModelFile = graph.program.file
            cast_file = self._lowered.get(
                (file, ops),
                lambda: replace(file, model=with_casts(file.model, exported.graph, ops)),
            )
            graph = self._exports.graph(cast_file, graph.dims, SessionSettings())
        return replace(exported, graph=graph, notices=checks.unhonoured(config, graph))

    @cached_property
    def _passes(self) -> Passes:
        return find_passes(self._runtime)

    def stages(self, config: Config) -> Sequence[StageInfo]:
        loses = PrecisionLoss.FLOAT if _options(config).precision else PrecisionLoss.NONE
        return [self._script.info(config), StageInfo(STAGE, self._passes.listed, loses)]

    def _build(self, config: Config) -> Built:
        exported, options, off = self.export(config), _options(config), self._script.off(config)
        trained = cast(frozenset[str], config.context)
        parameters = {name: name in trained for name in self._origin.parameters()}
        prepared = self._prepared.get(
            (exported.graph, off), lambda: building.prepare(exported.graph, parameters, off)
        )
        given = (v.name for v in prepared.model.graph.input if v.name not in prepared.weights)
        shapes = [list(exported.inputs.values[name].shape) for name in given]
        asked = Building(
            weights=[],
            trained=[],
            shapes=shapes if options.shapes == "static" else None,
            cast_strategy="NONE" if CASTS in config.disabled else options.cast_strategy,
            cast_level=options.cast_level,
            allow=tuple(sorted(options.allow)),
            flags=self._passes.flags_for(config.disabled),
        )
        return self._built.get(
            (prepared, repr(asked), trained),
            lambda: building.build(self._runtime.worker("cpu"), prepared, parameters, asked),
        )

    def _step(self, config: Config) -> StepRequest:
        built, options = self._build(config), _options(config)
        self._origin.store.weights.ready()
        small, stored = {}, {}
        for name, tensor in built.prepared.weights.items():
            if extent := extent_of(tensor):
                dtype = str(protos.dtype_name(tensor.data_type))
                stored[name] = extent.file, extent.offset, dtype, tuple(tensor.dims)
            else:
                small[name] = onnx.numpy_helper.to_array(tensor)
        off = tuple(info.name for info in self._runtime.passes if info.name in config.disabled)
        plan = [f"{entry}:-1" for entry in sorted(config.recompute - {WITHIN_LAYERS})]
        level = "disable" if options.level == BUILDER else options.level
        settings = SessionSettings("cpu", level, options.order, off)
        within_layers = WITHIN_LAYERS in config.recompute
        return StepRequest(built.model, settings, small, stored, plan, within_layers)

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        return self._runtime.worker("cpu").call(doing, method, *arguments)

    def _in_session(self, config: Config, step: StepRequest) -> Any:
        order = _options(config).order
        if _options(config).level == BUILDER:
            return step.model, [], []
        report("Running the training build's passes")
        try:
            fed = _fed(step, self.export(config).inputs)
            return self._call("optimizing the step", "optimize_step", fed, order != "default")
        except OptimizerError as error:
            raise explained(error, self._build(config).prepared.graph) or error from None
        except RunError as error:
            raise RunError(f"The {order} order shows only in a run, and: {error}") from None

    def optimize(self, config: Config) -> Optimized:
        exported, built, step = self.export(config).graph, self._build(config), self._step(config)
        data, log, ran = self._in_session(config, step)
        model, prepared, provenance = ModelProto.FromString(data), built.prepared, Provenance()
        unnamed = frozenset(name_nodes(model))
        step_graph.tidy(model, prepared.model.graph.output[0])
        preparing.as_initializers(model, prepared.weights)
        file = replace(exported.program.file, model=model)
        program = StepProgram(file, step.settings, unnamed=unnamed, step=step)
        graph = step_graph.step_graph(built.graph, model, provenance)
        graph = replace(graph, program=program, training=built.training)
        if _options(config).level == BUILDER:
            graph = step_graph.forward_first(graph)
        elif ran:
            samples = measuring.samples_of(graph, ran[0] + ran[1])
            graph = step_graph.as_it_ran(graph, samples, len(ran[0]))
        staged, fired = prepared.staged, [name for name, modified in log if modified]
        fired = [*staged.effects, *self._passes.fired_in_builder(built.log), *fired]
        makers, rewritten = _makers(built, graph)
        script = self._script.info(config)
        return Optimized(
            step_graph.with_costs(graph),
            provenance,
            protos.fingerprint(model),
            tuple(dict.fromkeys(fired)),
            staged.effects,
            makers,
            staged.removers,
            rewritten,
            earlier={script.name: prepared.graph} if script.is_on(config.disabled) else {},
        )

    def _executor(self, graph: Graph, inputs: Inputs) -> Executor:
        self._origin.store.weights.ready()
        stepper = self._runtime.worker("cpu", stepping=True)
        stepper.start()
        return StepExecutor(graph, graph.program.file, inputs, stepper, {})

    def _profile(self, graph: Graph, inputs: Inputs, warmup: int, repeats: int) -> Measurement:
        if graph.training is None:
            return self._running.profile(graph, inputs, warmup, repeats)
        skipped, step = 1 + warmup, _fed(graph.program.step, inputs)
        setup, seconds, passes = self._call("timing", "time_step", step, skipped + repeats)
        pairs = zip(passes[::2], passes[1::2], strict=True)
        runs = [measuring.samples_of(graph, forward + backward) for forward, backward in pairs]
        return Measurement(setup, seconds[0], tuple(seconds[skipped:]), tuple(runs[skipped:]))

    def _runner(self, asked: Pipeline) -> AbstractContextManager[Runner]:
        """The training build runs its passes together, so none can be held back."""
        graph = self.export(asked.config).graph
        if not asked.optimize:
            return self._running.runner(graph.program, graph.outputs)
        step = self._step(asked.config)

        def run(inputs: Inputs) -> Mapping[str, Any]:
            loss, gradients = self._call("running the step", "run_step", _fed(step, inputs))
            return {graph.outputs[0]: loss, **gradients}

        return nullcontext(run)

    def _planner(self, config: Config, under: Callable[[Plan], Graph]) -> Planner:
        return RuntimePlanner(partial(self._clusters, replace(config, recompute=Plan())), under)

    def _clusters(self, config: Config, within_layers: bool) -> Sequence[Cluster]:
        """The runtime's saving leaves out what a repeat must keep instead, so ours stands too."""
        options, exported = _options(config), self.export(config)
        if options.level == BUILDER:
            return []
        defers = options.order == "memory_efficient"
        unordered = replace(config, options=options.for_attribution()) if defers else config

        def figures(*plan: str) -> tuple[int, int]:
            graph = self.optimize(replace(unordered, recompute=frozenset(plan))).graph
            flops = sum(node.flops for node in graph.nodes if node.phase == "recompute")
            return step_graph.held_at_turn(graph, defers), flops

        step = replace(_fed(self._step(config), exported.inputs), within_layers=within_layers)
        offered = self._call("asking the memory optimizer", "memory_clusters", step)
        found = clusters.read_clusters(offered, exported.graph.dims)
        if within_layers:
            return found
        before = figures()[0]
        for at, cluster in enumerate(found):
            held, flops = figures(f"{cluster.id}:{cluster.strategy}")
            found[at] = replace(cluster, saved_bytes=before - held, flops=flops)
        return found

    def _workaround(self, config: Config, guilty: Collection[str]) -> str:
        script = Script(config=config)
        self._script.avoid(guilty, script)
        if own := [info.name for info in self._passes.listed if info.name in guilty]:
            script.lines += [f"session.passes.disable({', '.join(map(repr, own))})"]
        return "\n".join(script.lines)

    def close(self) -> None:
        self._origin.store.weights.close()


def _makers(built: Built, graph: Graph) -> tuple[dict[str, str], frozenset[str]]:
    """The makers that are known, and the nodes that a pass of the build rewrote."""
    before, makers, rewritten = built.prepared.graph, {}, set()
    for node in graph.nodes:
        old, given = built.graph.by_name.get(node.name), before.by_name.get(node.name)
        if node.phase == "recompute":
            makers[node.name] = REPEATS
        elif old is None or not is_same_work(old, node, built.graph, graph):
            rewritten.add(node.name)
        elif given is None:
            makers[node.name] = "the gradient builder"
        elif maker := built.prepared.staged.makers.get(node.name):
            makers[node.name] = maker
    return makers, frozenset(rewritten)
