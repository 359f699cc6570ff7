"""`compare()` for a compiler: no row may agree with what is itself wrong or unchecked."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from gdebug.backend.capabilities import require
from gdebug.backend.optimized import Optimized
from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.graph.dependence import descendants
from gdebug.tensors.deviation import Deviation
from gdebug.verdicts.compare import compare
from gdebug.verdicts.comparison import ComparedValue, Comparison
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.scoring import deviations


def compare_compiled(
    subject: Subject, criterion: Criterion, optimize: Callable[[], Optimized]
) -> Comparison:
    found = compare(subject, criterion, optimize)
    if found.export and not found.export.ok:
        return _held_to_eager(subject, found)
    if found.first_bad:
        found = _behind_draws(subject, criterion, found)
    elif found.judgement and found.judgement.vacuous:
        return replace(found, rows=tuple(row.incomparable() for row in found.rows))
    assert found.judgement
    return _with_rows(found, found.judgement.outputs)


def _with_rows(found: Comparison, results: Mapping[str, Deviation]) -> Comparison:
    """For results that are no value of a graph, such as a written argument or a lost gradient."""
    known = {row.name for row in found.rows}
    more = (
        ComparedValue(
            **vars(own),
            name=name,
            node=None,
            scope="",
            status="agrees" if own.verdict == "none" else "wrong",
        )
        for name, own in results.items()
        if name not in known
    )
    return replace(found, rows=(*found.rows, *more))


def _behind_draws(subject: Subject, criterion: Criterion, found: Comparison) -> Comparison:
    """The first wrong value may be one that only the graph with eager mode's draws can show."""
    config = require(subject.can.compiler).with_eager_draws(subject.config)
    if config == subject.config:
        return found
    alike = Subject(subject.backend, config)
    other = compare(alike, criterion, lambda: alike.backend.optimize(config))
    nodes = {row.name: row.node for row in found.rows}
    rows = tuple(replace(row, node=nodes.get(row.name)) for row in other.rows)
    return replace(found, rows=rows, first_bad=other.first_bad) if other.first_bad else found


def _held_to_eager(subject: Subject, found: Comparison) -> Comparison:
    """Dynamo's graph is wrong. The outputs are held to eager mode's, and the values behind the
    fault are not comparable."""
    graph, record = subject.exported.graph, subject.exported.reference()
    assert found.export and found.judgement and isinstance(record, EagerRecord)
    allowed = found.judgement.tolerances
    eager = {n: data for n, data in {**record.outputs, **record.writes}.items() if n in allowed}
    outputs = deviations(eager, subject.outputs(), allowed)
    outputs.setdefault(found.export.output, found.export.deviation)
    wrong = graph.node(found.export.node).writes if found.export.node else graph.values
    behind = descendants(graph, wrong)

    def held(row: ComparedValue) -> ComparedValue:
        if (own := outputs.get(row.name)) and own.verdict != "none":
            return replace(row, **vars(own), status="wrong")
        return row.incomparable() if row.ok and not own and row.name in behind else row

    return _with_rows(replace(found, rows=tuple(map(held, found.rows))), outputs)
