"""`session.compare()`: the judge's verdict, and the values that lead to it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from gdebug.backend.capabilities import Unavailable, require
from gdebug.backend.optimized import Optimized
from gdebug.backend.subject import Subject
from gdebug.errors import RunError
from gdebug.execution.machine import NodeError
from gdebug.graph.dependence import descendants, random_values
from gdebug.graph.model import Graph
from gdebug.progress import report
from gdebug.verdicts.comparison import ComparedValue, Comparison, Status, Suspect
from gdebug.verdicts.criterion import Criterion, Outputs
from gdebug.verdicts.export.locating import locate
from gdebug.verdicts.float16.overflow import stepped_outputs
from gdebug.verdicts.judge import Judge
from gdebug.verdicts.judgement import Judgement
from gdebug.verdicts.stepwise.effects import effects
from gdebug.verdicts.stepwise.walk import Walk

MOST_OF_IT = 2 / 3
"""A lossy stage that has this share of the error by itself is its cause."""


def compare(
    subject: Subject, criterion: Criterion, optimize: Callable[[], Optimized]
) -> Comparison:
    judge, exported = Judge(subject, criterion, optimize), subject.exported
    try:
        judge.walk(exported.inputs)  # first, since a node that fails is then named
    except NodeError as error:
        if isinstance(subject.can.compiler, Unavailable):
            raise
        return _by_whole_runs(judge, error)
    report("Running the whole model")
    unoptimized = subject.outputs(optimize=False)
    reference = exported.reference()
    judgement = judge.verdict(exported.inputs, unoptimized, subject.outputs(), reference)
    export = locate(subject, criterion, reference, judgement.export)
    return explain(judge, replace(judgement, export=export), unoptimized)


def _by_whole_runs(judge: Judge, error: NodeError) -> Comparison:
    """Python between two compiled graphs can need autograd, which a stepped run lacks."""
    subject, exported = judge.subject, judge.subject.exported
    try:
        runs = subject.outputs(optimize=False), subject.outputs()
    except RunError:
        raise error from None
    found = judge.verdict(exported.inputs, *runs, exported.reference())
    unstepped = f"The model cannot be stepped, so only its outputs were compared. {error}"
    found = replace(found, skipped=(*found.skipped, unstepped))
    first_bad = None if found.fault == "none" else found.worst_output
    return Comparison((), first_bad, found.export, dict(found.tolerances), found)


def explain(judge: Judge, judgement: Judgement, unoptimized: Outputs) -> Comparison:
    """No row is wrong unless the verdict is."""
    subject, limit = judge.subject, judgement.limit
    walk = judge.walk(subject.exported.inputs)
    left, right = walk.left.graph, walk.right.graph
    rows, local = dict(walk.rows), None
    if judge.is_lossy or judge.is_pair:  # a node's own share shows only when its inputs are right
        local = _local_walk(judge, right)
        rows = {name: replace(row, added=local.rows[name].added) for name, row in rows.items()}
    if limit is not None and not judge.criterion.is_elementwise:
        rows = {name: _held_to(limit, row) for name, row in rows.items()}
    overflow = judgement.overflow
    overflowing = overflow.value if overflow and overflow.is_fault else None
    if overflow and overflow.value and not overflow.is_fault:
        behind = descendants(left, [overflow.value])
        rows = {n: row.incomparable() if row.name in behind else row for n, row in rows.items()}
    for name in () if overflow and overflow.is_fault else right.outputs:
        if name in rows and (found := judgement.outputs.get(rows[name].name)):
            status: Status = "aligned" if rows[name].status == "aligned" else "agrees"
            rows[name] = replace(rows[name], **vars(found), status=status)
    first_bad = None
    suspects: tuple[Suspect, ...] = ()
    if judgement.fault != "none":
        wrong = _leading_to_wrong_outputs(right, rows)
        if local and limit is not None and judgement.fault in ("values", "nonfinite"):
            suspects = _suspects(judge, judgement, local, unoptimized)
        cause = overflowing or next((suspect.value for suspect in suspects), None)
        first_bad = cause or _first(walk, rows, wrong) or judgement.worst_output
        if cause:
            behind = descendants(left, [first_bad])
            differing = (n for n, row in rows.items() if row.verdict != "none")
            wrong = {n for n in differing if rows[n].name in behind or n in right.output_set}
        wrong |= {name for name, row in rows.items() if row.name == first_bad}
        rows = {n: replace(row, status="wrong") if n in wrong else row for n, row in rows.items()}
        for name, row in rows.items():  # its figure leaves NaN and Inf out
            if row.name == first_bad and row.verdict == "nonfinite":
                rows[name] = replace(row, added=math.inf)
    tolerances = {name: walk.allowed[name] for name in walk.output_rows()}
    return Comparison(
        tuple(rows.values()), first_bad, judgement.export, tolerances, judgement, suspects
    )


def _local_walk(judge: Judge, graph: Graph) -> Walk:
    inputs = judge.subject.exported.inputs
    return Walk(judge.subject, graph, inputs, judge.criterion, True, is_local=True).run()


def _held_to(limit: float, row: ComparedValue) -> ComparedValue:
    if row.status not in ("agrees", "no effect") or row.verdict not in ("none", "values"):
        return row
    if (row.relative or 0.0) > limit:
        return replace(row, verdict="values", status="no effect")
    return replace(row, verdict="none", wrong=0, status="agrees")


def _suspects(
    judge: Judge, judgement: Judgement, local: Walk, unoptimized: Outputs
) -> tuple[Suspect, ...]:
    """The most harmful first. A runtime fuses a quantized graph until it shares few values with
    the exported one, so the lossy stage's own graph is searched where it has the error."""
    subject, measure = judge.subject, judge.scoring.relative
    left, right = local.left.graph, local.right.graph
    if not judge.is_lossy or random_values(left) or random_values(right):
        return ()
    if (own := judge.graph_after(judge.lossy_stages[-1].name)) is not right:
        stepped = stepped_outputs(own, require(subject.can.step)(own, subject.exported.inputs))
        is_overflow = judgement.overflow and judgement.overflow.is_fault
        if is_overflow or measure(unoptimized, stepped) >= MOST_OF_IT * judgement.relative:
            local = _local_walk(judge, own)
    rows = {row.name: row for row in local.rows.values()}
    found = [
        Suspect(name, left.producers[name].name, rows[name].layer, effect)
        for name, effect in effects(local, measure).items()
        if effect > 0
    ]

    def harm(suspect: Suspect) -> float:
        """All that read an overflow have its effect too, so among those the earliest leads."""
        is_beyond = suspect.effect > (judgement.limit or 0)
        overflows = is_beyond and rows[suspect.value].verdict == "nonfinite"
        return float("inf") if overflows else suspect.effect

    return tuple(sorted(found, key=harm, reverse=True))


def _leading_to_wrong_outputs(graph: Graph, rows: Mapping[str, ComparedValue]) -> set[str]:
    """A name can change its meaning in a correct graph, so a value that differs need not be
    the fault."""
    stack, seen, wrong = list(graph.outputs), set(), set()
    while stack:
        name = stack.pop()
        row = rows.get(name)
        row = None if row and row.status == "not comparable" else row
        if name in seen or (row is not None and row.verdict == "none"):
            continue
        seen.add(name)
        relaid = row is not None and row.node is None and row.verdict in ("shape", "dtype")
        if row is not None and (name in graph.output_set or not relaid):
            wrong.add(name)
        stack += graph.producers[name].reads if name in graph.producers else ()
    return wrong


def first_wrong(walk: Walk, graph: Graph) -> str | None:
    """The first exported value that differs and leads to an output of `graph` that does."""
    return _first(walk, walk.rows, _leading_to_wrong_outputs(graph, walk.rows))


def _first(walk: Walk, rows: Mapping[str, ComparedValue], wrong: set[str]) -> str | None:
    order = {name: at for at, name in enumerate(walk.left.graph.producers)}
    # A float32 stand-in for a float16 value is not a value that both graphs have.
    shared = [
        row.name
        for name, row in rows.items()
        if name in wrong and (walk.any_float or name == row.name or row.expected == row.actual)
    ]
    return min(shared, key=lambda name: order.get(name, -1), default=None)
