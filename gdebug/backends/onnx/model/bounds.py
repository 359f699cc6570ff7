"""Holding a model to the limits on its size, before anything is built from it."""

import math
from collections.abc import Iterable

from onnx import ModelProto, NodeProto, SparseTensorProto

from gdebug.backends.onnx.model import protos
from gdebug.errors import ModelError
from gdebug.graph.sizes import bits_of
from gdebug.limits import Limits, how_to_raise, over

_Function = tuple[str, str, str]


def too_many_nodes(limits: Limits) -> ModelError:
    return ModelError(
        f"The model has more than the limit of {limits.nodes:,} nodes, counting those in bodies "
        f"and in each call of a function. {how_to_raise('nodes')}"
    )


def check_bounds(model: ModelProto, limits: Limits) -> None:
    """Functions that call each other can stand for billions of nodes, so each is measured once."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[_Function, tuple[int, int]] = {}
    calling: list[_Function] = []

    def check_depth(depth: int) -> None:
        if depth > limits.depth:
            raise ModelError(
                "The model nests control flow and function calls deeper than the limit of "
                f"{limits.depth}. {how_to_raise('depth')}"
            )

    def called(key: _Function, depth: int) -> tuple[int, int]:
        if key in calling:
            names = [name for _, name, _ in (*calling[calling.index(key) :], key)]
            raise ModelError(f"The model's functions form a cycle: {' → '.join(names)}.")
        if key not in measured:
            calling.append(key)
            measured[key] = measure(functions[key].node, depth)
            calling.pop()
        return measured[key]

    def measure(nodes: Iterable[NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes, and how many levels below them."""
        check_depth(depth)
        count = levels = 0
        for node in nodes:
            count += 1
            bodies = protos.bodies(node) if node.attribute else ()
            inner = [measure(body.node, depth + 1) for _, body in bodies]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(called(key, depth + 1))
            for more, below in inner:
                count, levels = count + more, max(levels, below + 1)
            if count > limits.nodes:
                raise too_many_nodes(limits)
        check_depth(depth + levels)
        return count, levels

    measure(model.graph.node, 0)
    for key in functions:
        called(key, 1)
    _check_sparse_bytes(model, limits)


def _check_sparse_bytes(model: ModelProto, limits: Limits) -> None:
    def dense_bytes(sparse: SparseTensorProto) -> int:
        bits = bits_of(protos.dtype_name(sparse.values.data_type)) or 64
        return math.prod(max(size, 1) for size in sparse.dims) * -(-bits // 8)

    tensors = list(protos.sparse_tensors(model))
    if (total := sum(map(dense_bytes, tensors))) > limits.sparse_bytes:
        largest = max(tensors, key=dense_bytes)
        raise ModelError(
            f"The model's sparse tensors would take {over(total, limits.sparse_bytes)}; the "
            f'largest is "{largest.values.name}" of shape {largest.dims[:]}. '
            + how_to_raise("sparse_bytes")
        )
