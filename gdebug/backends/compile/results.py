"""What the worker compiled, as the engine takes it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from gdebug.backend.optimized import Optimized
from gdebug.backends.compile.messages import Asked, Compiled, Level, Switch
from gdebug.graph.model import Graph, Provenance

_INNER = ("pattern", "fusion")
_MAKERS = ("lowering", "pattern", "fusion")
"""Of the switches that touched a kernel's nodes, the latest of these is said to have made it."""


@dataclass(frozen=True)
class Address:
    """The `program` of a graph: how to ask the worker for it."""

    asked: Asked
    level: Level


def optimized_from(compiled: Compiled, address: Address, listed: Collection[str]) -> Optimized:
    provenance = Provenance()
    fired = {n: it for n, it in compiled.switches.items() if it.effect and n in listed}

    def linked(level: Level) -> Graph:
        graph = compiled.graphs[level]
        nodes = tuple(replace(node, provenance=provenance) for node in graph.nodes)
        program = replace(address, level=level)
        return replace(graph, nodes=nodes if level == "kernels" else graph.nodes, program=program)

    graph, by = linked("kernels"), _by_node(fired)
    makers = {}
    for node in graph.nodes:
        found = [by[origin] for origin in node.origins if origin in by]
        if found := [it for it in found if node.code or it[0] == _MAKERS.index("pattern")]:
            makers[node.name] = max(found, key=lambda it: it[0])[1]
    return Optimized(
        graph,
        provenance,
        compiled.fingerprint,
        fired=tuple(name for name, switch in fired.items() if switch.kind not in _INNER),
        effects={name: switch.effect for name, switch in fired.items() if switch.effect},
        makers=makers,
        rules=tuple(name for name, switch in fired.items() if switch.kind in _INNER),
        earlier={"aten": linked("aten"), "post_grad": linked("post_grad")},
    )


def _by_node(fired: Mapping[str, Switch]) -> dict[str, tuple[int, str]]:
    """exported node → the rank and the name of its maker"""
    ranked = sorted((_MAKERS.index(s.kind), n) for n, s in fired.items() if s.kind in _MAKERS)
    return {node: it for it in ranked for place in fired[it[1]].places for node in place}
