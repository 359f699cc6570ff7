"""From an exported model to the builder's gradient graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import ModelProto, TensorProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import name_nodes
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import extent_of
from gdebug.backends.onnx.ort.worker.settings import Building
from gdebug.backends.onnx.program import describe
from gdebug.backends.onnx.stages.rewriting import Rewritten
from gdebug.backends.onnx.stages.script_run import run_passes
from gdebug.backends.onnx.training import preparing
from gdebug.backends.onnx.training.failures import explained
from gdebug.backends.onnx.training.step_graph import built_graph, tidy
from gdebug.errors import OptimizerError, UsageError
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Provenance, Training
from gdebug.progress import report
from gdebug.workers.process import Worker


@dataclass(frozen=True, eq=False)
class Prepared:
    """What the builder is given. All its parameters and large constants are inputs."""

    model: ModelProto
    weights: Mapping[str, TensorProto]
    graph: Graph
    staged: Rewritten
    stops: frozenset[str]


@dataclass(frozen=True, eq=False)
class Built:
    prepared: Prepared
    model: bytes
    graph: Graph
    log: list[tuple[str, bool]]
    training: Training


def prepare(
    exported: Graph, parameters: Mapping[str, bool], off: tuple[str, ...] | None
) -> Prepared:
    """`off` lists onnxscript's passes that are off; None if all are."""
    file: ModelFile = exported.program.file
    model = protos.copy_of(file.model)
    stops = frozenset(preparing.stopping_nodes(model))
    preparing.hide_stops(model)
    weights = preparing.as_inputs(model, parameters)
    staged = Rewritten(replace(file, model=model))
    staged = staged if off is None else run_passes(staged.file, off)
    model = protos.copy_of(staged.file.model)
    weights |= preparing.as_inputs(model, {t.name for t in model.graph.initializer if extent_of(t)})
    preparing.complete_outputs(model, exported)
    shown = protos.copy_of(model)
    preparing.as_initializers(shown, weights)
    graph = describe(shown, exported.dims, exported.name)
    graph = link(exported, graph, Evidence(origins=staged.origins), Provenance(staged.makers.get))
    graph = replace(graph, program=replace(exported.program, file=replace(file, model=shown)))
    preparing.for_builder(model, graph, parameters)
    return Prepared(model, weights, graph, staged, stops)


def build(
    worker: Worker, prepared: Prepared, parameters: Mapping[str, bool], options: Building
) -> Built:
    """`options` has all but the names of the weights."""
    report("Building the gradient graph")
    reached = preparing.reached(prepared.graph)
    trained = [name for name, is_on in parameters.items() if is_on and name in reached]
    if not trained:
        raise UsageError("No gradient reaches a parameter: all that the loss depends on is frozen.")
    options = replace(options, weights=list(prepared.weights), trained=trained)
    try:
        data, log = worker.call(
            "building the gradient graph",
            "differentiate",
            prepared.model.SerializeToString(),
            options,
        )
    except OptimizerError as error:
        raise explained(error, prepared.graph) or OptimizerError(
            f"The gradient builder failed: {error}"
        ) from None
    model, loss = ModelProto.FromString(data), prepared.graph.outputs[0]
    preparing.show_stops(model)
    name_nodes(model)
    data = model.SerializeToString()
    gradients = dict(zip(trained, (value.name for value in model.graph.output), strict=True))
    tidy(model, prepared.model.graph.output[0])
    preparing.as_initializers(model, prepared.weights)
    without = {
        name: "no gradient reaches it" if is_on else "frozen"
        for name, is_on in parameters.items()
        if name not in gradients
    }
    stops = dict.fromkeys(
        prepared.stops, "it is detached, computed under no_grad, or an embedding's padding"
    )
    weight_bytes = sum(map(protos.size_of, prepared.weights.values()))
    training = Training(loss, gradients, without, stops, weight_bytes=weight_bytes)
    return Built(prepared, data, built_graph(prepared.graph, model), log, training)
