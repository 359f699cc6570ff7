"""Blame for a compiler: first the stage, on the framework's own kernels, and then the culprit.

Many switches cure a fault by changing what later stages are given. So a stage's passes are
suspected only if the graph that it hands on is wrong, and then the first that makes it so.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from gdebug.backend.capabilities import Rung, require
from gdebug.backend.optimized import Optimized
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import ancestors
from gdebug.graph.model import Node
from gdebug.progress import report
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.blaming import blame, harm_of
from gdebug.verdicts.compare import first_wrong
from gdebug.verdicts.compiler.reproduction import CompiledRepro
from gdebug.verdicts.compiler.rounding import Rounding
from gdebug.verdicts.compiler.tracer import blame_tracer, node_near
from gdebug.verdicts.criterion import Criterion, Outputs
from gdebug.verdicts.culprits import CulpritSearch
from gdebug.verdicts.stepwise.walk import Walk
from gdebug.verdicts.trials import FAILURES, Outcome, Trials


def blame_compiler(
    subject: Subject, criterion: Criterion, optimize: Callable[[], Optimized]
) -> Blame:
    found = blame(subject, criterion, optimize, lambda *known: _Ladder(*known).climb())
    if found.stage == "export":
        return blame_tracer(subject, criterion, found)
    is_off = found.symptom == "none" and (found.error or 0) > 0  # NaN if nothing was compared
    if is_off and not any("float64" in warning for warning in found.warnings):
        with suppress(*FAILURES):
            rounding = _rounding(subject, subject.outputs(optimize=False))
            figures = rounding.figures(rounding.furthest())
            detail = f"What differs is within the tolerance for rounding. {figures} {found.detail}"
            return replace(found, detail=detail.strip())
    return found


def _rounding(subject: Subject, expected: Outputs) -> Rounding:
    return Rounding(subject, subject.exported.inputs, expected, subject.outputs())


@dataclass(frozen=True)
class _Suspect:
    name: str
    rung: Rung


class _Ladder:
    def __init__(self, trials: Trials, outcome: Outcome) -> None:
        self._trials, self._outcome, self._subject = trials, outcome, trials.subject
        self._can = require(self._subject.can.compiler)
        self._places = self._can.places(self._subject.config)
        self._right: set[str] = set()
        """The exported values that were seen to agree."""
        off = self._subject.config.disabled
        self._passes = {info.name: info for info in self._subject.passes if info.name not in off}

    def _at(self, rung: Rung | None, off: Collection[str]) -> Outcome:
        report(
            f"Searching {rung.stage if rung else 'the switches'}: trial {self._trials.count + 1}"
        )
        return self._trials.cut_short(off, rung.stages if rung else None)

    def _fails(self, rung: Rung | None, off: Collection[str]) -> bool:
        return self._at(rung, off).symptom != "none"

    def _search(self, rung: Rung, names: Sequence[str], off: Sequence[str]) -> list[str]:
        """Empty if switching them all off does not cure the rung."""
        units = [self._passes[name] for name in names if name in self._passes and name not in off]
        if not units or self._fails(rung, [*off, *(info.name for info in units)]):
            return []
        acting = [name for name, places in self._places.items() if places]
        units = [replace(info, inside=None) for info in units]
        search = CulpritSearch(units, lambda more, _last: self._at(rung, [*off, *more]), acting)
        return search.guilty(units)

    def climb(self) -> Blame:
        if known := self._only_rounding() or self._only_the_plan():
            return known
        found: list[_Suspect] = []
        for rung in self._can.rungs(self._subject.config):
            off = [suspect.name for suspect in found]
            if (outcome := self._at(rung, off)).symptom == "none":
                continue
            guilty = self._search(rung, rung.suspects, off)
            is_real = not outcome.is_error or outcome.symptom == self._outcome.symptom == "load"
            if guilty and not self._fails(None, [*off, *guilty]):
                return self._verdict([*found, *(_Suspect(name, rung) for name in guilty)])
            if is_real and rung.stages and not guilty:
                return self._stage_alone(rung)
            found += [_Suspect(name, rung) for name in guilty if is_real]  # another lies behind
        return self._stage_alone(None)

    def _only_rounding(self) -> Blame | None:
        """The judge excuses rounding by itself, but not from bounds that the user gave."""
        trials, judgement = self._trials, self._trials.judgement
        if judgement is None or trials.criterion.is_default:
            return None
        rounding = _rounding(self._subject, trials.expected)
        wrong = [name for name, each in judgement.outputs.items() if each.verdict != "none"]
        if self._outcome.symptom not in ("values", "nonfinite") or not all(
            rounding.explains(name, judgement.tolerances[name]) for name in wrong
        ):
            return None
        detail = f"{self._outcome.detail} {rounding.figures(judgement.worst_output)}"
        headline = "The outputs are outside your bounds, but the difference is rounding."
        return Blame(self._outcome.symptom, headline, detail, trials=trials.count)

    def _only_the_plan(self) -> Blame | None:
        config, backend = self._subject.config, self._subject.backend
        if not config.recompute:
            return None
        plain = Subject(backend, replace(config, recompute=frozenset()))
        optimize, reference = partial(backend.optimize, plain.config), plain.exported.reference()
        if Trials(plain, self._trials.criterion, optimize, reference).without().symptom != "none":
            return None
        return Blame(
            self._outcome.symptom,
            f"The partitioner's budget causes {self._harm}. With the default, the step agrees.",
            self._outcome.detail,
            workaround="torch._functorch.config.activation_memory_budget = 1.0",
            trials=self._trials.count + 1,
            stage="partitioner",
        )

    def _blame(self, headline: str, stage: str, node: Node | None, value: str | None) -> Blame:
        trials, details = self._trials, [self._outcome.detail]
        if trials.judgement and self._outcome.symptom == "values":
            with suppress(*FAILURES):
                rounding = _rounding(self._subject, trials.expected)
                details.append(rounding.figures(trials.judgement.worst_output))
        return Blame(
            self._outcome.symptom,
            headline,
            " ".join(details),
            value=value,
            node=node,
            trials=trials.count,
            _reduction=partial(
                CompiledRepro, self._subject, trials.criterion, self._outcome.detail, node
            ),
            stage=stage,
            node_graph="exported",
        )

    @property
    def _harm(self) -> str:
        return harm_of(self._outcome.symptom, self._trials.judgement)

    def _stage_alone(self, rung: Rung | None) -> Blame:
        stage = rung.stage if rung else "lowering" if self._outcome.symptom == "load" else "codegen"
        value = self._first_wrong(rung.graph if rung else "optimized")
        headline = f'The stage "{stage}" gives {self._harm}, and no switch cures it.'
        if rung is None:
            headline = (
                f"Inductor gives {self._harm} from a graph that is right on "
                "ATen's kernels, and no switch cures it."
            )
        graph, judgement = self._trials.exported, self._trials.judgement
        node = graph.producers.get(value or "")
        if judgement and not (node and node.source):
            node = node_near(graph, judgement.worst_output) or node
        return self._blame(headline, stage, node, value)

    def _verdict(self, suspects: list[_Suspect]) -> Blame:
        for suspect in suspects[:-1]:
            if not self._fails(None, [other.name for other in suspects if other is not suspect]):
                suspects = [other for other in suspects if other is not suspect]
        names, first = [suspect.name for suspect in suspects], suspects[0]
        places, value = list(self._places.get(first.name, ())), None
        if len(self._lines([name for place in places for name in place])) > 1:
            for op in self._search(first.rung, first.rung.narrowing, names[1:])[:1]:
                places = list(self._places.get(op) or places)
            value = self._first_wrong(first.rung.graph)
        verb = "cause" if len(names) > 1 else "causes"
        stage = self._passes[first.name].stage
        headline = f'{" and ".join(names)} {verb} {self._harm}, in the stage "{stage}".'
        found = self._blame(headline, stage, self._nearest(places, value), value)
        with suppress(*FAILURES):
            if effect := self._trials.judge.optimized.effects.get(first.name):
                did = "; ".join(filter(None, dict.fromkeys([effect.note, str(effect)])))
                found = replace(found, detail=f"{found.detail} {first.name}: {did}.")
        workaround = require(self._subject.can.workaround)(self._subject.config, names)
        return replace(found, passes=names, workaround=workaround)

    def _lines(self, names: Sequence[str]) -> Counter[object]:
        nodes = self._trials.exported.by_name
        return Counter(str(source) for name in names if (source := nodes[name].source))

    def _first_wrong(self, graph: str) -> str | None:
        """The earliest exported value that a graph has, and has wrong."""
        with suppress(*FAILURES):
            optimized, subject = self._trials.judge.optimized, self._subject
            if (alike := self._can.with_eager_draws(subject.config)) != subject.config:
                subject, optimized = (
                    Subject(subject.backend, alike),
                    subject.backend.optimize(alike),
                )
            right = optimized.earlier.get(graph, optimized.graph)
            walk = Walk(
                subject, right, subject.exported.inputs, self._trials.criterion, False
            ).run()
            self._right = {row.name for row in walk.rows.values() if row.status == "agrees"}
            differing = (row.name for row in walk.rows.values() if row.verdict != "none")
            return first_wrong(walk, right) or next(differing, None)
        return None

    def _nearest(self, places: Sequence[Sequence[str]], value: str | None) -> Node | None:
        """In the first place between the values that agree and the wrong one, a node of the line
        that it has most of."""
        graph, suspects = self._trials.exported, set[str]()
        queue = [value or ""]
        for name in queue:
            if (node := graph.producers.get(name)) and node.name not in suspects:
                suspects.add(node.name)
                queue += [read for read in node.reads if read not in self._right]
        order = {node.name: at for at, node in enumerate(graph.nodes)}
        inside = [place for place in places if not suspects.isdisjoint(place)]
        behind = (node.name for node in ancestors(graph, [value or ""]))
        nearest = (place for name in behind for place in places if name in place)
        first = min(inside, key=lambda place: min(map(order.__getitem__, place)), default=None)
        place = first or next(nearest, None) or next(iter(places), ())
        line = next((line for line, _ in self._lines(place).most_common(1)), "None")
        own = [node for node in map(graph.node, place) if str(node.source) == line]
        return next((node for node in own if node.name in suspects), own[0] if own else None)
