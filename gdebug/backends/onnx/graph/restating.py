"""Taking out of a model what it states and the session's inputs make untrue."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from onnx import GraphProto, ModelProto

from gdebug.backends.onnx.graph.convert import declared_types
from gdebug.backends.onnx.graph.shapes import by_onnx
from gdebug.backends.onnx.model import protos
from gdebug.graph.model import Graph
from gdebug.graph.sizes import concrete


def without_defaults(model: ModelProto, fed: Collection[str]) -> ModelProto:
    """An initializer that is fed is an input, and its default tells nothing."""
    inputs = {value.name for value in model.graph.input}.intersection(fed)
    places = [at for at, tensor in enumerate(model.graph.initializer) if tensor.name in inputs]
    model = protos.copy_of(model) if places else model
    for at in reversed(places):
        del model.graph.initializer[at]
    return model


def without_stale_shapes(model: ModelProto, dims: Mapping[str, int]) -> ModelProto:
    """Where an axis was opened on the inputs alone, the other values still state its old size."""
    shapes = {protos.read_type(v.type)[1] for v in model.graph.value_info or model.graph.output}
    if not dims or {type(dim) for shape in shapes for dim in shape or ()} != {int}:
        return model
    bare = protos.copy_of(model)
    del bare.graph.value_info[:]
    for value in bare.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    inferred = by_onnx(bare)
    for name, (_, shape) in declared_types(model.graph).items():
        sizes = concrete(shape, dims), concrete(inferred.get(name, (None, None))[1], dims)
        if None not in sizes and sizes[0] != sizes[1]:
            return bare
    return model


def with_true_outputs(graph: Graph, model: ModelProto) -> Graph:
    """Exporters often give an output's axis the name of an input's, though it has another size.
    The nodes that make the outputs are asked, with the sizes of what they read."""
    named = {n for n in graph.outputs if str in map(type, graph.values[n].shape or ())}
    places = [at for at, node in enumerate(graph.nodes) if not named.isdisjoint(node.outputs)]
    last = GraphProto(node=[model.graph.node[at] for at in places if not graph.nodes[at].subgraphs])
    made = {name for node in last.node for name in node.output}
    for name in {name for node in last.node for name in node.input if name} - made:
        if (value := graph.values[name]).nbytes is not None:
            last.input.add(name=name, type=protos.make_type(str(value.dtype), value.sizes))
    inferred = by_onnx(
        ModelProto(graph=last, ir_version=model.ir_version, opset_import=model.opset_import)
    )
    values = {}
    for name in named & inferred.keys():
        value, sizes = graph.values[name], concrete(inferred[name][1], {})
        if sizes is not None and value.sizes not in (None, sizes):
            values[name] = replace(value, shape=sizes, sizes=sizes, shape_from="inference")
    return replace(graph, values={**graph.values, **values}) if values else graph
