"""`session.blame()`: which pass broke the model."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.optimized import Optimized
from gdebug.backend.subject import Subject
from gdebug.errors import UsageError
from gdebug.execution.evaluation import Evaluation
from gdebug.execution.machine import NodeError
from gdebug.graph.model import LIVE_ONLY, Graph, Node, Source
from gdebug.progress import report
from gdebug.tables import Result, Table
from gdebug.tensors.summary import count_nonfinite
from gdebug.verdicts.compare import compare
from gdebug.verdicts.culprits import CulpritSearch
from gdebug.verdicts.eager import check_export
from gdebug.verdicts.reduce import Reduction, Repro
from gdebug.verdicts.tolerances import Overrides
from gdebug.verdicts.trials import FAILURES, Outcome, Symptom, Trials

_HARM = {
    "values": "wrong values",
    "shape": "a wrong shape",
    "dtype": "a wrong dtype",
    "nonfinite": "NaN or Inf",
    "load": "a model that fails to load",
    "run": "a model that fails to run",
    "crash": "a crash",
}


@dataclass(frozen=True, repr=False)
class Blame(Result):
    """What is wrong, and which passes are at fault."""

    symptom: Symptom
    headline: str
    detail: str = ""
    passes: list[str] = field(default_factory=list)
    """A minimal set whose disabling was run and cures it. Empty if no pass is at fault."""
    enablers: list[str] = field(default_factory=list)
    """Passes that only set the fault up. Disabling one hides it."""
    value: str | None = None
    """The first wrong value that both graphs have."""
    node: Node | None = None
    """The node that gives that value, or that fails."""
    workaround: str = ""
    """Code that avoids the fault without gdebug."""
    unoptimized: bool = False
    """The fault is there with no optimization at all."""
    trials: int = 0
    _reduction: Callable[[], Reduction] | None = field(default=None, metadata=LIVE_ONLY)

    @property
    def source(self) -> Source | None:
        """The line of your code that the node came from."""
        return self.node.source if self.node else None

    def _findings(self) -> list[str]:
        names = " and ".join(self.passes)
        hiders = " or ".join(self.enablers)
        return [
            self.headline,
            names and f"With {names} off, the model was run again and agrees.",
            hiders and f"Switching {hiders} off hides the fault too, but that only sets it up.",
        ]

    def save_repro(self, folder: str | os.PathLike[str]) -> Repro:
        """Write the few nodes that still fail, their inputs, a script and a report to a folder."""
        if self._reduction is None:
            raise UsageError(
                f"There is no optimizer or runtime fault to reproduce. {self.headline}"
            )
        return self._reduction().save(Path(folder).expanduser(), self.value, self._findings())

    def table(self) -> Table:
        headline, *findings = self._findings()
        notes = [
            self.detail,
            self.value and f'The first wrong value is "{self.value}".',
            self.node and f'The node is {self.node.op} "{self.node.name}".',
            self.source and f"  at {self.source}: {self.source.code}",
            *findings,
            self.workaround and f"To avoid it:\n\n{self.workaround}",
        ]
        return Table(headline, notes=[note for note in notes if note])

    def to_dict(self) -> dict[str, Any]:
        names = ("symptom", "headline", "detail", "passes", "enablers", "value", "workaround")
        return {name: getattr(self, name) for name in (*names, "unoptimized", "trials")} | {
            "node": self.node and self.node.name,
            "source": self.source and self.source.to_dict(),
            "reproducible": self._reduction is not None,
        }


def blame(subject: Subject, overrides: Overrides, optimize: Callable[[], Optimized]) -> Blame:
    trials, config = Trials(subject, overrides), subject.config
    is_second = any(stage.replaces_model for stage in subject.stages)
    if trials.unoptimized.is_error:
        return _broken_already(trials)
    report("Running the optimized model")
    outcome, value, node, fired = trials.without(), None, None, None
    try:
        if outcome.symptom not in ("none", "crash"):
            result = optimize()
            fired = result.fired
            if outcome.symptom == "run":
                node = _failing_node(subject, result.graph)
            elif not outcome.is_error:
                comparison = compare(subject, result.graph, overrides, trials.actual)
                value = comparison.first_bad
                node = next(
                    (
                        result.graph.by_name.get(r.node or "")
                        for r in comparison.rows
                        if r.name == value
                    ),
                    None,
                )
                node = node or trials.exported.producers.get(value or "")
                outcome = trials.judged_by(comparison.tolerances)
    except FAILURES:  # the search needs none of this; it only sharpens the answer
        pass
    if outcome.symptom == "none":
        return _without_fault(trials, is_second)
    found = Blame(outcome.symptom, "", outcome.detail, value=value, node=node)
    harm = _HARM[outcome.symptom]
    if is_second:
        return replace(found, headline=f"The second model gives {harm}.")

    def without(off: Collection[str], last: Collection[str] = ()) -> Outcome:
        report(f"Searching the passes: trial {trials.count + 1}")
        return trials.without(off, last)

    passes = [p for p in subject.passes if p.name not in config.disabled and not p.required]
    guilty, enablers = CulpritSearch(passes, without, fired).culprits() or ([], [])
    avoid = subject.can.workaround
    return replace(
        found,
        headline=f"{' and '.join(guilty)} {'cause' if len(guilty) > 1 else 'causes'} {harm}."
        if guilty
        else f"Optimization gives {harm} even with every pass off. Try a lower level.",
        passes=guilty,
        enablers=enablers,
        workaround="" if isinstance(avoid, Unavailable) else avoid(config, guilty),
        trials=trials.count,
        _reduction=lambda: Reduction(trials, outcome, guilty),
    )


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


def _broken_already(trials: Trials) -> Blame:
    outcome = trials.unoptimized
    verb = "crashes" if outcome.symptom == "crash" else f"fails to {outcome.symptom}"
    return Blame(
        outcome.symptom,
        f"The model already {verb} unoptimized, so no pass is at fault.",
        outcome.detail,
        node=_failing_node(trials.subject, trials.exported),
        unoptimized=True,
        _reduction=lambda: Reduction(trials, outcome, []),
    )


def _without_fault(trials: Trials, is_second: bool) -> Blame:
    exported, check = (
        trials.exported,
        check_export(trials.subject, trials.overrides, trials.expected),
    )
    if check and not check.ok:
        headline = "The model is already wrong unoptimized, so no pass is at fault."
        inside = (n for n in reversed(exported.nodes) if ".".join(n.scope) == check.module)
        return Blame(
            check.deviation.verdict, headline, str(check), node=next(inside, None), unoptimized=True
        )
    headline = f"The {'second' if is_second else 'optimized'} model agrees on these inputs."
    bad = [name for name, data in trials.expected.items() if any(count_nonfinite(data))]
    detail = bad and (
        f'But the output "{bad[0]}" already has NaN or Inf unoptimized. '
        "run().break_on(nonfinite=True).resume() finds where that begins."
    )
    return Blame("none", headline, detail or "", unoptimized=bool(bad), trials=trials.count)
