"""The stage that quantizes a model, or converts it to float16."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import PRECISION, Optimized, PrecisionLoss, StageInfo
from gdebug.backend.protocol import Exported
from gdebug.backends.onnx.inputs.feeds import Feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.origin import Origin
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.precision import calibration, code, lineage, notices
from gdebug.backends.onnx.precision.blocking import Blocking, check_op_types, kept_nodes
from gdebug.backends.onnx.precision.converting import Converter
from gdebug.backends.onnx.program import OnnxProgram, describe
from gdebug.backends.onnx.stages.stage import Script, Stage, fold_graphs
from gdebug.cache import Cache, Caches
from gdebug.errors import UsageError
from gdebug.graph.lineage import link
from gdebug.graph.model import Graph, Provenance
from gdebug.tables import quoted_few


def _without_weights(weights: set[str], feeds: Feeds) -> Feeds:
    if given := sorted(weights.intersection(feeds)):
        raise UsageError(
            f"precision= converts the initializer {quoted_few(given)} as a weight, so inputs "
            "cannot give it another value. Leave it out there, or remove the initializer."
        )
    return feeds


class PrecisionStage:
    def __init__(
        self,
        origin: Origin,
        export: Callable[[Config], Exported],
        earlier: Sequence[Stage],
        converter: Converter,
        caches: Caches,
    ) -> None:
        self._origin, self._export, self._earlier = origin, export, earlier
        self.converter, self._blocking = converter, Blocking(origin.from_torch)
        self._graphs: Cache[Hashable, Optimized] = caches.new(3)
        self._blocked: Cache[Hashable, frozenset[str]] = Cache(8)

    def resolve(self, config: Config) -> Config:
        """Without samples, the ranges are those of the inputs at this moment. Other inputs must
        not change the model that they are judged on."""
        options = config.options_as(InferenceOptions)
        given, is_static = options.calibration, options.precision == "int8-static"
        if given and given.source is not None:
            bind = self._origin.binder(config, False)
            given = calibration.read(given, config, self._export(config), bind)
        elif is_static and (given is None or given.is_stand_in):
            given = calibration.of_the_session(given, config, self._export(config).inputs)
        elif not is_static and given and not given.is_given:
            given = None
        return replace(config, options=replace(options, calibration=given))

    def notices(self, config: Config) -> list[str]:
        """It also refuses a `block` that does not fit the model."""
        self.blocked(config)
        options = config.options_as(InferenceOptions)
        check_op_types(self._export(config).graph, options.quantize_ops)
        self._blocking.forget_all_but(options.block)
        return notices.notices(self._export(config).graph, options, self._origin.from_torch)

    def info(self, config: Config) -> StageInfo | None:
        options = config.options_as(InferenceOptions)
        if options.precision is None:
            return None
        loses = PrecisionLoss.FLOAT if options.precision == "fp16" else PrecisionLoss.ANY
        return StageInfo(PRECISION, loses=loses, caveat=notices.uncalibrated(options))

    def given(self, config: Config) -> Graph:
        """The graph that this stage begins with."""
        exported = self._export(config)
        is_first = not any(
            (info := stage.info(config)) and info.is_on(config.disabled) for stage in self._earlier
        )
        return exported.graph if is_first else fold_graphs(self._earlier, exported, config).graph

    def blocked(self, config: Config) -> frozenset[str]:
        """The exported nodes that `block` names."""
        graph, block = self._export(config).graph, config.options_as(InferenceOptions).block
        return self._blocked.get(
            (graph, block), lambda: self._blocking.exported_nodes(graph, block)
        )

    def _keep(self, config: Config) -> frozenset[str]:
        options = config.options_as(InferenceOptions)
        return kept_nodes(self.given(config), self.blocked(config), options)

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        options = config.options_as(InferenceOptions)
        file = self.converter.converted(program.file, options, self._keep(config))
        weights = protos.stored_names(program.file.model.graph)
        return program.followed_by(file, partial(_without_weights, weights))

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        program = self.apply(before.program, config)

        def make() -> Optimized:
            makers: dict[str, str] = {}
            device = program.settings.device
            graph = describe(
                program.file.model, before.dims, before.name, None, device, before.inputs
            )
            graph = link(before, graph, lineage.evidence(before, graph), Provenance(makers.get))
            makers |= {name: PRECISION for name in graph.by_name if name not in before.by_name}
            identity = protos.fingerprint(program.file.model)
            return Optimized(replace(graph, program=program), Provenance(), identity, makers=makers)

        return self._graphs.get((before, program.file), make)

    def serve_a_piece(self, piece: "PrecisionStage", config: Config) -> None:
        """A piece of the model lacks most that `block` names, and takes no calibration sample."""
        options = config.options_as(InferenceOptions)
        piece._blocking = Blocking(False, is_piece=True)
        if options.precision == "int8-static":
            file: ModelFile = self.given(config).program.file
            piece.converter = self.converter.with_ranges(self.converter.ranges(file, options))
        else:
            piece.converter = self.converter

    def code(self, config: Config, making: Sequence[str], target: str) -> list[str]:
        """A script that writes this stage's result. `making` gives it the ModelProto `model`."""
        options = config.options_as(InferenceOptions)
        file: ModelFile = self.given(config).program.file
        arguments = self.converter.arguments(file, options, self._keep(config))
        return [*code.recipe(str(options.precision)), *making, *code.call(file, arguments, target)]

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        if not self.info(script.config):
            return
        if script.lines:
            script.lines += ["# This model is still in float32: lower its precision here."]
        else:
            script.lines += ['# This file is from save_model("lowered.onnx", graph="precision").']
            script.model = '"lowered.onnx"'
