"""Running a graph inside its arena, to show that the plan holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gdebug.backend.measurements import PlacedRun
from gdebug.memory.buffers import Buffer, arena_size
from gdebug.memory.packing import pack
from gdebug.memory.validation import find_overlap
from gdebug.tables import Result, Table, counted, plain
from gdebug.tensors.deviation import Tolerance, deviation

_ALIGNMENT = 64
_ROUNDING = Tolerance(rtol=1e-4, of_typical=1e-4)  # an out variant may sum in another order
Place = Callable[[Mapping[str, int], int], PlacedRun]


@dataclass(frozen=True, repr=False)
class CheckedRun(Result):
    placed: tuple[str, ...]
    """The results that were written into the arena."""
    differing: tuple[str, ...]
    """The outputs that are not those of a normal run."""
    overlap: tuple[str, str] | None
    """Two live buffers that share a byte."""
    still_held: tuple[str, ...]
    """Values that were not freed, though no output needs them."""

    @property
    def ok(self) -> bool:
        return not (self.differing or self.overlap or self.still_held)

    def table(self) -> Table:
        faults = {"Differ": self.differing, "Overlap": self.overlap, "Still held": self.still_held}
        verdict = "equals the normal one" if self.ok else "found faults"
        return Table(
            f"The run with {counted(len(self.placed), 'result')} in the arena {verdict}.",
            notes=[f"{what}: {', '.join(names)}" for what, names in faults.items() if names],
        )

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(asdict(self)), ok=self.ok)


def check(buffers: Sequence[Buffer], offsets: Mapping[str, int] | None, place: Place) -> CheckedRun:
    if offsets is None:
        padded = (replace(b, nbytes=-(-b.nbytes // _ALIGNMENT) * _ALIGNMENT) for b in buffers)
        offsets = pack(padded, slack=0.05)
    planned = [buffer for buffer in buffers if buffer.name in offsets]
    run = place(offsets, arena_size(planned, offsets))
    differing = (
        name
        for name, expected in run.expected.items()
        if deviation(expected, run.outputs[name], _ROUNDING).verdict != "none"
    )
    return CheckedRun(run.placed, tuple(differing), find_overlap(planned, offsets), run.still_held)
