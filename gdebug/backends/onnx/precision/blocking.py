"""From what `block=` says to the nodes that stay in float32."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from functools import lru_cache

import onnx

from gdebug.backends.onnx.options import InferenceOptions
from gdebug.errors import UsageError, suggestion
from gdebug.execution.breakpoints import in_scope
from gdebug.graph.model import Graph, Node
from gdebug.graph.sizes import is_float

_FUSED_OPS = frozenset(
    {
        *("Attention", "MultiHeadAttention", "GroupQueryAttention", "EmbedLayerNormalization"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "FusedMatMul"),
        *("SimplifiedLayerNormalization", "BiasGelu", "FastGelu", "QuickGelu"),
    }
)


def is_op_type(name: str) -> bool:
    return name in _FUSED_OPS or (name.isidentifier() and onnx.defs.has(name))


class Blocking:
    """Each export of a module numbers its nodes anew. With `is_reexported`, a name stands for the
    place that it had in the graph where it was first given."""

    def __init__(self, is_reexported: bool, is_piece: bool = False) -> None:
        self._is_reexported, self._is_piece = is_reexported, is_piece
        self._places: dict[str, Hashable] = {}

    def exported_nodes(self, graph: Graph, block: Collection[str]) -> frozenset[str]:
        if self._is_reexported:
            places = dict(_places(graph)) if block else {}
            known = {name: self._places.get(name) or places.get(name) for name in block}
            own = {name: place for name, place in known.items() if place}
            moved = {place: name for name, place in places.items()}
            if lost := [name for name, place in own.items() if place not in moved]:
                raise UsageError(
                    f'block= names "{lost[0]}", a node of an earlier export that this one lacks. '
                    "Give block= anew. A scope holds in every export."
                )
            self._places |= own
            block = [moved[own[name]] if name in own else name for name in block]
        named = (node for entry in block for node in self._named(graph, entry))
        return frozenset(inner.name for node in named for inner in _with_bodies(node))

    def forget_all_but(self, block: Collection[str]) -> None:
        self._places = {name: place for name, place in self._places.items() if name in block}

    def _named(self, graph: Graph, entry: str) -> list[Node]:
        if entry in graph.by_name and not is_op_type(entry):
            return [graph.by_name[entry]]
        scope = entry.replace("/", ".").strip(".")
        found = [n for n in graph.walk() if entry in (n.op, n.name)]
        inside = [node for node in graph.walk() if scope and in_scope(node, scope)]
        from_top = [n for n in inside if f"{'.'.join(n.scope)}.".startswith(f"{scope}.")]
        found = found or from_top or inside
        if found or is_op_type(entry) or self._is_piece:
            return found
        scopes = {".".join(n.scope[: end + 1]) for n in graph.walk() for end in range(len(n.scope))}
        near = suggestion(entry, sorted({*scopes, *graph.by_name, *(n.op for n in graph.walk())}))
        raise UsageError(
            f'block= has "{entry}", which is no op type, node or scope of the model.{near}'
        )


def _places(graph: Graph) -> Iterator[tuple[str, Hashable]]:
    counts = Counter[Hashable]()
    for node in graph.walk():
        kind = node.scope, node.op, str(node.source)
        counts[kind] += 1
        yield node.name, (kind, counts[kind])


def _with_bodies(node: Node) -> list[Node]:
    return [node, *(inner for body in node.subgraphs.values() for inner in body.walk())]


def kept_nodes(
    before: Graph, exported_nodes: frozenset[str], options: InferenceOptions
) -> frozenset[str]:
    """Of the graph that the tool is given, which earlier stages may have rewritten: those that are
    blocked, and those that it would break.

    A loop or a branch stands for the nodes in it: the converter cannot cast what they capture.
    """
    precision, ops = options.precision, options.quantize_ops

    def is_kept(node: Node, graph: Graph) -> bool:
        if node.op in options.block or not exported_nodes.isdisjoint(node.origins):
            return True
        if precision == "fp16":
            return not _takes_float16(node.op, node.domain)
        if node.op == "MatMul" and "Gemm" in ops and "MatMul" not in ops:
            return True  # the tool is told MatMul, as it splits each Gemm first
        dtypes = (graph.values[name].dtype for name in node.reads)
        return precision != "int4" and any(is_float(d) and d != "float32" for d in dtypes)

    graphs = (before, *(body for node in before.walk() for body in node.subgraphs.values()))
    return frozenset(
        node.name
        for graph in graphs
        for node in graph.nodes
        if set(node.subgraphs) <= {"function"} and is_kept(node, graph)
    )


def check_op_types(graph: Graph, names: Collection[str]) -> None:
    present = {node.op for node in graph.walk()} if names else set()
    if unknown := min((n for n in names if n not in present and not is_op_type(n)), default=None):
        near = suggestion(unknown, sorted(present))
        raise UsageError(f'quantize_ops= has "{unknown}", which is no op type.{near}')


@lru_cache(maxsize=1024)
def _takes_float16(op: str, domain: str) -> bool:
    """Not so for a custom op, nor for a local function, which the converter does not enter."""
    if domain or not onnx.defs.has(op):
        return domain in ("", "com.microsoft")
    allowed = {t for c in onnx.defs.get_schema(op).type_constraints for t in c.allowed_type_strs}
    return "tensor(float16)" in allowed or "tensor(float)" not in allowed
