"""Checking an export against what the model gave in its own framework."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gdebug.backend.reference import EagerRecord
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation
from gdebug.progress import report
from gdebug.tensors.deviation import SEVERITY, Deviation, Tolerance, deviation
from gdebug.verdicts.tolerances import Overrides, default_tolerances, for_gradients, largest_finite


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
        where = f'the module "{self.module}"' if self.module else "the model's own forward"
        return f'The export differs from eager PyTorch at "{self.output}", first in {where}.'


def check_export(
    subject: Subject,
    overrides: Overrides,
    outputs: Mapping[str, Any],
    gradients: Mapping[str, Any] | None = None,
    explained: Mapping[str, Tolerance] | None = None,
) -> ExportCheck | None:
    """`gradients` are by parameter, where the exported graph is only the forward pass.

    `explained` has what a comparison found that rounding explains, in the exported graph alone.
    """
    record, graph, tf32 = (
        subject.exported.reference(),
        subject.exported.graph,
        subject.exported.tf32(),
    )
    if not isinstance(record, EagerRecord):
        return None
    report("Checking the export against PyTorch")
    tolerances = default_tolerances(graph, overrides, tf32 | record.tf32)
    tolerances |= for_gradients(graph, tolerances, record.outputs)
    if explained and record.tf32 in tf32:
        tolerances |= {name: found for name, found in explained.items() if name in tolerances}
    worst = _worst(
        [
            ExportCheck(name, deviation(data, outputs[name], tolerances[name]))
            for name, data in record.outputs.items()
            if name in tolerances
        ]
    )
    if worst is not None and not worst.ok:
        return replace(worst, module=_first_module(subject, record, tolerances))
    if worst is None or not gradients or not record.gradients:
        return worst
    share = 2e-2 if subject.loses else 1e-4
    tolerance = Tolerance(atol=share * largest_finite(record.gradients.values()), rtol=10 * share)
    checks = [
        ExportCheck(name, deviation(record.gradients[name], data, tolerance), is_gradient=True)
        for name, data in gradients.items()
        if name in record.gradients
    ]
    return _worst(checks) or worst


def _worst(checks: list[ExportCheck]) -> ExportCheck | None:
    return max(
        checks,
        key=lambda check: (SEVERITY.index(check.deviation.verdict), check.deviation.absolute or 0),
        default=None,
    )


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
