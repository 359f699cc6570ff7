"""The ONNX backend: an export or a file, and then a list of stages."""

import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backend.capabilities import (
    Capabilities,
    Inputs,
    Lowering,
    Pipeline,
    Reducing,
    Runner,
    Unavailable,
)
from gdebug.backend.config import Config, device_name
from gdebug.backend.optimized import Optimized, StageInfo
from gdebug.backend.protocol import Backend, BackendInfo, Exported
from gdebug.backend.reference import EagerRecord
from gdebug.backend.request import OpenRequest
from gdebug.backend.tuner import Tuner
from gdebug.backends.onnx import repro
from gdebug.backends.onnx.exports import Exports, place_of
from gdebug.backends.onnx.fusions.stages import OrtFusionsStage, TransformersStage
from gdebug.backends.onnx.head_start import begin_optimizing
from gdebug.backends.onnx.model.digest import digest_of
from gdebug.backends.onnx.model.origin import FixedOrigin, Origin, open_origin
from gdebug.backends.onnx.model.source import ModelFile, OnnxSource, Store, read_model
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.ort import installs
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.precision import code
from gdebug.backends.onnx.precision.converting import Converter
from gdebug.backends.onnx.precision.splicing import with_rounding
from gdebug.backends.onnx.precision.tuner import OnnxTuner
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.backends.onnx.stages.precision import PrecisionStage
from gdebug.backends.onnx.stages.provider import ProviderStage
from gdebug.backends.onnx.stages.runtime import RuntimeStage
from gdebug.backends.onnx.stages.script import ScriptStage
from gdebug.backends.onnx.stages.second_model import SecondModelStage
from gdebug.backends.onnx.stages.stage import Script, Stage, fold_graphs, fold_programs
from gdebug.backends.oversize import check_folding, check_values
from gdebug.cache import Cache, Caches
from gdebug.errors import SetupError, UsageError
from gdebug.files import note_read
from gdebug.graph.model import Graph, Node


def open_backend(request: OpenRequest, config: Config) -> Backend:
    against = request.against
    if against is not None and not isinstance(against, str | os.PathLike | ModelProto):
        raise UsageError(
            f"against= takes an ONNX file or ModelProto, not {type(against).__name__}."
        )
    with Store.opening(request.limits) as store:
        device, libraries = device_name(config.device), _libraries(request.custom_ops)
        runtime = OnnxRuntime(store.workspace, request.runtime, device, libraries)
        runtime.device(config.device, place_of(config).provider_options)  # before a slow export
        store = replace(store, from_ort=runtime.from_ort)
        origin: Origin
        if request.is_for_a_page and request.is_onnx and against is None:
            begin = partial(begin_optimizing, runtime, _in_runtime(config, runtime), store.limits)
            origin = FixedOrigin(read_model(request.model, store, begin), store)
        else:
            origin = open_origin(request.model, store)
        origin.bind(config.inputs, dict(config.dims))
        second = None if against is None else read_model(against, store)
        return OnnxBackend(origin, runtime, request.caches, second)


def _in_runtime(config: Config, runtime: OnnxRuntime) -> Config:
    """With its level, order and device in the runtime's own words."""
    options = config.options_as(InferenceOptions)
    level, order = (runtime.option(name, getattr(options, name)) for name in ("level", "order"))
    device = runtime.device(config.device, place_of(config).provider_options)
    return replace(config, device=device, options=replace(options, level=level, order=order))


def _libraries(custom_ops: Any) -> tuple[str, ...]:
    several = isinstance(custom_ops, list | tuple)
    paths = []
    for given in custom_ops if several else () if custom_ops is None else (custom_ops,):
        if not isinstance(given, str | os.PathLike):
            raise UsageError(
                f"custom_ops= takes the path of a shared library, or a list of them, not {given!r}."
            )
        paths.append(Path(os.path.expanduser(given)).absolute())
        note_read(paths[-1])
        if not os.path.isfile(paths[-1]):
            raise SetupError(f"There is no custom-op library {given}.")
    return tuple(dict.fromkeys(map(str, paths)))


_NOT_OF_A_PAIR = Unavailable("The second model is your own, so there is nothing to reproduce.")
_NO_PRECISION = "precision= and tune() make a second model, and this session has one: against=."


class OnnxBackend:
    def __init__(
        self, origin: Origin, runtime: OnnxRuntime, caches: Caches, second: OnnxSource | None = None
    ) -> None:
        self._origin, self._runtime = origin, runtime
        self._running = running = OnnxRunning(runtime, caches, origin.store.limits)
        self._exports = Exports(origin)
        self._exported: Cache[Hashable, Exported] = Cache(4)
        self._script = ScriptStage(origin.from_torch or not runtime.is_installed, caches)
        self._second = None
        if second:
            self._second = SecondModelStage(
                second, caches, lambda c: self._exports.get(c).graph, origin.argument_names
            )
        self._session = RuntimeStage(running, only_on_request=second is not None)
        transformers = TransformersStage(runtime, caches, lambda c: self._plain_export(c).graph)
        self._fusions = [] if second else [OrtFusionsStage(caches), transformers]
        earlier: list[Stage] = [self._second or self._script, *self._fusions]
        converter = Converter(runtime, origin.store.workspace, caches)
        self._precision = PrecisionStage(origin, self._plain_export, earlier, converter, caches)
        self._noticed: Cache[Hashable, Exported] = Cache(4)
        self._stages: Sequence[Stage] = [
            *earlier,
            self._precision,
            self._session,
            ProviderStage(running),
        ]
        origin.store.weights.prepare()
        title = f"{origin.title} against {second.title}" if second else origin.title
        self.info = BackendInfo(
            title, partial(runtime.versions, origin.from_torch), runtime.choices
        )
        lowering = Lowering(self._tuner, self._code, self._precision.blocked, self._run_rounded)
        self.can = Capabilities(
            new_inputs=self._exports.sizes_in,
            samples=origin.binder,
            run=self._runner,
            time_runs=lambda asked: running.timer(self._program(asked)),
            step=running.executor,
            before_stepping=running.before_stepping,
            fallbacks=running.fallbacks,
            partitions=running.partitions,
            profile=running.profile,
            measure_memory=running.measure_memory,
            reduce=_NOT_OF_A_PAIR if second else Reducing(self._extract, self._write_repro),
            workaround=self._workaround,
            deployment=self._deployment,
            save_model=running.save,
            tune=Unavailable(_NO_PRECISION) if second else lowering,
        )

    def resolve(self, config: Config) -> Config:
        config = _in_runtime(config, self._runtime)
        options = config.options_as(InferenceOptions)
        if self._second and options.level == "disable" and options.order != "default":
            raise UsageError('The second model runs as it is. An order needs level= too, as "all".')
        if self._second and options.precision:
            raise UsageError(_NO_PRECISION)
        return self._precision.resolve(config)

    def stages(self, config: Config) -> Sequence[StageInfo]:
        return [info for stage in self._stages if (info := stage.info(config))]

    def export(self, config: Config) -> Exported:
        exported = self._plain_export(config)

        def noticed() -> Exported:
            more = self._precision.notices(config)
            return replace(exported, notices=[*exported.notices, *more]) if more else exported

        return self._noticed.get((exported, config.options), noticed)

    def _plain_export(self, config: Config) -> Exported:
        key = config.inputs, config.dims, place_of(config)
        return self._exported.get(key, lambda: self._export(config))

    def _export(self, config: Config) -> Exported:
        exported, second = self._exports.get(config), self._second
        if not self._runtime.is_installed:
            exported = replace(exported, notices=[installs.NO_RUNTIME])
        exported = replace(
            exported, notices=[*exported.notices, *self._runtime.unused(config.device)]
        )
        if second is None:
            return exported
        second.feeds(exported.inputs.values)  # it must take them too
        if isinstance(record := exported.reference(), EagerRecord):
            second.output_keys = record.keys

        def digest() -> str:
            other = second.describe(exported.graph, config, exported.inputs).graph
            return exported.digest() + digest_of(other)

        return replace(exported, digest=digest)

    def optimize(self, config: Config) -> Optimized:
        self._origin.store.workspace.check_open()
        exported = self.export(config)
        check_folding(exported.graph, self._origin.store.limits)
        return fold_graphs(self._stages, exported, config)

    def _program(self, asked: Pipeline) -> OnnxProgram:
        graph = self.export(asked.config).graph
        check_values(graph, self._origin.store.limits)
        return fold_programs(self._stages, graph.program, asked)

    def _runner(self, asked: Pipeline) -> AbstractContextManager[Runner]:
        graph, program = self.export(asked.config).graph, self._program(asked)
        if not asked.optimize and program.settings.device != "cpu":
            return self._running.runner_beside_cpu(program, graph.outputs)
        return self._running.runner(program, graph.outputs)

    def _workaround(self, config: Config, guilty: Collection[str]) -> str:
        script, at = Script(config=config), self._stages.index(self._precision)
        infos = filter(None, (stage.info(config) for stage in self._stages[:at]))
        is_early = any(own.name in guilty for info in infos for own in info.passes)
        is_in_file = self._precision.info(config) and not is_early
        for stage in self._stages[at if is_in_file else 0 :]:
            stage.avoid(guilty, script)
        return "\n".join(script.lines)

    def _deployment(self, config: Config) -> str:
        script = Script(config=config)
        (self._second or self._precision).avoid((), script)  # each ends in a file
        if not (self._second or script.lines) and (rewriting := self._rewriting(config)):
            script.lines = ["import onnx", f"model = onnx.load({script.model})", *rewriting]
            script.model = "model.SerializeToString()"
        return "\n".join([*script.lines, *self._session.code(config, script.model)])

    def _rewriting(self, config: Config) -> list[str]:
        """Statements that take the ModelProto `model` through onnxscript and the fusions."""
        fusing = [line for stage in self._fusions for line in stage.code(config)]
        return [*repro.script_code(self._script.off(config)), *fusing]

    def _extract(self, config: Config, nodes: Sequence[Node], values: Mapping[str, Any]) -> Backend:
        graph, whole = self.export(config).graph, self._origin
        model, inputs = repro.cut_model(graph.program.file.model, graph, nodes, values)
        file = ModelFile(model, whole.store.workspace, whole.store.weights)
        part = FixedOrigin(OnnxSource(whole.title, file, inputs), whole.store, whole.from_torch)
        piece = OnnxBackend(part, self._runtime, Caches())
        self._precision.serve_a_piece(piece._precision, config)
        return piece

    def _tuner(self, config: Config, samples: Sequence[Inputs]) -> Tuner:
        later = self._stages[self._stages.index(self._precision) + 1 :]
        in_session = partial(fold_programs, later, asked=Pipeline(config))
        exported = self.export(config).graph
        return OnnxTuner(config, samples, exported, self._precision, self._running, in_session)

    def _run_rounded(self, graph: Graph, inputs: Inputs) -> Mapping[str, Any]:
        file = replace(graph.program.file, model=with_rounding(graph.program.file.model))
        with self._running.runner(replace(graph.program, file=file), graph.outputs) as run:
            return {graph.values[name].origin or name: data for name, data in run(inputs).items()}

    def _code(self, config: Config, target: str | None) -> str:
        source = self._origin.bind(config.inputs, dict(config.dims)).source
        if (options := config.options_as(InferenceOptions)).precision is None:
            raise UsageError("The model is in float32, so there is no code: choose a precision.")
        made_up = source.made_up if options.block or options.precision == "fp16" else ()
        making = [*code.loading(source.path, source.file.model, made_up), *self._rewriting(config)]
        target = (
            target or f"{source.path.stem if source.path else 'model'}.{options.precision}.onnx"
        )
        return "\n".join([*self._precision.code(config, making, target), ""])

    def _write_repro(
        self,
        config: Config,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        exported = self.export(config)
        file: ModelFile = exported.graph.program.file
        later = [line for stage in self._fusions for line in stage.code(config)]
        if self._precision.info(config):
            scratch = ["import os, tempfile", "scratch = tempfile.TemporaryDirectory()"]
            later += self._precision.code(config, [*scratch, "os.chdir(scratch.name)"], "low.onnx")
            later += ['model = onnx.load("low.onnx")', 'os.chdir("..")']
        repro.write_repro(
            folder,
            file.weights.embedded(file.model),
            exported.inputs.values,
            self._session.settings(config),
            self._script.off(config),
            guilty,
            tolerances,
            self._runtime.libraries,
            later=later,
            build=repro.ProviderBuild(*self._runtime.source_of(config.device)),
        )

    def close(self) -> None:
        self._origin.store.weights.close()
