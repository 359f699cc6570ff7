"""All that travels between the kernel and the page."""

from typing import Any, NotRequired, TypedDict, get_type_hints

from gdebug.ui.protocol.check import CheckDoc
from gdebug.ui.protocol.costs import MemoryDoc, ProfileDoc
from gdebug.ui.protocol.faster import FasterDoc
from gdebug.ui.protocol.graphs import DiffDoc, GraphDoc
from gdebug.ui.protocol.names import Name
from gdebug.ui.protocol.partitions import PartitionsDoc
from gdebug.ui.protocol.recompute import FrontierDoc, RecomputeDoc
from gdebug.ui.protocol.state import (
    AttributionDoc,
    BreakpointDoc,
    RunDoc,
    SelectionDoc,
    StateDoc,
    StatusDoc,
    VariablesDoc,
)
from gdebug.ui.protocol.tuning import TuneDoc
from gdebug.ui.protocol.verdicts import BlameDoc, CompareDoc


class Documents(TypedDict, total=False):
    """Each is a trait of the widget. The result of an analysis has its name, and is by graph."""

    left: GraphDoc | None
    right: GraphDoc | None
    diff: DiffDoc | None
    state: StateDoc | None
    status: StatusDoc | None
    generation: int | None
    """Goes up with each change of setting, also one that changes no other document."""
    attribution: AttributionDoc | None
    activity: str | None
    variables: VariablesDoc | None
    selection: SelectionDoc | None
    run: RunDoc | None
    breakpoints: dict[Name, list[BreakpointDoc]] | None
    """By graph: those of its run, or those that its next run will have."""
    recompute: RecomputeDoc | None
    partitions: PartitionsDoc | None
    compare: dict[Name, CompareDoc] | None
    blame: dict[Name, BlameDoc] | None
    check: dict[Name, CheckDoc] | None
    faster: dict[Name, FasterDoc] | None
    tune: dict[Name, TuneDoc] | None
    memory: dict[Name, MemoryDoc] | None
    profile: dict[Name, ProfileDoc] | None
    frontier: dict[Name, FrontierDoc] | None


DOCUMENT_TYPES: dict[str, Any] = get_type_hints(Documents, include_extras=True)


class Reply(TypedDict):
    id: Name
    revision: int
    """Of the documents that it waits for."""
    result: NotRequired[Any]
    error: NotRequired[str]
    cancelled: NotRequired[bool]


class Written(TypedDict):
    is_saved: bool
    """If not, `text` says what would be overwritten."""
    text: str


class Download(TypedDict):
    data: str
    omissions: list[str]


class PaneChoices(TypedDict):
    """For a saved page: what its panes can show beyond the first picture."""

    graphs: list[GraphDoc]
    diffs: dict[Name, dict[Name, DiffDoc]]
    """left graph → right graph → their diff"""


class StoredSetting(TypedDict):
    """One set of switches on a saved page. What is packed is gzipped JSON, in base 64."""

    disabled: list[Name]
    graphs: list[Name]
    documents: NotRequired[Documents]
    packed: NotRequired[Name]
    """Its `documents`, for all but the first."""
    packedChoices: NotRequired[Name]
    """Its `PaneChoices`."""


class PageData(TypedDict):
    common: Documents
    settings: list[StoredSetting]
