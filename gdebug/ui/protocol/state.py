"""The documents of the header, the pass list and the cursor."""

from typing import Literal, NotRequired, TypedDict

from gdebug.ui.protocol.names import Name
from gdebug.ui.protocol.tracing import TracingDoc


class PassDoc(TypedDict):
    name: Name
    stage: Name
    description: str
    inside: Name | None
    required: bool
    enabled: bool
    noReason: str
    """What to say if it did not fire and has no entry in `nearMisses`."""
    needsKernel: NotRequired[bool]
    """On a saved page: the setting that its switch leads to is not stored."""


class ControlDoc(TypedDict):
    """One setting, as `configure` takes it."""

    name: Name
    label: Name
    help: str
    kind: Literal["choice", "flag", "names", "samples"]
    value: str | bool
    placeholder: str
    choices: list[str]
    group: Name
    """Its heading beside the passes; empty for the header."""


class LoweringDoc(TypedDict):
    """While the precision stage is on."""

    blocked: list[Name]
    """The exported nodes that stay in float32."""
    plan: int | None
    """The plan of the tuning that these settings are."""


class StateDoc(TypedDict):
    title: str
    isPair: bool
    """The optimized graph began as a second model of the user's."""
    train: bool
    canTrain: bool
    canChooseLoss: bool
    """It is a module or a function, and no training step of it has been recorded."""
    dims: dict[Name, int]
    fixedAxes: dict[Name, int]
    """Of a module: the usual axes that `dims` could name and does not, with their sizes."""
    controls: list[ControlDoc]
    graphs: list[Name]
    """Those that a pane can show."""
    notices: list[str]
    passes: list[PassDoc]
    tracing: TracingDoc | None
    unavailable: dict[Name, str]
    """capability → why the backend lacks it"""
    lowering: NotRequired[LoweringDoc | None]
    needs: Literal["kernel", "model"] | None
    """What a saved page, or a session from a file, lacks."""


class VariablesDoc(TypedDict):
    """The notebook's names that a field of the page can take. No saved page holds them."""

    samples: list[Name]
    metrics: list[Name]
    losses: list[Name]


class StatusDoc(TypedDict):
    busy: bool
    error: NotRequired[str]
    stopped: NotRequired[bool]
    closed: NotRequired[bool]


class EffectDoc(TypedDict):
    nodes: int
    text: str
    isBorrowed: NotRequired[bool]
    """On a saved page: it was measured under the first setting, and not under this one."""


class ReplacementDoc(TypedDict):
    before: list[Name]
    after: list[Name]


class RewriteDoc(TypedDict):
    pattern: Name
    passes: list[Name]
    nodes: int
    occurrences: list[ReplacementDoc]


class NearMissDoc(TypedDict):
    nodes: list[Name]
    """Exported ones. Empty if the reason is about no node."""
    reason: str
    matched: int
    isClose: bool


class AttributionDoc(TypedDict):
    effects: dict[Name, EffectDoc | None]
    """By fired pass; None while its effect is being worked out."""
    makers: dict[Name, Name]
    removers: dict[Name, Name]
    rewrites: list[RewriteDoc]
    """From the exported to the optimized graph, with the passes that are known so far."""
    nearMisses: dict[Name, list[NearMissDoc]]
    """For each pass whose matching was watched."""
    done: bool
    error: NotRequired[str]


class SelectionDoc(TypedDict):
    graph: Name
    name: Name
    origin: Name | None
    """The exported node that stands in for it while a switch has removed it."""


class StackEntryDoc(TypedDict):
    node: Name
    body: Name
    iteration: int | None


class BreakpointDoc(TypedDict):
    text: str
    isAbsent: bool
    """The graph has no such node, op or scope under this setting."""


class RunDoc(TypedDict):
    graph: Name | None
    """None if the run belongs to an earlier setting."""
    position: int
    progress: int
    nodes: int
    done: bool
    node: Name | None
    next_node: Name | None
    stack: list[StackEntryDoc]
    breakpoints: list[str]
    reason: str | None
    error: str | None
    edits: int
    replaced: list[Name]
    warnings: list[str]
    finding: str | None
    others: list["RunDoc"]
    """The runs that are paused in other graphs."""
