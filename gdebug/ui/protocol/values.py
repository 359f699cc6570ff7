"""What the inspector shows of one value."""

from typing import TypedDict

from gdebug.ui.protocol.names import Figure, Name


class SummaryDoc(TypedDict):
    dtype: Name
    shape: list[int] | None
    device: Name
    size: int
    min: Figure
    max: Figure
    mean: Figure
    std: Figure
    nan: int
    inf: int
    zeros: int
    histogram: list[int]
    first: list[str]
    items: list["SummaryDoc"]


class WindowDoc(TypedDict):
    shape: list[int]
    axes: list[int]
    start: list[int]
    cells: list[list[int | bool | Figure]]
    """Integers beyond 2**53 travel as text, here and in `min` and `max`."""


class WindowRequest(TypedDict, total=False):
    axes: list[int]
    start: list[int]
    item: int


class StandingDoc(TypedDict):
    iterations: list[tuple[Name, int]]
    is_replaced: bool
    depends_on: list[Name]
    why_fixed: str | None


class InspectedDoc(TypedDict):
    summary: SummaryDoc
    window: WindowDoc
    standing: StandingDoc
    is_misstated: bool
    """The graph states another type or other sizes for it."""
