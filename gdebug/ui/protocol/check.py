"""The document of the Check panel. It holds no sample."""

from typing import TypedDict

from gdebug.ui.protocol.names import Figure


class CheckRowDoc(TypedDict):
    index: int
    """In the report."""
    name: str
    ok: bool
    checked: bool
    error: Figure
    cause: str
    notes: list[str]
    hasInputs: bool


class SpreadBarDoc(TypedDict):
    """The rows whose error is from `low` up to `high`."""

    low: Figure
    high: Figure
    right: int
    wrong: int


class CheckDoc(TypedDict):
    ok: bool
    isSure: bool
    """Nothing was skipped, and nothing is amiss on both sides."""
    headline: str
    metric: str
    limit: Figure
    skipped: list[str]
    notes: list[str]
    count: int
    rows: list[CheckRowDoc]
    """In the order given. Of very many, only the worst."""
    spread: list[SpreadBarDoc]
    """Even steps on a logarithmic scale, with a bar before for 0 and one after for no figure."""
    median: Figure
