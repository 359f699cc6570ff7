"""From the deviations of single outputs to one figure, and holding that to a limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gdebug.graph.model import Graph
from gdebug.tensors.arrays import as_real
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.verdicts.criterion import Criterion, Outputs, has_no_number, holds_labels, label_error

Deviations = dict[str, Deviation]


def deviations(expected: Outputs, actual: Outputs, allowed: Mapping[str, Tolerance]) -> Deviations:
    """Of the outputs that both have."""
    shared = (name for name in expected if name in actual)
    return {name: deviation(expected[name], actual[name], allowed[name]) for name in shared}


def _is_measurable(found: Deviation) -> bool:
    return found.verdict in ("none", "values")


@dataclass(frozen=True)
class Scoring:
    graph: Graph
    criterion: Criterion

    def errors(self, expected: Outputs, found: Deviations) -> dict[str, float]:
        """By output. Gradients count as one vector: one that should be zero is all noise."""
        errors = {}
        for name, each in found.items():
            data = expected.get(name)
            if not _is_measurable(each):
                errors[name] = math.inf
            elif getattr(data, "size", 1) == 0:
                continue
            elif data is not None and holds_labels(data):
                errors[name] = label_error(each.wrong, data)
            elif not has_no_number(data):
                errors[name] = float(bool(each.wrong)) if each.relative is None else each.relative
        gradients = self.graph.training.gradients.values() if self.graph.training else ()
        pooled = [n for n in gradients if n in expected and n in found and _is_measurable(found[n])]
        norms = {name: float(np.linalg.norm(as_real(expected[name]))) for name in pooled}
        gaps = (
            size * (found[name].relative or 0.0)
            if size
            else (found[name].absolute or 0.0) * math.sqrt(expected[name].size)
            for name, size in norms.items()
        )
        gap, norm = math.hypot(*gaps), math.hypot(*norms.values())
        return errors | (dict.fromkeys(pooled, gap / norm) if 0 < norm < math.inf else {})

    def relative(self, expected: Outputs, actual: Outputs) -> float:
        loose = dict.fromkeys(expected, Tolerance(any_float=True))
        return max(self.errors(expected, deviations(expected, actual, loose)).values(), default=0.0)

    def figures(self, expected: Outputs, actual: Outputs, found: Deviations) -> tuple[float, float]:
        """The error by the user's metric, and the relative one."""
        if not all(map(_is_measurable, found.values())):
            return math.inf, math.inf
        relative = max(self.errors(expected, found).values(), default=math.nan)
        shared = [name for name in expected if name in found]
        if not shared:
            return relative, relative
        sides = ({name: side[name] for name in shared} for side in (expected, actual))
        return self.criterion.measure(next(sides), next(sides), relative), relative

    def bounded(self, figures: tuple[float, float]) -> float:
        """Which of the two figures a limit is about. The default one is a relative error."""
        return figures[1] if self.criterion.limit is None else figures[0]

    def limited(
        self, expected: Outputs, found: Deviations, figure: float, limit: float
    ) -> Deviations:
        """The limit takes the place of the default tolerances. A wrong shape stays wrong."""
        errors = self.errors(expected, found)
        least = min(max(errors.values(), default=0.0), limit)
        limited = dict(found)
        for name, each in found.items():
            if not _is_measurable(each):
                continue
            if figure > limit and errors.get(name, 0.0) >= least:
                limited[name] = replace(each, verdict="values")
            elif not self.criterion.is_elementwise:
                limited[name] = replace(each, verdict="none", wrong=0)
        return limited
