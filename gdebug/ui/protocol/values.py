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


class WindowRequest(TypedDict, total=False):
    axes: list[int]
    start: list[int]
    item: int


class InspectedDoc(TypedDict):
    summary: SummaryDoc
    window: WindowDoc
