"""Taking out of a model what it states and the session's inputs make untrue."""

from collections.abc import Collection, Mapping

from onnx import GraphProto, ModelProto

from gdebug.backends.onnx.graph.convert import Type, declared_types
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


def without_shapes(model: ModelProto) -> ModelProto:
    """A copy that states the shapes of its inputs alone."""
    bare = protos.copy_of(model)
    del bare.graph.value_info[:]
    for value in bare.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return bare


def has_stale_shapes(model: ModelProto, dims: Mapping[str, int]) -> bool:
    """Where an axis was opened on the inputs alone, the other values still state its old size."""
    shapes = {protos.read_type(v.type)[1] for v in model.graph.value_info or model.graph.output}
    if not dims or {type(dim) for shape in shapes for dim in shape or ()} != {int}:
        return False
    sized = without_shapes(model)
    for dim in (dim for value in sized.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param in dims:
            dim.dim_value = dims[dim.dim_param]
    stated = {
        name: concrete(shape, dims) for name, (_, shape) in declared_types(model.graph).items()
    }
    return _contradicts(by_onnx(sized), stated)


def contradicts_its_origin(model: ModelProto, before: Graph) -> bool:
    """The runtime believes a file's wrong shapes, and writes them into its result. A pass may
    reshape what is constant under its old name."""
    stated = declared_types(model.graph)
    names = (stated.keys() & before.values.keys()) - before.constants
    return any(
        _differ(concrete(stated[name][1], before.dims), before.values[name].sizes) for name in names
    )


def misnames_outputs(graph: Graph, model: ModelProto) -> bool:
    """Exporters often give an output's axis the name of an input's, though it has another size.
    The nodes that make the outputs are asked, with the sizes of what they read."""
    named = {n for n in graph.outputs if str in map(type, graph.values[n].shape or ())}
    places = [at for at, node in enumerate(graph.nodes) if not named.isdisjoint(node.outputs)]
    last = GraphProto(node=[model.graph.node[at] for at in places if not graph.nodes[at].subgraphs])
    made = {name for node in last.node for name in node.output}
    for name in {name for node in last.node for name in node.input if name} - made:
        if (value := graph.values[name]).nbytes is not None:
            last.input.add(name=name, type=protos.make_type(str(value.dtype), value.sizes))
    part = ModelProto(graph=last, ir_version=model.ir_version, opset_import=model.opset_import)
    return _contradicts(by_onnx(part), {name: graph.values[name].sizes for name in named})


def _contradicts(
    inferred: Mapping[str, Type], stated: Mapping[str, tuple[int, ...] | None]
) -> bool:
    return any(_differ(stated.get(name), concrete(kind[1], {})) for name, kind in inferred.items())


def _differ(sizes: tuple[int, ...] | None, others: tuple[int, ...] | None) -> bool:
    return sizes is not None and others not in (None, sizes)
