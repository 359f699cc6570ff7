"""A gradient graph as a `Graph`: which pass each node is in, and which forward node it serves."""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnx import ModelProto, ValueInfoProto

from gdebug.backend.measurements import Sample
from gdebug.backends.onnx.graph.aliasing import with_aliases
from gdebug.backends.onnx.graph.ops import VIEWS
from gdebug.backends.onnx.program import describe, types_of
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Node, Phase, Provenance
from gdebug.graph.recompute import SUFFIX

YIELD = "YieldOp"
"""Hands the loss out, and takes its gradient in."""


def tidy(model: ModelProto, loss: ValueInfoProto) -> None:
    """Drop the runtime's private attributes, and make the loss the first output."""
    for node in model.graph.node:
        for at in reversed(range(len(node.attribute))):
            if node.attribute[at].name.startswith("__"):
                del node.attribute[at]
    model.graph.output.insert(0, loss)


def _backward_nodes(graph: Graph) -> set[str]:
    """All that the loss does not need."""
    needed, found = {graph.outputs[0]}, set()
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.writes):
            found.add(node.name)
        else:
            needed.update(node.reads)
    return found


def built_graph(before: Graph, model: ModelProto) -> Graph:
    """The builder's result. It names a backward node after its forward node."""
    graph = describe(model, before.dims, before.name, types_of(before))
    backward = _backward_nodes(graph)
    forward = replace(graph, nodes=tuple(n for n in graph.nodes if n.name not in backward))
    forward = link(before, forward, Evidence())
    known = dict(forward.by_name)
    for node in (node for node in graph.nodes if node.name in backward):
        summed = forward.producers.get(
            node.name.removeprefix("AccumulateGrad_").removesuffix("_grad")
        )
        feeders = (known[graph.producers[n].name] for n in node.reads if n in graph.producers)
        cause = known.get(node.name.rpartition("_Grad/")[0]) or summed or next(feeders, None)
        known[node.name] = _serving(node, cause)
    return replace(forward, nodes=tuple(known[node.name] for node in graph.nodes))


def _serving(node: Node, cause: Node | None) -> Node:
    if cause is None:
        return replace(node, origins=())
    return replace(node, origins=cause.origins, scope=cause.scope, source=cause.source)


def step_graph(built: Graph, model: ModelProto, provenance: Provenance) -> Graph:
    """A session's result, in the order in which it is saved."""
    graph = describe(model, built.dims, built.name, types_of(built))
    repeats = {node.name for node in graph.nodes if node.name.endswith(SUFFIX)}
    originals = {
        name: name.removesuffix(SUFFIX)
        for n in graph.nodes
        if n.name in repeats
        for name in n.writes
    }
    values = dict(graph.values)
    for name, original in originals.items():  # inference does not always reach a repeat
        if original in values and values[name].sizes is None:
            values[name] = replace(values[original], name=name)
    plain = tuple(
        replace(node, inputs=tuple(originals.get(name, name) for name in node.inputs))
        for node in graph.nodes
        if node.name not in repeats
    )
    linked = link(built, replace(graph, nodes=plain, values=values), Evidence(), provenance)
    backward = _backward_nodes(graph)
    heirs = {o: n.name for n in linked.nodes if n.name not in backward for o in n.origins}
    nodes = []
    for node in graph.nodes:
        counterpart = linked.by_name.get(node.name.removesuffix(SUFFIX))
        phase: Phase = "backward" if node.name in backward else "forward"
        node = replace(_serving(node, counterpart), phase=phase, provenance=provenance)
        if node.name in repeats:
            node = replace(
                node, phase="recompute", forward=counterpart.name if counterpart else None
            )
        elif phase == "backward" and node.origins:
            named = linked.by_name.get(node.name.partition("_Grad/")[0])
            is_named = named is not None and named.name not in backward
            node = replace(
                node, forward=named.name if named and is_named else heirs.get(node.origins[-1])
            )
        nodes.append(node)
    return replace(linked, nodes=tuple(nodes))


def as_it_ran(graph: Graph, samples: Sequence[Sample], forward_count: int) -> Graph:
    """In the order of a run, and with the shapes that it showed."""
    order = [sample.node for sample in samples]
    order.insert(forward_count, next(node.name for node in graph.nodes if node.op == YIELD))
    unnamed, values = graph.program.unnamed, dict(graph.values)
    for sample in samples:
        writes = (
            graph.by_name[sample.node].writes if sample.node and sample.node not in unnamed else ()
        )
        for name, shape in zip(writes, sample.shapes, strict=False):
            if values[name].nbytes is None and len(writes) == len(sample.shapes):
                old, dtype = values[name], values[name].dtype or values[writes[0]].dtype
                values[name] = replace(
                    old, dtype=dtype, shape=old.shape or shape, sizes=shape, shape_from="measured"
                )
    named = [graph.by_name[name] for name in order if name and name not in unnamed]
    return _reordered(replace(graph, values=values), named)


def forward_first(graph: Graph) -> Graph:
    ranks = {node.name: (node.phase != "forward", node.op != YIELD) for node in graph.nodes}
    return _reordered(graph, sorted(graph.nodes, key=lambda node: ranks[node.name]))


def _reordered(graph: Graph, wanted: Sequence[Node]) -> Graph:
    """A node that is not listed, as the profiler cannot name it, comes just before it is needed."""
    placed: dict[str, Node] = {}
    stack = [*reversed(graph.nodes), *reversed(wanted)]
    while stack:
        makers = (graph.producers.get(name) for name in stack[-1].reads)
        missing = [maker for maker in makers if maker and maker.name not in placed]
        if missing:
            stack += missing
        else:
            placed.setdefault(stack[-1].name, stack.pop())
    return with_aliases(replace(graph, nodes=tuple(placed.values())))


def with_costs(graph: Graph) -> Graph:
    """With FLOPs, and with all that runs before the turn counted as the forward pass."""
    turn = next(at for at, node in enumerate(graph.nodes) if node.op == YIELD)
    nodes = (
        replace(
            node,
            flops=_flops(graph, node),
            phase="forward" if at < turn and node.phase == "backward" else node.phase,
        )
        for at, node in enumerate(graph.nodes)
    )
    return replace(graph, nodes=tuple(nodes))


def held_at_turn(graph: Graph, defers: bool) -> int:
    """The bytes that wait for the backward pass.

    With `defers`, as under the memory-efficient order, whatever order the graph is in: that one
    runs only what the loss needs, and the shapes of it, before the turn.
    """
    early = {node.name for node in graph.nodes if node.phase == "forward"}
    early = graph.by_name.keys() - _backward_nodes(graph) if defers else early
    made = {name for node in early for name in graph.by_name[node].writes}
    late = (
        n for n in graph.nodes if n.name not in early and not (defers and n.op in ("Shape", "Size"))
    )
    read = {graph.bases[name] for node in late for name in node.reads if name in made}
    return sum(graph.values[name].nbytes or 0 for name in read & made)


def _flops(graph: Graph, node: Node) -> int:
    given = [graph.values[name].sizes or () for name in node.reads]
    made = [graph.values[name].sizes or () for name in node.writes]
    if not made or node.op in (*VIEWS, "Shape", "Size"):
        return 0
    if node.op in ("MatMul", "FusedMatMul", "Gemm", "FusedGemm") and given[0]:
        is_turned = node.attributes.get("transA") and len(given[0]) > 1
        return 2 * math.prod(made[0]) * given[0][-2 if is_turned else -1]
    if node.op in ("Conv", "FusedConv"):
        return 2 * math.prod(made[0]) * math.prod(given[1][1:])
    if node.op == "ConvGrad":
        return 2 * math.prod(given[0]) * math.prod(given[2][1:]) * min(len(made), 2)
    return max(map(math.prod, made if "Gather" in node.op else given + made))
