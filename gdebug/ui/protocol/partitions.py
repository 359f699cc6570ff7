"""The document of the Partitions panel."""

from typing import TypedDict

from gdebug.ui.protocol.names import Name


class PartitionDoc(TypedDict):
    name: Name
    provider: Name
    nodes: list[Name]
    """Of the exported graph."""
    steps: list[Name]
    """Of the optimized graph."""
    isFallback: bool
    reason: str | None
    seconds: float | None


class PartitionsDoc(TypedDict):
    headline: str
    caveat: str
    note: str
    parts: list[PartitionDoc]
