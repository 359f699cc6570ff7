"""Checking an export against what the model gave in its own framework."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation
from gdebug.progress import report
from gdebug.tensors.deviation import Deviation, Tolerance, deviation, worst_of
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.tolerances import OutputTolerances, largest_finite, random_values


@dataclass(frozen=True)
class ExportCheck:
    """The exported graph's outputs against eager mode."""

    output: str
    """The output that is furthest off."""
    deviation: Deviation
    module: str | None = None
    """The first module whose result differs; '' for the model's own `forward`."""
    is_gradient: bool = False
    """`output` is a parameter, and its gradient was compared with autograd's."""

    @property
    def ok(self) -> bool:
        return self.deviation.verdict == "none"

    def __str__(self) -> str:
        error = self.deviation.absolute or 0
        if self.is_gradient:
            verdict = (
                "The gradients agree with" if self.ok else f'The gradient of "{self.output}" is not'
            )
            return f"{verdict} autograd's (largest error {error:.2g})."
        if self.ok:
            return f"The export agrees with eager PyTorch (largest error {error:.2g})."
        if self.module is None:
            return f'The export differs from eager PyTorch at "{self.output}".'
        where = f'the module "{self.module}"' if self.module else "the model's own forward"
        return f'The export differs from eager PyTorch at "{self.output}", first in {where}.'


def check_gradients(
    record: EagerRecord, gradients: Mapping[str, Any], is_lossy: bool
) -> ExportCheck | None:
    """By parameter, where the exported graph is only the forward pass."""
    share = 2e-2 if is_lossy else 1e-4
    tolerance = Tolerance(atol=share * largest_finite(record.gradients.values()), rtol=10 * share)
    found = {
        name: deviation(record.gradients[name], data, tolerance)
        for name, data in gradients.items()
        if name in record.gradients
    }
    return ExportCheck(*worst_of(found), is_gradient=True) if found else None


def locate(
    subject: Subject,
    criterion: Criterion,
    record: EagerRecord | Unavailable | None,
    check: ExportCheck | None,
) -> ExportCheck | None:
    """A failed check, with the place at which the export first differs."""
    if check is None or check.ok or check.is_gradient or not isinstance(record, EagerRecord):
        return check
    report("Looking for the place at which the export differs")
    graph = subject.exported.graph
    values = dict.fromkeys(graph.values.keys() - random_values(graph) - {*graph.outputs})
    allowed = OutputTolerances(graph, criterion, subject.exported.tf32())
    tolerances = allowed.of(values | dict(record.outputs), any_float=False, tf32=record.tf32)
    return replace(check, module=_first_module(subject, record, tolerances))


def _first_module(
    subject: Subject, record: EagerRecord, tolerances: Mapping[str, Tolerance]
) -> str:
    """A module differs if none of the values that leave its scope is what it returned."""
    graph = subject.exported.graph
    leaving: dict[str, list[str]] = {}
    for node in graph.nodes:
        for name in (name for name in node.writes if name in tolerances):
            users = [user.scope for user in graph.consumers.get(name, [])]
            for depth in range(1, len(node.scope) + 1):
                scope = node.scope[:depth]
                again = any(user[:depth] == scope and depth == len(user) for user in users)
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
