"""`session.blame()`: which stage, which pass and which line broke the model."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from gdebug.backend.capabilities import Unavailable, require
from gdebug.backend.optimized import PRECISION, PROVIDER, Optimized, StageInfo
from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation
from gdebug.execution.machine import NodeError
from gdebug.graph.model import Graph, Node
from gdebug.progress import report
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.compare import MOST_OF_IT, explain
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.culprits import CulpritSearch
from gdebug.verdicts.export.locating import locate
from gdebug.verdicts.float16.ranges import describe_ranges
from gdebug.verdicts.judgement import Judgement, describe_inputs, headline_of
from gdebug.verdicts.providers.fault import hiding_passes, is_providers, locate_fault
from gdebug.verdicts.repro.reduce import Reduction
from gdebug.verdicts.trials import FAILURES, Outcome, Symptom, Trials, repeated

_HARM = {
    "values": "wrong values",
    "shape": "a wrong shape",
    "dtype": "a wrong dtype",
    "nonfinite": "NaN or Inf",
    "load": "a model that fails to load",
    "run": "a model that fails to run",
    "crash": "a crash",
}
_LITTLE = 0.1
_FAILINGS = {
    "nonfinite": "differs from the CPU in NaN or Inf",
    "load": "cannot compile the model",
    "run": "fails",
    "crash": "crashes",
}


def blame(
    subject: Subject,
    criterion: Criterion,
    optimize: Callable[[], Optimized],
    search: Callable[[Trials, Outcome], Blame] | None = None,
) -> Blame:
    """`search` takes the place of the search of the passes."""
    search = search or _staged_fault
    reference = subject.exported.reference()
    trials = Trials(subject, criterion, optimize, reference)
    if trials.unoptimized.is_error:
        return _without_outputs(subject, _broken_already(trials, reference))
    report("Running the optimized model")
    outcome, judgement = trials.without(), trials.judgement
    if judgement is None:
        return _without_outputs(subject, search(trials, outcome))
    export = repeated(lambda: locate(subject, criterion, reference, judgement.export))
    if outcome.symptom != "none" and not _is_dwarfed(judgement):
        found = search(trials, outcome)
        if export and not export.ok:
            detail = f"{found.detail} Also: {export}"
            found = replace(found, detail=detail, unoptimized=not export.is_gradient)
    elif export and not export.ok:
        found = _wrong_export(trials, replace(judgement, export=export))
        if outcome.symptom != "none":
            also = f"Also, far less, {judgement.candidate} differs from it. {outcome.detail}"
            found = replace(found, detail=f"{found.detail} {also}")
    elif judgement.refusal:
        headline = f"PyTorch does not run these inputs: {judgement.refusal}"
        found = Blame("run", headline, unoptimized=True, stage="export")
    else:
        found = _without_fault(trials, judgement)
    return replace(
        found,
        detail=" ".join(filter(None, (found.detail, describe_ranges(judgement.overflows)))),
        headline=headline_of(
            found.headline, judgement.basis, judgement.warnings, judgement.skipped
        ),
        basis=judgement.basis,
        error=judgement.error,
        skipped=list(judgement.skipped),
        warnings=list(judgement.warnings),
    )


def harm_of(symptom: Symptom, judgement: Judgement | None = None) -> str:
    outputs = judgement.outputs.values() if judgement and symptom == "nonfinite" else ()
    wrong = [found for found in outputs if found.verdict == "nonfinite"]
    if wrong and not any(found.nan[1] or found.inf[1] for found in wrong):
        return "numbers where NaN or Inf is expected"
    return _HARM.get(symptom, "a fault")


def _is_dwarfed(judgement: Judgement) -> bool:
    """Whether what the stages add is little beside the error of the export."""
    export = judgement.export
    if judgement.fault != "values" or export is None or export.ok or export.is_gradient:
        return False
    wrong = (found for found in judgement.outputs.values() if found.verdict != "none")
    added = max((found.relative or math.inf for found in wrong), default=math.inf)
    return added < _LITTLE * (export.deviation.relative or 0.0)


def _without_outputs(subject: Subject, found: Blame) -> Blame:
    basis = f"It was run on {describe_inputs(subject.exported.inputs)}."
    warnings = list(filter(None, [subject.exported.outside]))
    headline = headline_of(found.headline, basis, warnings, ())
    return replace(found, headline=headline, basis=basis, warnings=warnings, skipped=[])


def _staged_fault(trials: Trials, outcome: Outcome) -> Blame:
    subject, overflow = trials.subject, trials.judgement and trials.judgement.overflow
    harm = harm_of(outcome.symptom, trials.judgement)
    if overflow and overflow.is_fault and not outcome.detail:
        harm = "wrong values on a real float16 device"
    found, fired = Blame(outcome.symptom, "", outcome.detail), None
    with suppress(*FAILURES):  # the search needs none of this; it only sharpens the answer
        if outcome.symptom != "crash":
            fired = repeated(lambda: trials.judge.optimized).fired
            found = repeated(lambda: _placed(trials, found))
    guilty: list[str] = []
    if not isinstance(subject.can.reduce, Unavailable) or not trials.judge.is_pair:
        found = replace(found, _reduction=lambda: Reduction(trials, outcome, guilty))

    if is_providers(trials, outcome):
        return _wrong_provider(trials, outcome, found, harm, fired)
    # A stage with a required pass stays on in the search, whose first trial is then the same.
    is_covered = all(any(p.required for p in stage.passes) for stage in trials.judge.stages)
    stage = None if is_covered and not trials.judge.is_lossy else _failing_stage(trials, outcome)
    if stage is None:
        guilty, enablers = _culprits(trials, trials.without, fired)
    if not guilty:
        stage = stage or _failing_stage(trials, None) or trials.judge.stages[-1]
        headline = f'The stage "{stage.name}" gives {harm}'
        headline += " even with all its passes off." if stage.passes else "."
        if stage.replaces_model:
            headline = f"The second model gives {harm}."
        return replace(found, headline=headline, stage=stage.name, trials=trials.count)
    return _charged(trials, found, harm, guilty, enablers)


def _culprits(
    trials: Trials, without: Callable[..., Outcome], fired: Collection[str] | None
) -> tuple[list[str], list[str]]:
    def tried(off: Collection[str], last: Collection[str] = ()) -> Outcome:
        report(f"Searching the passes: trial {trials.count + 1}")
        return without(off, last)

    subject = trials.subject
    on = [p for p in subject.passes if p.name not in subject.config.disabled and not p.required]
    return CulpritSearch(on, tried, fired).culprits() or ([], [])


def _charged(
    trials: Trials, found: Blame, harm: str, guilty: list[str], enablers: list[str]
) -> Blame:
    subject, avoid = trials.subject, trials.subject.can.workaround
    return replace(
        found,
        headline=f"{' and '.join(guilty)} {'cause' if len(guilty) > 1 else 'causes'} {harm}.",
        passes=guilty,
        enablers=enablers,
        workaround="" if isinstance(avoid, Unavailable) else avoid(subject.config, guilty),
        trials=trials.count,
        stage=next(info.stage for info in subject.passes if info.name in guilty),
    )


def _wrong_gradients(trials: Trials, found: Blame) -> Blame:
    def without(off: Collection[str], _last: Collection[str] = ()) -> Outcome:
        """A pass that is held back leaves no gradients to judge."""
        own = trials.without(off)
        return replace(own, symptom=own.gradients) if own.symptom == "none" else own

    guilty, enablers = _culprits(trials, without, trials.judge.optimized.fired)
    if guilty:
        return _charged(trials, found, "wrong gradients", guilty, enablers)
    stage = trials.judge.stages[-1].name
    headline = f'The stage "{stage}" gives wrong gradients.'
    return replace(found, headline=headline, stage=stage, trials=trials.count)


def _wrong_provider(
    trials: Trials, outcome: Outcome, found: Blame, harm: str, fired: Collection[str] | None
) -> Blame:
    subject, avoid = trials.subject, trials.subject.can.workaround
    fault, hiders = (
        locate_fault(trials, outcome, found.value, found.node),
        hiding_passes(trials, fired),
    )
    does = _FAILINGS.get(outcome.symptom, f"gives {harm}")
    is_avoidable = hiders and not isinstance(avoid, Unavailable)
    return replace(
        found,
        headline=f"The provider {subject.config.device} {does}{fault.place}.",
        detail=" ".join(filter(None, (outcome.detail, fault.detail))),
        enablers=hiders if len(hiders) == 1 else [],
        workaround=require(avoid)(subject.config, hiders) if is_avoidable else "",
        value=fault.value or found.value,
        node=fault.node or found.node,
        node_graph="exported" if fault.node else found.node_graph,
        partition=fault.partition,
        stage=PROVIDER,
        trials=trials.count,
    )


def _placed(trials: Trials, found: Blame) -> Blame:
    """With its value and node. What a converter made is told by the user's own node."""
    judge, exported = trials.judge, trials.exported
    graph = judge.optimized.graph
    if trials.judgement is None:
        is_running = found.symptom == "run"
        return replace(found, node=_failing_node(trials.subject, graph) if is_running else None)
    comparison = explain(judge, trials.judgement, trials.expected)
    value = comparison.first_bad
    made = (graph.by_name.get(row.node or "") for row in comparison.rows if row.name == value)
    node, own = next(made, None), exported.producers.get(value or "")
    if own and (node is None or judge.is_pair or judge.is_lossy):
        found = replace(found, value=value, node=own, node_graph="exported")
    else:
        found = replace(found, value=value, node=node)
    if trials.judgement.overflow and trials.judgement.overflow.is_fault:
        return found
    for suspect in comparison.suspects[:1]:
        alone = f'With only "{value}" lossy, the relative error is {suspect.effect:.3g}.'
        return replace(found, detail=f"{found.detail} {alone}")
    return found


def _failing_stage(trials: Trials, like: Outcome | None) -> StageInfo | None:
    """The first that fails with no pass on: in the same way as `like`, or in any."""
    stages, judgement = trials.judge.stages, trials.judgement
    lossy = trials.judge.lossy_stages
    if lossy and judgement and judgement.overflow and judgement.overflow.is_fault:
        return lossy[-1]

    def is_like(found: Outcome) -> bool:
        if like is None:
            return found.symptom != "none"
        if lossy and like.symptom == "values" and not found.is_error:
            # A pass that tips a lossy model over the limit is not the cause of its error.
            return found.symptom == "values" or found.error >= MOST_OF_IT * like.error
        return found.symptom == like.symptom

    def fails(count: int) -> bool:
        report(f"Running the stages without their passes: trial {trials.count + 1}")
        return is_like(trials.bare(names[:count]))

    if PRECISION in (names := [stage.name for stage in stages]):
        # The passes before it stay on: a quantizer finds no weight that they have not folded.
        at = names.index(PRECISION)
        is_hidden = trials.as_run().symptom == "none"  # it shows only in true float16
        if is_hidden or (
            is_like(trials.only(names[: at + 1])) and not is_like(trials.only(names[:at]))
        ):
            return stages[at]
    if not stages or not fails(len(stages)):
        return None
    return next(stage for count, stage in enumerate(stages, 1) if fails(count))


def _failing_node(subject: Subject, graph: Graph) -> Node | None:
    evaluation = Evaluation(graph, subject.executor(graph), graph.outputs)
    try:
        for name in graph.outputs:
            evaluation.take(name)
    except NodeError as error:
        return error.node
    except FAILURES:
        pass
    return None


def _broken_already(trials: Trials, reference: EagerRecord | Unavailable | None) -> Blame:
    outcome = trials.unoptimized
    verb = "crashes" if outcome.symptom == "crash" else f"fails to {outcome.symptom}"
    return Blame(
        outcome.symptom,
        f"The model already {verb} unoptimized, so no pass is at fault.",
        outcome.detail,
        node=_failing_node(trials.subject, trials.exported),
        unoptimized=True,
        _reduction=lambda: Reduction(trials, outcome, []),
        stage="export" if isinstance(reference, EagerRecord) else "model",
        node_graph="exported",
    )


def _wrong_export(trials: Trials, judgement: Judgement) -> Blame:
    check, graph = judgement.export, trials.exported
    assert check is not None
    if check.is_gradient:
        return _wrong_gradients(trials, Blame(judgement.symptom, "", str(check)))
    return Blame(
        judgement.symptom,
        "The model is already wrong unoptimized, so no pass is at fault.",
        str(check),
        node=None if check.lacking else graph.by_name.get(check.node or ""),
        _line=check.lacking or check.line,
        unoptimized=True,
        stage="export",
        node_graph="exported",
    )


def _without_fault(trials: Trials, judgement: Judgement) -> Blame:
    headline = f"{judgement.candidate.capitalize()} agrees on these inputs."
    if judgement.is_empty:
        headline = "No number of the outputs could be compared, so no pass is blamed."
    elif judgement.vacuous:
        headline = f"Not checked: {judgement.vacuous}"
    bad = [name for name, found in judgement.outputs.items() if found.nan[0] or found.inf[0]]
    detail = bad and (
        f'But the output "{bad[0]}" already has NaN or Inf unoptimized. '
        "run().break_on(nonfinite=True).resume() finds where that begins."
    )
    return Blame("none", headline, detail or "", unoptimized=bool(bad), trials=trials.count)
