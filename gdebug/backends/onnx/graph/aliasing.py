"""Which results ONNX Runtime's planner puts into the storage of an input."""

from collections import Counter
from dataclasses import replace

from gdebug.backends.onnx.graph.ops import VIEWS
from gdebug.graph.model import Graph, Node, Value
from gdebug.graph.sizes import UNKNOWN, bits_of

_IN_PLACE = frozenset(
    [
        "Relu",
        "LeakyRelu",
        "Elu",
        "Celu",
        "Selu",
        "Sigmoid",
        "HardSigmoid",
        "Tanh",
        "Softplus",
        "Softsign",
        "ThresholdedRelu",
        "Softmax",
        "LogSoftmax",
        "Clip",
        "Cast",
        "CastLike",
        "Scatter",
        "ScatterElements",
        "ScatterND",
        "Trilu",
    ]
)


def with_aliases(graph: Graph) -> Graph:
    """The graph with `alias_of` set, for its present order of nodes."""
    uses = Counter(name for node in graph.nodes for name in node.reads)
    uses.update(graph.outputs)
    bases: dict[str, str] = {}
    values = dict(graph.values)
    for node in graph.nodes:
        source, result = _offered(node), values.get(node.outputs[0] if node.outputs else "")
        if source in values and result is not None and result.kind == "activation":
            base = bases.get(source, source)
            is_last_use = uses[base] == 1 and values[base].kind == "activation"
            aliases = node.op in VIEWS or (is_last_use and _same_size(values[source], result))
            if aliases and bits_of(result.dtype or "bool"):
                bases[result.name] = base
                uses[base] += uses[result.name]
            if (alias := bases.get(result.name) and source) != result.alias_of:
                values[result.name] = replace(result, alias_of=alias)
        for name in node.reads:
            uses[bases.get(name, name)] -= 1
    return replace(graph, values=values)


def _offered(node: Node) -> str:
    if node.subgraphs or not node.inputs:
        return ""
    if node.op in VIEWS or (node.op in _IN_PLACE and not node.domain):
        return node.inputs[0]
    adds_residual = node.op in ("Conv", "FusedConv") and len(node.inputs) > 3
    return node.inputs[3] if adds_residual else ""


def _same_size(a: Value, b: Value) -> bool:
    known = a.shape is not None and UNKNOWN not in a.shape
    return known and a.shape == b.shape and bits_of(a.dtype) == bits_of(b.dtype)
