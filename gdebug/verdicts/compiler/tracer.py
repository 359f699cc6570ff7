"""Blame for a fault of the tracer's, which all the graphs share."""

from dataclasses import replace
from functools import partial

from gdebug.backend.capabilities import require
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import ancestors
from gdebug.graph.model import Graph, Node
from gdebug.graph.tracing import GRADIENT
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.blaming import harm_of
from gdebug.verdicts.compiler.reproduction import CompiledRepro
from gdebug.verdicts.criterion import Criterion


def blame_tracer(subject: Subject, criterion: Criterion, found: Blame) -> Blame:
    harm = "another result" if found.symptom == "dtype" else harm_of(found.symptom)
    finding = f"Dynamo's graph already gives {harm}. Inductor is not at fault."
    node, detail = found.node, found.detail
    if misread := require(subject.can.compiler).misread(subject.config):
        node = Node(f"line {misread[0].line}", "Python", (), (), source=misread[0])
        detail = f"{misread[1]} {detail}"
    part = "that line" if node and node.source else "the part that is wrong"
    return replace(
        found,
        stage="dynamo",
        headline=found.headline.replace(found.finding, finding, 1),
        node=node,
        detail=detail,
        workaround=f"# Move {part} into a function under @torch.compiler.disable.\n"
        "# If a size is symbolic there, dynamic=False may do too.",
        _reduction=partial(CompiledRepro, subject, criterion, detail, node, is_tracers=True),
    )


def node_near(graph: Graph, output: str) -> Node | None:
    """The nearest node with a line that leads to an output or, for a gradient that the graph does
    not give, the first that reads its tensor."""
    if output.startswith(GRADIENT):
        readers = graph.consumers.get(output.removeprefix(GRADIENT), ())
        return next((node for node in readers if node.source), None)
    return next((node for node in ancestors(graph, [output]) if node.source), None)
