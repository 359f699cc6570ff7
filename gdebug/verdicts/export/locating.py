"""The place at which an export first differs from eager mode."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation
from gdebug.graph.dependence import random_values
from gdebug.progress import report
from gdebug.tensors.deviation import Tolerance, deviation
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.eager import ExportCheck
from gdebug.verdicts.export.calls import MatchedCalls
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
        if found := MatchedCalls(subject, calls, bounds).first_fault(check):
            return found
    module = _first_module(subject, record, tolerances(criterion))
    inside = (node.name for node in reversed(graph.nodes) if ".".join(node.scope) == module)
    return replace(check, module=module, node=next(inside, None))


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
