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
    added: float


class ExportCheckDoc(TypedDict):
    ok: bool
    text: str


class LayerDoc(TypedDict):
    name: Name
    added: float


class CompareDoc(TypedDict):
    ok: bool
    first_bad: Name | None
    headline: str
    export: ExportCheckDoc | None
    rows: list[ComparedDoc]
    layers: list[LayerDoc]


class BlameDoc(TypedDict):
    symptom: Name
    headline: str
    detail: str
    passes: list[Name]
    enablers: list[Name]
    value: Name | None
    node: Name | None
    source: SourceDoc | None
    workaround: str
    reproducible: bool
