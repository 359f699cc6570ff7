"""The result of the search for faster switches."""

from typing import TypedDict

from gdebug.ui.protocol.names import Name


class TimeRatioDoc(TypedDict):
    median: float
    low: float
    high: float


class SwitchTrialDoc(TypedDict):
    name: Name
    on: bool
    verdict: Name
    ratio: TimeRatioDoc | None
    detail: str


class FasterDoc(TypedDict):
    headline: str
    method: str
    noise: float
    trials: list[SwitchTrialDoc]
    notes: list[str]
    code: str
