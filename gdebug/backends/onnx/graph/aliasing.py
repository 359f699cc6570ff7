"""Which results ONNX Runtime's planner puts into the storage of an input, or never frees."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain

from gdebug.backends.onnx.graph.ops import VIEWS
from gdebug.graph.drafts import changed
from gdebug.graph.model import Graph, Node, Value
from gdebug.graph.sizes import UNKNOWN, bits_of

_ACTIVATIONS = (
    "Relu LeakyRelu Elu Selu Sigmoid HardSigmoid Tanh Softplus Softsign ThresholdedRelu Shrink "
    "ScaledTanh ParametricSoftplus TensorScatter Trilu"
)
_ON_CPU = "Celu Softmax LogSoftmax Clip Cast CastLike BitCast Scatter ScatterElements"
_IN_PLACE = {
    ("cpu", ""): f"{_ACTIVATIONS} {_ON_CPU}".split(),
    ("cpu", "ai.onnx.ml"): ["Scaler", "Normalizer", "TreeEnsemble"],
    ("cpu", "com.microsoft"): ["Trilu"],
    ("cuda", ""): f"{_ACTIVATIONS} Affine Gelu HardSwish ScatterND".split(),
    ("cuda", "com.microsoft"): ["Gelu", "QuickGelu", "Trilu"],
}
"""By device and domain. benchmarks/in_place.py holds the CPU's against the allocator; CUDA's are
the kernels that declare `MayInplace`."""


def with_aliases(graph: Graph, unsized: Collection[str] = (), device: str = "cpu") -> Graph:
    """The graph with `alias_of` and `holds` set, for its present order of nodes.

    The planner works in place only where it knows the shapes to match. It does not for `unsized`.
    """
    reads = [node.reads for node in graph.nodes]
    uses = Counter(chain.from_iterable(reads))
    uses.update(graph.outputs)
    unread = [name for node in graph.nodes for name in node.outputs if name and name not in uses]
    bases: dict[str, str] = {}
    values = dict(graph.values)

    def is_same_size(a: Value, b: Value) -> bool:
        is_known = a.shape is not None and UNKNOWN not in a.shape and a.name not in unsized
        return is_known and a.shape == b.shape and bits_of(a.dtype) == bits_of(b.dtype)

    kind = device.partition(":")[0]
    for node, read in zip(graph.nodes, reads, strict=True):
        for source, name, always in _offers(node, values, kind):
            result = values.get(name)
            if source not in values or result is None or result.kind != "activation":
                continue
            base = bases.get(source, source)
            is_last_use = uses[base] == 1 and values[base].kind == "activation"
            aliases = always or (is_last_use and is_same_size(values[source], result))
            if aliases and bits_of(result.dtype or "bool"):
                bases[name] = base
                uses[base] += uses[name]
            if (alias := bases.get(name) and source) != result.alias_of:
                values[name] = changed(result, alias_of=alias)
        for name in read:
            uses[bases.get(name, name)] -= 1
    # A value is freed after its last reader, so one that has none stays until the run ends.
    held = tuple(n for n in unread if n not in bases and values[n].kind == "activation")
    nodes = [replace(node, holds=()) if node.holds else node for node in graph.nodes]
    if held:
        nodes[-1] = replace(nodes[-1], holds=held)
    return replace(graph, nodes=tuple(nodes), values=values)


def _offers(node: Node, values: Mapping[str, Value], device: str) -> list[tuple[str, str, bool]]:
    """An input, the result that may use its storage, and whether it always does."""
    op, inputs, outputs = node.op, node.inputs, node.outputs
    if node.subgraphs or not outputs or not inputs or inputs[0] not in values:
        return []
    if op in VIEWS or op == "OptionalGetElement":
        return [(inputs[0], outputs[0], True)]
    if op in _IN_PLACE.get((device, node.domain), ()):
        is_wide_softmax = op.endswith("Softmax") and values[inputs[0]].dtype == "float64"
        return [] if is_wide_softmax else [(inputs[0], outputs[0], False)]
    if device != "cpu":
        return []
    if op == "BatchNormalization" and node.attributes.get("training_mode"):
        return [(*pair, True) for pair in zip(inputs[3:], outputs[1:], strict=False)]
    adds_residual = op in ("Conv", "FusedConv") and len(inputs) > 3
    return [(inputs[3], outputs[0], False)] if adds_residual else []
