"""Having ONNX Runtime begin on a model before the model has been described."""

from onnx import GraphProto, ModelProto

from gdebug.backend.config import Config
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.ort.running import begin_rewrite
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.program import describe
from gdebug.backends.onnx.stages.runtime import all_on
from gdebug.backends.oversize import check_folding
from gdebug.limits import Limits

_LEAST_NODES = 2_000
"""A smaller model is described before the worker has started."""


def begin_optimizing(runtime: OnnxRuntime, config: Config, limits: Limits, file: ModelFile) -> bool:
    """If no earlier stage changes the file. Returns whether it began."""
    is_first = runtime.is_installed and config.options_as(InferenceOptions).precision is None
    if begins := is_first and _may_start_ahead(file, limits):
        begin_rewrite(runtime, file, all_on(config).handed())
    return begins


def _may_start_ahead(file: ModelFile, limits: Limits) -> bool:
    """It must not make the first picture wait for the weights, nor fold a value over the limit."""
    if len(file.model.graph.node) < _LEAST_NODES or not file.weights.is_ready:
        return False
    try:
        check_folding(describe(constant_part(file.model), {}, ""), limits)
    except Exception:  # the whole model meets it again, and it is reported then
        return False
    return True


def constant_part(model: ModelProto) -> ModelProto:
    """The nodes that compute from constants alone, with the constants that they read."""
    graph, nodes, read = model.graph, [], set[str]()
    constants = protos.stored_names(graph) | {""}
    for node in graph.node:
        if constants.issuperset(node.input[:]) and constants.issuperset(protos.captures(node)):
            constants.update(node.output)
            read.update(node.input, protos.captures(node))
            nodes.append(node)
    part = GraphProto(
        node=[node for node in nodes if node.op_type != "Constant" or read & {*node.output}],
        initializer=[tensor for tensor in graph.initializer if tensor.name in read],
        sparse_initializer=[s for s in graph.sparse_initializer if s.values.name in read],
        value_info=[v for v in (*graph.value_info, *graph.output) if v.name in constants],
    )
    return ModelProto(
        graph=part,
        ir_version=max(model.ir_version, 4),  # before it, each weight is an input too
        opset_import=model.opset_import,
        functions=model.functions,
    )
