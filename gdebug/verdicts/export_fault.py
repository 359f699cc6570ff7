"""The place at which an export first differs from eager mode."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.reference import CallResult, EagerRecord
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.graph.dependence import random_values
from gdebug.graph.model import Graph, Node
from gdebug.progress import report
from gdebug.tensors.deviation import Tolerance, deviation
from gdebug.tensors.sketch import sketch
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.eager import ExportCheck
from gdebug.verdicts.tolerances import OutputTolerances

_NEGLIGIBLE = 1e-3
"""Of the outputs' error: a value that is off by less is not its cause."""


def locate(
    subject: Subject,
    criterion: Criterion,
    record: EagerRecord | Unavailable | None,
    check: ExportCheck | None,
) -> ExportCheck | None:
    """A failed check, with its op where single calls can be traced, and else with its module."""
    graph = subject.exported.graph
    if check is None or check.ok or check.is_gradient or not isinstance(record, EagerRecord):
        return check
    if record.form and check.output not in {**record.outputs, **record.writes}:
        return check  # it is no number that differs
    if graph.training:  # eager mode shows nothing between the loss and the gradients
        return check
    report("Looking for the place at which the export differs")
    values = dict.fromkeys(graph.values.keys() - random_values(graph))

    def tolerances(by: Criterion) -> Mapping[str, Tolerance]:
        allowed = OutputTolerances(graph, by, subject.exported.tf32())
        return allowed.of(values, any_float=False, tf32=record.tf32)

    if calls := record.calls():
        least = _NEGLIGIBLE * min(check.deviation.relative or 1.0, 1.0)
        bounds = {name: max(own.rtol, least) for name, own in tolerances(Criterion()).items()}
        if found := _Calls(subject, calls, bounds).first_fault(check):
            return found
    module = _first_module(subject, record, tolerances(criterion))
    inside = (node.name for node in reversed(graph.nodes) if ".".join(node.scope) == module)
    return replace(check, module=module, node=next(inside, None))


def _is_from(node: Node, call: CallResult) -> bool:
    return node.source is None or (node.source.file, node.source.line) in call.lines


def _at(check: ExportCheck, node: Node, call: str | None) -> ExportCheck:
    return replace(check, module=".".join(node.scope), node=node.name, call=call)


class _Calls:
    """Each eager result against the graph's values of the same module, dtype and shape."""

    def __init__(
        self, subject: Subject, calls: Sequence[CallResult], bounds: Mapping[str, float]
    ) -> None:
        self._graph: Graph = subject.exported.graph
        self._calls = calls
        self._matched: set[int] = set()
        self._verified: set[str] = set()
        self._distances: list[dict[str, float]] = [{} for _ in calls]
        """For each call: the values that may be its result, but equal no call's."""
        alike: dict[object, list[int]] = {}
        for at, call in enumerate(calls):
            if not call.only_decides:
                alike.setdefault((call.scope, call.kind), []).append(at)
        needed = {node.name for node in ancestors(self._graph, self._graph.outputs)}
        names = [n for n, by in self._graph.producers.items() if by.name in needed and n in bounds]
        evaluation = Evaluation(self._graph, subject.executor(self._graph), names)
        for name in names:
            handle, scope = evaluation.take(name), ".".join(self._graph.producers[name].scope)
            if places := alike.get((scope, (handle.dtype, handle.shape))):
                own = sketch(evaluation.executor.fetch(handle))
                eager = np.stack([calls[at].sketch for at in places])
                gaps, sizes = (np.linalg.norm(each, axis=1) for each in (eager - own, eager))
                near = [
                    at
                    for at, fits in zip(places, gaps <= bounds[name] * sizes, strict=True)
                    if fits
                ]
                self._matched.update(near)
                self._verified.update([name] if near else [])
                for at, gap in zip(places, gaps, strict=True) if not near else ():
                    self._distances[at][name] = gap

    def first_fault(self, check: ExportCheck) -> ExportCheck | None:
        producers = self._graph.producers
        for at, call in enumerate(self._calls):
            own = {n: gap for n, gap in self._distances[at].items() if _is_from(producers[n], call)}
            if own and at not in self._matched:
                value = min(own, key=own.__getitem__)
                found = _at(check, producers[value], call.name)
                return self._one_sided(found, value, call.reads) or found
        returned = [at for at, call in enumerate(self._calls) if call.is_returned]
        return self._one_sided(check, check.output, returned)

    def _one_sided(
        self, check: ExportCheck, value: str, calls: Sequence[int]
    ) -> ExportCheck | None:
        """With a line that only one side ran on the way to `value`, or to these eager results."""
        if node := self._only_exported(value):
            return _at(check, node, None)
        if call := self._only_eager(calls):
            return replace(check, module=call.scope, call=call.name, lacking=call.source)
        return None

    def _only_eager(self, ends: Sequence[int]) -> CallResult | None:
        """The first call that changed numbers on the way to these, and that no node came from."""
        sources = [node.source for node in self._graph.walk() if node.source]
        exported = {(source.file, source.line) for source in sources}
        reached = set(ends) - self._matched
        for at in reversed(range(max(reached, default=-1) + 1)):
            if at in reached:
                reached.update(set(self._calls[at].reads) - self._matched)
        calls = (self._calls[at] for at in sorted(reached) if exported)
        return next((c for c in calls if c.alters and exported.isdisjoint(c.lines)), None)

    def _only_exported(self, value: str) -> Node | None:
        """A node that leads to `value`, whose line eager mode never ran, and whose result equals
        none of eager mode's that it could be."""
        stand_ins = {name for distances in self._distances for name in distances}
        queue = [value]
        for name in queue:
            node = self._graph.producers.get(name)
            if node is None or name in self._verified:
                continue
            if name in stand_ins and not any(_is_from(node, call) for call in self._calls):
                return node
            queue += [read for read in dict.fromkeys(node.reads) if read not in queue]
        return None


def _first_module(
    subject: Subject, record: EagerRecord, tolerances: Mapping[str, Tolerance]
) -> str:
    """A module differs if none of the values that leave its scope is what it returned."""
    graph = subject.exported.graph
    leaving: dict[str, list[str]] = {}
    calls = Counter(module.scope for module in record.modules)
    for node in graph.nodes:
        for name in (name for name in node.writes if name in tolerances):
            users = [user.scope for user in graph.consumers.get(name, [])]
            for depth in range(1, len(node.scope) + 1):
                scope = node.scope[:depth]
                again = calls[".".join(scope)] > 1 and scope in users  # its next call may read it
                if name in graph.outputs or again or any(user[:depth] != scope for user in users):
                    leaving.setdefault(".".join(scope), []).append(name)
    wanted = [name for module in record.modules for name in leaving.get(module.scope, [])]
    evaluation = Evaluation(graph, subject.executor(graph), wanted)
    for module in record.modules:
        verdicts = []
        for name in leaving.get(module.scope, []):
            handle = evaluation.take(name)
            if handle.shape == module.shape:
                data = np.asarray(evaluation.executor.fetch(handle)).reshape(-1)[:: module.stride]
                verdicts.append(deviation(module.sample, data, tolerances[name]).verdict)
        if verdicts and "none" not in verdicts:
            return module.scope
    return ""
