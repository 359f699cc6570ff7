"""Graph breaks and guards, as the page reads them."""

from gdebug.graph.model import Graph
from gdebug.graph.tracing import BREAK
from gdebug.ui.documents.graph import frames_of
from gdebug.ui.protocol.tracing import BreakDoc, GuardDoc, TracingDoc

_MOST_DETAILS = 50


def tracing_document(graph: Graph) -> TracingDoc | None:
    if graph.tracing is None:
        return None
    nodes = {node.source: node.name for node in graph.nodes if node.op == BREAK}
    breaks = [
        BreakDoc(
            reason=found.reason,
            hints=list(found.hints),
            skipsFrame=found.skips_frame,
            source=frames_of(found.source)[0] if found.source else None,
            node=nodes.get(found.source),
        )
        for found in graph.tracing.breaks
    ]
    guards = [
        GuardDoc(
            kind=group.kind,
            text=group.text,
            count=group.count,
            source=frames_of(group.source)[0] if group.source else None,
            details=list(group.details[:_MOST_DETAILS]),
        )
        for group in graph.tracing.guards
    ]
    return {"breaks": breaks, "guards": guards}
