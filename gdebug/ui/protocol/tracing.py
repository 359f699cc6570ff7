"""What Dynamo met: graph breaks and guards."""

from typing import TypedDict

from gdebug.ui.protocol.graphs import FrameDoc
from gdebug.ui.protocol.names import Name


class BreakDoc(TypedDict):
    reason: str
    hints: list[str]
    skipsFrame: bool
    source: FrameDoc | None
    node: Name | None
    """In the exported graph."""


class GuardDoc(TypedDict):
    kind: Name
    text: str
    count: int
    source: FrameDoc | None
    details: list[str]
    """The first of them."""


class TracingDoc(TypedDict):
    breaks: list[BreakDoc]
    guards: list[GuardDoc]
