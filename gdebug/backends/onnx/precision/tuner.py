"""The trials behind `tune`: one real conversion for each variant, and splices of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import Inputs, Runner
from gdebug.backend.config import Config
from gdebug.backend.tuner import Candidate, Lowered
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import Calibration, InferenceOptions
from gdebug.backends.onnx.ort.running import OnnxRunning
from gdebug.backends.onnx.precision import lineage, splicing
from gdebug.backends.onnx.precision.blocking import kept_nodes
from gdebug.backends.onnx.precision.converting import takes_channels
from gdebug.backends.onnx.program import OnnxProgram, describe
from gdebug.backends.onnx.stages.precision import PrecisionStage
from gdebug.cache import Cache
from gdebug.graph.lineage import main_origin
from gdebug.graph.model import Graph, Node, Trait
from gdebug.tables import counted

_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv"})
_CHANNELS = {"per_channel": True, "reduce_range": False}
# Without VNNI, sums of products of 8-bit weights saturate. Those of 7-bit ones cannot.
_SEVEN_BITS = {"per_channel": True, "reduce_range": True}
_UNSIGNED = {"activation_type": "uint8", "weight_type": "int8"}
_VARIANTS: Mapping[str, Sequence[Mapping[str, Any]]] = {
    "int8": (
        {**_CHANNELS, "weight_type": "int8"},
        {**_SEVEN_BITS, "weight_type": "int8"},
        {**_CHANNELS, "weight_type": "uint8"},
    ),
    "int8-static": (
        {**_CHANNELS, **_UNSIGNED},
        {**_CHANNELS, **_UNSIGNED, "quantize_ops": _PRODUCTS},
        {**_SEVEN_BITS, **_UNSIGNED, "quantize_ops": _PRODUCTS},
        {**_CHANNELS, **_UNSIGNED, "quantize_ops": _PRODUCTS, "calibration_method": "percentile"},
    ),
    "int4": (
        {"block_size": 128, "accuracy_level": 4},
        {"block_size": 32, "accuracy_level": 4},
        {"block_size": 32, "accuracy_level": 0},
    ),
    "fp16": (),
}


class OnnxTuner:
    def __init__(
        self,
        config: Config,
        samples: Sequence[Inputs],
        exported: Graph,
        stage: PrecisionStage,
        running: OnnxRunning,
        in_session: Callable[[OnnxProgram], OnnxProgram],
    ) -> None:
        """`in_session` gives a program the settings of the stages that follow."""
        self.graph, self.pinned, self._exported = (
            stage.given(config),
            stage.blocked(config),
            exported,
        )
        self._converter, self._running, self._in_session = stage.converter, running, in_session
        self._file: ModelFile = self.graph.program.file
        own = config.options_as(InferenceOptions)
        if own.precision == "int8-static" and not (own.calibration and own.calibration.is_given):
            label = counted(len(samples), "sample") + Calibration.OF_TUNE
            values = tuple(inputs.values for inputs in samples)
            own = replace(own, calibration=Calibration(label, values))
        asked: dict[str, Any] = {"quantize_ops": own.quantize_ops} if own.quantize_ops else {}
        if not takes_channels(self._file, own):
            asked["per_channel"] = False
        others = (replace(own, **{**each, **asked}) for each in _VARIANTS[str(own.precision)])
        self._options = list(dict.fromkeys([own, *others]))
        self.variants = [{"precision": o.precision, **o.settings_in_use()} for o in self._options]
        self._precision = own.precision
        self._bases: dict[int, ModelFile] = {}
        self._files: Cache[Candidate, ModelFile] = Cache(32)

    def _keep(self, candidate: Candidate) -> frozenset[str]:
        options = self._options[candidate.variant]
        return kept_nodes(self.graph, self.pinned | candidate.kept, options)

    def _real(self, candidate: Candidate) -> ModelFile:
        options = self._options[candidate.variant]
        return self._converter.converted(self._file, options, self._keep(candidate))

    def _base(self, variant: int) -> ModelFile:
        if variant not in self._bases:
            self._bases[variant] = self._real(Candidate(variant))
        return self._bases[variant]

    def lowered(self, variant: int) -> Sequence[Lowered]:
        base, graph = self._base(variant), self.graph
        if self._precision == "fp16":
            remaining = {node.name for node in protos.nodes(base.model)}
            names = frozenset(remaining.intersection(_with_floats(graph)))
        else:
            after = describe(base.model, graph.dims, graph.name)
            names = lineage.lowered(graph, after, has_pairs=self._precision == "int8-static")
        names -= self._keep(Candidate(variant))
        if self._precision == "int8-static":
            # A node that only reads another's pair looks quantized too.
            names = frozenset(n for n in names if graph.by_name[n].op in self._op_types(variant))
        found: dict[str, Lowered] = {}
        for body in (graph, *(b for node in graph.walk() for b in node.subgraphs.values())):
            for node in body.nodes:
                follows = self._precision != "fp16" and _follows(node, body)
                if node.name in names and node.origins and not (follows or node.subgraphs):
                    own = main_origin(node, [self._exported.by_name[n] for n in node.origins])
                    unit = Lowered(own.name, node.op, node.scope, *_costs(node, body))
                    found[own.name] = max(unit, found.get(own.name, unit), key=lambda u: u.products)
        return list(found.values())

    def _op_types(self, variant: int) -> frozenset[str]:
        return self._options[variant].quantize_ops or self._converter.static_op_types

    def _spliced(self, candidate: Candidate) -> ModelFile:
        base, keep = self._base(candidate.variant), self._keep(candidate)
        source, added = self._file.model, keep - self._keep(Candidate(candidate.variant))
        if not added:
            return base
        if self._precision == "fp16":
            nodes = self._converter.float16_nodes(self._file, keep)
            model = splicing.with_weights(nodes, source, base.model)
        elif not added <= {node.name for node in self.graph.nodes}:
            model = None  # some are in a body
        elif self._precision == "int8-static":
            ops = self._op_types(candidate.variant)
            model = splicing.bypassed_pairs(source, base.model, keep, ops)
        else:
            model = splicing.replaced_nodes(source, base.model, added)
        return self._real(candidate) if model is None else replace(base, model=model)

    def _model(self, candidate: Candidate | None) -> ModelFile:
        if candidate is None:
            return self._file
        return self._files.get(candidate, lambda: self._spliced(candidate))

    def _program(self, file: ModelFile) -> OnnxProgram:
        program: OnnxProgram = self.graph.program
        return program.followed_by(file, lambda feeds: feeds)

    def runners(self, candidate: Candidate) -> Sequence[AbstractContextManager[Runner]]:
        file = self._model(candidate)
        programs = [self._in_session(self._program(file))]
        if self._precision == "fp16":
            programs += [self._program(replace(file, model=splicing.with_rounding(file.model)))]
        return [self._running.runner(program, self._exported.outputs) for program in programs]

    def nbytes(self, candidate: Candidate | None) -> int:
        file = self._model(candidate)
        return file.weight_bytes + int(file.model.ByteSize())

    def race(
        self, candidates: Sequence[Candidate | None], inputs: Sequence[Inputs]
    ) -> Sequence[Sequence[Sequence[float]]]:
        files = list(map(self._model, candidates))
        program = self._in_session(self._program(files[0]))
        feeds = [program.feeds(each.values) for each in inputs]
        worker = self._running.runtime.worker(program.settings.build)
        paths = [file.path for file in files]
        times: list[list[list[float]]] = worker.call(
            "timing the models", "race", paths, program.settings, feeds
        )
        return times


def _with_floats(graph: Graph) -> list[str]:
    names = []
    for node in graph.nodes:
        floats = (graph.values[name].dtype == "float32" for name in node.reads + node.writes)
        if any(floats) and Trait.CONSTANT not in node.traits and node.op not in ("Shape", "Size"):
            names.append(node.name)
        names += [name for body in node.subgraphs.values() for name in _with_floats(body)]
    return names


def _follows(node: Node, graph: Graph) -> bool:
    is_lookup = node.op == "Gather" and graph.values[node.inputs[0]].kind == "weight"
    return node.op in splicing.FOLLOWERS and not is_lookup


def _costs(node: Node, graph: Graph) -> tuple[int, int]:
    """Multiply-adds and bytes of weights. A size that only a run can tell counts as one."""

    def sizes(name: str) -> list[int]:
        value = graph.values[name]
        return [d if isinstance(d, int) else 1 for d in value.sizes or value.shape or ()]

    weights = [graph.values[name] for name in node.reads if graph.values[name].is_constant]
    nbytes = sum(value.nbytes or 0 for value in weights if value.literal is None)
    if not node.traits & (Trait.MULTIPLIES | Trait.CONVOLVES) or len(node.reads) < 2:
        return 0, nbytes
    result, second = sizes(node.writes[0]), sizes(node.reads[1])
    if node.op == "Conv":
        return math.prod(result[:1] + result[2:]) * math.prod(second), nbytes
    if node.reads[1] in graph.constants:
        return math.prod(result[:-1]) * math.prod(second), nbytes
    return math.prod(result) * math.prod(sizes(node.reads[0])[-1:]), nbytes
