"""The documents of the Compare panel."""

from typing import TypedDict

from gdebug.ui.protocol.names import Figure, Name, SourceDoc
from gdebug.verdicts.comparison import Status


class ComparedDoc(TypedDict):
    name: Name
    node: Name | None
    status: Status
    verdict: Name
    expected: str
    actual: str
    absolute: Figure
    relative: Figure
    cosine: Figure
    added: Figure


class LayerDoc(TypedDict):
    name: Name
    added: Figure
    effect: Figure


class HeadlineDoc(TypedDict):
    headline: str
    finding: str
    basis: str
    warnings: list[str]
    skipped: list[str]


class CompareDoc(HeadlineDoc):
    ok: bool
    first_bad: Name | None
    rows: list[ComparedDoc]
    layers: list[LayerDoc]


class BlameDoc(HeadlineDoc):
    symptom: Name
    detail: str
    passes: list[Name]
    enablers: list[Name]
    value: Name | None
    node: Name | None
    node_graph: Name
    source: SourceDoc | None
    workaround: str
    reproducible: bool
