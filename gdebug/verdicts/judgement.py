"""One verdict on one input, and the words in which every result tells it."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from gdebug.backend.capabilities import Inputs, Unavailable
from gdebug.backend.reference import EagerRecord
from gdebug.errors import printable
from gdebug.tables import counted, quoted_few
from gdebug.tensors.deviation import Deviation, Tolerance, Verdict, worst_of
from gdebug.verdicts.criterion import Outputs, has_no_number
from gdebug.verdicts.eager import ExportCheck
from gdebug.verdicts.float16.overflow import Overflow
from gdebug.verdicts.float16.ranges import ValueRange

NOT_RECORDED = "An earlier version saved this result, and did not record what it left unchecked."


@dataclass(frozen=True, kw_only=True)
class Judgement:
    candidate: str
    """What was judged, such as "the optimized model"."""
    reference: str
    inputs: str
    standard: str
    """What it was held to, such as "a limit of 0.05"."""
    metric: str
    error: float
    """By `metric`. Inf for a wrong shape or a stray NaN, and NaN if no number was compared."""
    relative: float
    """The relative L2 error of the output that is furthest off."""
    limit: float | None = None
    """None where each element was held to a tolerance."""
    fault: Verdict = "none"
    """What the stages did wrong, whatever the export did."""
    fault_detail: str = ""
    export: ExportCheck | None = None
    overflow: Overflow | None = None
    overflows: tuple[ValueRange, ...] = ()
    """Behind a converter to float16: every value whose range does not fit."""
    outputs: Mapping[str, Deviation] = field(default_factory=dict)
    """After the stages, against before them."""
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    """What is amiss on both sides alike."""
    skipped: tuple[str, ...] = ()
    refusal: str = ""
    """If the subject's own inputs are outside the export's constraints, and PyTorch gave no
    result for them. The graphs may agree then, but on nothing that the model stands for."""
    is_device_wrong: bool = False
    """The device gets the unoptimized model wrong, so the CPU's outputs took the place of its."""
    vacuous: str = ""
    """Why agreeing says nothing about a compiler, as when no compiled code ran."""

    @property
    def ok(self) -> bool:
        return self.symptom == "none"

    @property
    def symptom(self) -> Verdict:
        return self.export.deviation.verdict if self.export and self.fault == "none" else self.fault

    @property
    def cause(self) -> str:
        export = "" if self.export is None or self.export.ok else str(self.export)
        overflow = str(self.overflow) if self.overflow and self.overflow.is_fault else ""
        return " ".join(filter(None, (export, self.fault_detail, overflow)))

    @property
    def worst_output(self) -> str:
        return worst_of(self.outputs)[0]

    @property
    def is_empty(self) -> bool:
        return math.isnan(self.relative)

    @property
    def has_no_finite_value(self) -> bool:
        """The sides do not differ, but only because neither gives a number."""
        return self.is_empty and any(each.nan[0] + each.inf[0] for each in self.outputs.values())

    @property
    def basis(self) -> str:
        """What was compared with what, on which inputs, and how far apart they are."""
        figure = f"{self.metric} {self.error:.3g}, held to {self.standard}"
        compared = f"{self.candidate.capitalize()} against {self.reference}, on {self.inputs}"
        return f"{compared}: {'no figure' if self.is_empty else figure}."


def headline_of(finding: str, basis: str, warnings: Sequence[str], skipped: Sequence[str]) -> str:
    """The finding, what it rests on, and all that qualifies it."""
    unchecked = f"{counted(len(skipped), 'check')} could not run." if skipped else ""
    return printable(" ".join(filter(None, (finding, basis, *warnings, unchecked))))


def describe_inputs(inputs: Inputs) -> str:
    shapes = [
        f"{name} {list(data.shape)}" if hasattr(data, "shape") else name
        for name, data in inputs.values.items()
    ]
    listed = ", ".join(shapes[:2]) + (f" and {len(shapes) - 2} more" if len(shapes) > 2 else "")
    kind = "generated inputs" if inputs.is_synthetic else "the given inputs"
    return f"{kind} ({printable(listed)})" if shapes else "no inputs"


def describe_nonfinite(outputs: Mapping[str, Deviation]) -> str:
    """Of the outputs that were judged, or '' if they are finite."""
    found = [(name, d) for name, d in outputs.items() if any(d.nan + d.inf)]
    if not found:
        return ""
    name, first = found[0]

    def amount(side: int) -> str:
        counts = ((first.nan[side], "NaN"), (first.inf[side], "Inf"))
        return " and ".join(f"{count:,} {kind}" for count, kind in counts if count) or "none"

    more = f" So it is with {counted(len(found) - 1, 'more output')}." if len(found) > 1 else ""
    if first.verdict != "nonfinite":
        return f'The output "{name}" holds {amount(1)} on both sides.{more}'
    held = "no NaN or Inf" if amount(1) == "none" else amount(1)
    return f'The output "{name}" holds {held}, where the reference has {amount(0)}.{more}'


def describe_retyped(outputs: Mapping[str, Deviation]) -> str:
    """Of the first output whose numbers were compared though its float type differs, or ''."""
    for name, found in outputs.items():
        if found.verdict in ("none", "values") and found.expected != found.actual:
            return f'The output "{name}" is {found.actual} instead of {found.expected}.'
    return ""


def describe_fault(name: str, found: Deviation) -> str:
    if found.verdict == "none":
        return ""
    details = {
        "values": f"{counted(found.wrong, 'element is', 'elements are')} off, "
        f"by up to {found.absolute or 0:.3g}",
        "nonfinite": f"it has {found.nan[1]:,} NaN and {found.inf[1]:,} Inf where "
        f"{found.nan[0]:,} and {found.inf[0]:,} are expected",
    }
    detail = details.get(found.verdict, f"it is {found.actual} instead of {found.expected}")
    return f'The output "{name}" is wrong: {detail}.'


def describe_unchecked(
    outside: str,
    reference: EagerRecord | Unavailable | None,
    unoptimized: Outputs,
    actual: Outputs,
    found: Mapping[str, Deviation],
    random: Container[str],
) -> list[str]:
    """A sentence for each check that could not run. `found` has the outputs that were judged."""
    sentences, eager = [outside], list[str]()
    if isinstance(reference, Unavailable):
        sentences.append(f"The export was not checked against PyTorch. {reference.reason}")
    elif reference is not None:
        sentences += reference.skipped
        eager = [*reference.outputs, *reference.writes]
    agreeing = [name for name in unoptimized if name in found and found[name].verdict == "none"]
    kinds = {
        "Not checked against PyTorch, as the draws differ": [n for n in eager if n in random],
        "Not checked against PyTorch, as the graph lacks it": [
            name for name in eager if name not in unoptimized
        ],
        "Not checked, as the other side does not give it": [
            name for name in unoptimized if name not in actual
        ],
        "Random, and so not comparable": [n for n in unoptimized if n in actual and n not in found],
        "Empty, so there is no number to check": []
        if any(getattr(data, "size", 1) for data in unoptimized.values())
        else agreeing,
        "All NaN or Inf, so there is no number to check": [
            name for name in agreeing if has_no_number(unoptimized[name])
        ],
    }
    sentences += (f"{why}: {quoted_few(names)}." for why, names in kinds.items() if names)
    return list(filter(None, sentences))
