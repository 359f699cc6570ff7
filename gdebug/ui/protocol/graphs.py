"""The documents of the two panes. Blank fields are left out."""

from typing import Literal, NotRequired, TypedDict

from gdebug.graph.model import Kind
from gdebug.ui.protocol.names import Name, SourceDoc

NodeState = Literal["added", "changed", "removed"]


class TypeDoc(TypedDict):
    kind: Kind
    shape: list[int | Name] | None
    dtype: NotRequired[Name]
    bytes: NotRequired[int]
    layout: NotRequired[Name]
    strides: NotRequired[list[int]]
    shapeFrom: NotRequired[Name]


class ValueDoc(TypedDict):
    name: Name
    type: int
    literal: NotRequired[str]
    origin: NotRequired[Name]
    aliasOf: NotRequired[Name]
    saved: NotRequired[bool]
    """The backward pass's view of a forward value. No edge leads to it."""


class NodeDoc(TypedDict):
    name: Name
    op: Name
    inputs: list[int]
    outputs: list[int]
    domain: NotRequired[Name]
    box: NotRequired[int]
    step: NotRequired[int]
    """Its place in the schedule; a node inside a body has none."""
    scope: NotRequired[Name]
    source: NotRequired[int]
    attributes: NotRequired[dict[Name, str]]
    origins: NotRequired[list[Name]]
    constant: NotRequired[bool]
    code: NotRequired[int]


class BoxDoc(TypedDict):
    id: Name
    label: Name
    kind: Literal["scope", "block", "repeat", "body", "partition", "fallback"]
    repeats: NotRequired[int]
    parent: NotRequired[int]
    owner: NotRequired[int]
    """Of a body: its node. It has its own inputs and outputs too."""
    inputs: NotRequired[list[int]]
    outputs: NotRequired[list[int]]


class FrameDoc(SourceDoc):
    short: Name


class TrainingDoc(TypedDict):
    """Each is by node name."""

    kept: dict[Name, int]
    """The bytes of its results that wait for the backward pass."""
    stops: dict[Name, str]
    """Why no gradient flows back through it."""
    frozen: dict[Name, str]
    """The parameters that it reads and that get no gradient."""
    differentiates: dict[Name, Name]
    repeats: dict[Name, Name]


class GraphDoc(TypedDict):
    name: Name
    """In `session.graphs`."""
    count: int
    nodes: list[NodeDoc]
    values: list[ValueDoc]
    types: list[TypeDoc]
    """Of the values. Equal ones share an entry."""
    boxes: list[BoxDoc]
    sources: list[list[FrameDoc]]
    inputs: list[int]
    outputs: list[int]
    offDevice: NotRequired[dict[Name, str]]
    training: NotRequired[TrainingDoc]
    codes: NotRequired[list[str]]
    """The generated source of kernels. Equal ones share an entry."""


class DiffDoc(TypedDict):
    """The nodes of each pane that the other does not have as they are."""

    left: dict[Name, NodeState]
    right: dict[Name, NodeState]
