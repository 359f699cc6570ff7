"""Filling in the types and shapes that a model does not state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice

import onnx
from onnx import GraphProto, ModelProto

from gdebug.backends.onnx.graph.convert import Type, declared_types
from gdebug.backends.onnx.graph.inferable import inferable_part
from gdebug.backends.onnx.model import protos
from gdebug.graph.model import ShapeOrigin
from gdebug.graph.sizes import UNKNOWN, concrete, evaluate

Found = dict[str, tuple[Type, ShapeOrigin]]


@dataclass(eq=False)
class Stated:
    """A model as it stands, with ONNX's own inference on it run at most once."""

    model: ModelProto

    @cached_property
    def graphs(self) -> list[GraphProto]:
        return list(protos.graphs(self.model.graph))

    @cached_property
    def inferred(self) -> Mapping[str, Type]:
        is_flat = len(self.graphs) == 1
        return by_onnx(inferable_part(self.model) if is_flat else self.model, is_flat=is_flat)


def infer_types(
    stated: Stated, dims: Mapping[str, int], hints: Mapping[str, Type] | None = None
) -> Found:
    """Types by value name. `hints` are the types of the values' counterparts in an earlier graph.

    ONNX's own inference is fast and settles static models. The symbolic one runs only if gaps
    remain: it knows the arithmetic of dimensions, and ONNX Runtime's ops.
    """
    model = stated.model
    found: Found = {
        name: (kind, "model")
        for graph in stated.graphs
        for name, kind in declared_types(graph).items()
    }
    wanted = [name for node in model.graph.node for name in node.output[:] if name]

    is_settled = cache(partial(_is_settled, dims=dims))
    worth, tidy = cache(partial(_worth, dims=dims)), cache(partial(_tidy, dims=dims))

    def gaps() -> bool:
        return any(name not in found or not is_settled(found[name][0]) for name in wanted)

    def take(types: Mapping[str, Type], origin: ShapeOrigin) -> None:
        for name, kind in types.items():
            if name not in found or worth(kind) > worth(found[name][0]):
                found[name] = (kind[0], tidy(kind)), origin

    if gaps():
        if all(tidy(kind) == kind[1] for kind, _ in found.values()):
            take(stated.inferred, "inference")
        else:
            take(by_onnx(_stating(model, found, dims)), "inference")
    if hints and gaps():
        names = wanted if len(stated.graphs) == 1 else hints
        take({name: hints[name] for name in names if name in hints}, "lineage")
        if gaps():
            take(by_onnx(_stating(model, found, dims)), "inference")
    if not dims and gaps() and all(map(_is_short, found.values())):
        take(by_onnx(_stating(model, found, dims), follow_data=True), "inference")
    if gaps():
        take(_symbolically(_stating(model, found, dims), dims), "inference")
    return found


def unsized_for_the_runtime(stated: Stated) -> frozenset[str]:
    """The values whose shape ONNX Runtime does not know before a run. It has only what the model
    states and ONNX's own inference, and gives no names to open axes."""
    graph = stated.model.graph
    declared = declared_types(graph)
    kinds = {shape for _, shape in declared.values()}
    is_stated = all(name in declared for node in graph.node for name in node.output[:] if name)
    if is_stated and all(shape is not None and UNKNOWN not in shape for shape in kinds):
        return frozenset()
    symbols = {dim for shape in kinds for dim in shape or ()} - {UNKNOWN}

    @cache
    def is_open(shape: tuple[int | str, ...] | None) -> bool:
        return shape is None or any(isinstance(d, str) and d not in symbols for d in shape)

    return frozenset(name for name, (_, shape) in stated.inferred.items() if is_open(shape))


def _is_short(entry: tuple[Type, ShapeOrigin]) -> bool:
    """Following data keeps a record for each element of each vector."""
    shape = entry[0][1]
    return shape is None or len(shape) != 1 or not isinstance(shape[0], int) or shape[0] <= 1 << 15


def _is_settled(kind: Type, dims: Mapping[str, int]) -> bool:
    return kind[0] is not None and ("<" in kind[0] or concrete(kind[1], dims) is not None)


def _worth(kind: Type, dims: Mapping[str, int]) -> tuple[bool, bool, int]:
    dtype, shape = kind
    return (
        dtype is not None,
        shape is not None,
        sum(evaluate(d, dims) is not None for d in shape or ()),
    )


def _tidy(kind: Type, dims: Mapping[str, int]) -> tuple[int | str, ...] | None:
    """Inference invents names for what it does not know."""
    if kind[1] is None:
        return None
    return tuple(UNKNOWN if evaluate(dim, dims) is None else dim for dim in kind[1])


def _stating(model: ModelProto, found: Found, dims: Mapping[str, int]) -> ModelProto:
    """A copy that states what is known so far, and no name that stands for nothing."""
    copy = protos.copy_of(model)
    graph = copy.graph
    made = {name for node in graph.node for name in node.output[:]}
    outputs = {value.name: value for value in graph.output}
    del graph.value_info[:]
    stated = cache(lambda kind: protos.make_type(kind[0], _tidy(kind, dims)))
    for name in made & found.keys():
        kind = found[name][0]
        if kind[0] and "map" not in kind[0] and "None" not in kind[0]:
            info = outputs.get(name) or graph.value_info.add(name=name)
            info.type.CopyFrom(stated(kind))
    return copy


def _all_types(model: ModelProto) -> dict[str, Type]:
    """A name that two sibling subgraphs use for different things is left out."""
    types: dict[str, Type] = {}
    for graph in islice(protos.graphs(model.graph), 1, None):
        for name, kind in declared_types(graph).items():
            types[name] = kind if types.get(name, kind) == kind else (None, None)
    return types | declared_types(model.graph)


def by_onnx(model: ModelProto, follow_data: bool = False, is_flat: bool = False) -> dict[str, Type]:
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=follow_data)
        return declared_types(inferred.graph) if is_flat else _all_types(inferred)
    except Exception:  # a model that inference rejects can still be drawn, and may even run
        return {}


def _symbolically(model: ModelProto, dims: Mapping[str, int]) -> dict[str, Type]:
    from gdebug.backends.onnx.graph.symbolic import with_symbolic_shapes

    try:
        return _all_types(with_symbolic_shapes(model, dims))
    except Exception:
        return {}
