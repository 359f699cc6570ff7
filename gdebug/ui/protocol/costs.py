"""The documents of the Memory and the Profile panel."""

from typing import TypedDict

from gdebug.ui.protocol.names import Name


class BufferDoc(TypedDict):
    name: Name
    start: int
    end: int
    nbytes: int
    cluster: int
    offset: int
    formula: str


class MeasuredDoc(TypedDict):
    peak_bytes: int
    curve: list[int | None]


class MeasurementsDoc(TypedDict, total=False):
    reuse_on: MeasuredDoc
    reuse_off: MeasuredDoc


class MemoryDoc(TypedDict):
    peak_bytes: int
    peak_step: int
    total_bytes: int
    cluster_bytes: int
    arena_bytes: int
    weight_bytes: int
    live_bytes: list[int]
    buffers: list[BufferDoc]
    unknown: list[Name]
    notes: list[str]
    measured: MeasurementsDoc
    unmeasured: dict[Name, str]
    """A key that `measured` lacks → why that figure is missing"""


class TimingDoc(TypedDict):
    name: Name
    seconds: float
    spread: float
    share: float
    count: int


class ProfileDoc(TypedDict):
    nodes: list[TimingDoc]
    ops: list[TimingDoc]
    scopes: list[TimingDoc]
    total: TimingDoc
    setup_seconds: float
    first_run_seconds: float
    allocation_seconds: float | None
    repeats: int | None
    warmup: int | None
    is_rough: bool
    notes: list[str]
