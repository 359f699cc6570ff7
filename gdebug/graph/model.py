"""Graph, Node and Value: immutable, and free of weight bytes."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import Any, Literal

from gdebug.errors import UsageError, printable, suggestion
from gdebug.graph.sizes import Dim, nbytes_of
from gdebug.tables import Result, Row, Table, counted, format_bytes, plain

LIVE_ONLY = {"is_saved": False}
"""The metadata of a field that a saved session leaves out. It is None after loading."""
Kind = Literal["input", "weight", "constant", "activation", "output"]
Phase = Literal["forward", "backward", "recompute"]
ShapeOrigin = Literal["model", "inference", "lineage", "measured"]

SCRATCH = " (scratch)"
"""After a node's name, it names the storage that its kernel works in."""


class Trait(Flag):
    """What shared code may know about an op, without knowing its framework."""

    NONE = 0
    CONSTANT = auto()  # only states a constant
    RANDOM = auto()
    MOVES = auto()  # rearranges or selects the elements of its first input
    CASTS = auto()
    QUANTIZES = auto()
    DEQUANTIZES = auto()
    SUMS = auto()  # its result can be far smaller than its inputs
    MASKS = auto()  # may carry an attention mask on
    SOFTMAX = auto()
    TESTS_NAN = auto()  # tests or measures a value, and does not compute with it
    FILLS = auto()  # writes a value that the model states
    COPIES = auto()  # moves a value between host and device
    MULTIPLIES = auto()  # holds a matrix product
    CONVOLVES = auto()  # a convolution or a recurrent layer, which go to one library
    SELECTS = auto()  # puts other elements in the place of some
    DELEGATED = auto()  # a provider runs it out of sight, perhaps in place of many nodes


@dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's code. `callers` are the frames around it, outermost first."""

    file: str
    line: int
    code: str
    callers: tuple["Source", ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        return {"file": self.file, "line": self.line, "code": self.code}


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor or sequence that flows along an edge."""

    name: str
    dtype: str | None
    shape: tuple[Dim, ...] | None
    """Symbolic where the model is dynamic; None if even the rank is unknown."""
    kind: Kind
    sizes: tuple[int, ...] | None = None
    """The shape for the session's inputs."""
    shape_from: ShapeOrigin | None = None
    alias_of: str | None = None
    """The value whose storage this one uses, as a view or an in-place result."""
    origin: str | None = None
    """The exported value that holds the same numbers."""
    layout: str | None = None
    """Set where the runtime stores the elements in an order of its own."""
    literal: str | None = None
    """The content of a very small constant."""
    strides: tuple[int, ...] | None = None
    storage_bytes: int | None = None
    """Set where the kernel leaves the value in a storage that is larger than `nbytes`."""

    @property
    def nbytes(self) -> int | None:
        """Bytes for the session's inputs, or None if unknown."""
        return nbytes_of(self.dtype, self.sizes)

    @property
    def is_constant(self) -> bool:
        """Whether it is a weight or a constant."""
        return self.kind in ("weight", "constant")

    @property
    def type(self) -> str:
        """Such as `float32[batch, 768]`."""
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.dtype or 'unknown'}{shape}"

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        return dict(plain(asdict(self)), nbytes=self.nbytes)


@dataclass(eq=False)
class Provenance:
    """Shared by the nodes of one graph, so that `created_by` is worked out on first use."""

    maker_of: Callable[[str], str | None] = lambda _: None


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Node:
    """One op. An optional input or output that is left out is ''."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    domain: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    scope: tuple[str, ...] = ()
    source: Source | None = None
    subgraphs: Mapping[str, "Graph"] = field(default_factory=dict)
    captures: tuple[str, ...] = ()
    """Outer values that its subgraphs read."""
    origins: tuple[str, ...] = ()
    """The exported nodes that it came from. Empty means that its lineage is unknown."""
    traits: Trait = Trait.NONE
    signature: Hashable = None
    """Equal for two nodes that have the same op and settings."""
    provenance: Provenance | None = field(default=None, metadata=LIVE_ONLY)
    scratch_bytes: int = 0
    """What its kernel is predicted to allocate only while it runs."""
    phase: Phase = "forward"
    forward: str | None = None
    """In a training graph: the forward node that this one differentiates, or repeats."""
    flops: int = 0
    """In a training graph: two for each multiply-add of a product, else one for each element."""
    holds: tuple[str, ...] = ()
    """Values that Python, autograd or the runtime keeps alive while it runs, unread."""
    code: str | None = None
    """The source that a compiler generated for it."""

    @property
    def created_by(self) -> str | None:
        """The pass that made or last rewrote this node. The first use waits for attribution."""
        return None if self.provenance is None else self.provenance.maker_of(self.name)

    @property
    def reads(self) -> tuple[str, ...]:
        """Every value that it needs: inputs and captures."""
        given = self.inputs if all(self.inputs) else tuple(filter(None, self.inputs))
        return given + self.captures

    @property
    def writes(self) -> tuple[str, ...]:
        """Its results, without those that are left out."""
        return self.outputs if all(self.outputs) else tuple(filter(None, self.outputs))

    def __repr__(self) -> str:
        call = f"{', '.join(self.writes)} = {self.op}({', '.join(self.inputs)})"
        return printable(f"<Node {self.name}: {call}>")

    def to_dict(self) -> dict[str, Any]:
        """As plain data, fit for `json.dumps`."""
        names = ["name", "op", "domain", "inputs", "outputs", "attributes", "scope", "origins"]
        names += ["phase", "forward", *(["code"] if self.code else [])]
        return {name: plain(getattr(self, name)) for name in names} | {
            "source": self.source and self.source.to_dict(),
            "subgraphs": {key: body.to_dict() for key, body in self.subgraphs.items()},
        }


@dataclass(frozen=True)
class Training:
    """What makes a graph one training step."""

    loss: str
    gradients: Mapping[str, str]
    """parameter → the output that holds its gradient"""
    without_gradient: Mapping[str, str] = field(default_factory=dict)
    """parameter → why it has none"""
    stops: Mapping[str, str] = field(default_factory=dict)
    """forward node → why no gradient flows back through it"""
    pinned: frozenset[str] = frozenset()
    """Forward values that cannot be computed a second time."""
    weight_bytes: int = 0
    """Of all that is there before the step: parameters, buffers and other tensors, used or not."""
    keys: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """forward value → the module that makes it, and its key there, such as `mul:2/3`"""
    world_size: int = 1
    """If it is more, this is the step of one rank, with that rank's sizes."""
    gathered: frozenset[str] = frozenset()
    """The values that hold whole weights, which are otherwise sharded."""
    planned_for: str | None = None
    """The device whose kernels it has, if that is not the one that it was recorded on."""
    lasting_bytes: int = 0
    """Of what the step makes and the model holds on to, as attributes."""
    output_bytes: int = 0
    """Of what the model returns. The step lets go of it once it has the loss."""
    caveats: tuple[str, ...] = ()
    """Sentences on how real training can need other memory than this step."""


@dataclass(frozen=True)
class Break:
    """A place at which the compiler ends a graph, and lets Python run."""

    reason: str
    source: Source | None
    hints: tuple[str, ...] = ()
    skips_frame: bool = False
    """The whole function runs uncompiled, as when the break is in a loop."""


@dataclass(frozen=True)
class GuardGroup:
    """Conditions of one kind. When one fails, the model is compiled again."""

    kind: str
    text: str
    source: Source | None
    """The line that brought the first of them."""
    count: int = 1
    details: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Tracing:
    """What a compiler that traces Python met on its way."""

    breaks: tuple[Break, ...]
    guards: tuple[GuardGroup, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Graph(Result):
    """Nodes in execution order. Node names are unique, in subgraphs too."""

    nodes: tuple[Node, ...]
    values: Mapping[str, Value]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    name: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The sizes of the symbolic dimensions, for the session's inputs."""
    program: Any = field(default=None, metadata=LIVE_ONLY)
    """What the backend needs to run this graph. Opaque to all other code."""
    training: Training | None = None
    tracing: Tracing | None = None

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for body in node.subgraphs.values():
                yield from body.walk()

    def node(self, name: str) -> Node:
        """The node of that name, at any depth."""
        if name not in self.by_name:
            raise UsageError(f'There is no node "{name}".' + suggestion(name, self.by_name))
        return self.by_name[name]

    @cached_property
    def by_name(self) -> Mapping[str, Node]:
        """name → node, at any depth"""
        return {node.name: node for node in self.walk()}

    @cached_property
    def output_set(self) -> frozenset[str]:
        """`outputs`, for asking whether a value is one."""
        return frozenset(self.outputs)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        """value → the node that makes it"""
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        """value → the nodes that read it"""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def bases(self) -> Mapping[str, str]:
        """result → the value that owns its storage"""
        found: dict[str, str] = {}
        for name in self.producers:
            alias = self.values[name].alias_of
            found[name] = found.get(alias, alias) if alias else name
        return found

    @cached_property
    def constants(self) -> frozenset[str]:
        """Weights, and the values that are computed from weights alone."""
        found = {name for name, value in self.values.items() if value.is_constant}
        for node in self.nodes:
            if Trait.RANDOM not in node.traits and found.issuperset(node.reads):
                found.update(node.writes)
        return frozenset(found)

    def table(self) -> Table:
        def row(node: Node) -> Row:
            results = [self.values[name] for name in node.writes]
            sizes = [size for value in results if (size := value.nbytes) is not None]
            cells = (
                node.name,
                node.op,
                ", ".join(value.type for value in results),
                sum(sizes) if len(sizes) == len(results) else None,
                ".".join(node.scope),
            )
            return Row(cells, [r for body in node.subgraphs.values() for r in body.table().rows])

        return Table(
            f"{self.name or 'Graph'}: {counted(len(self.nodes), 'node')}",
            ("node", "op", "result", "bytes", "scope"),
            [row(node) for node in self.nodes],
            {"bytes": format_bytes},
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inputs": list(self.inputs),
            "outputs": list(self.outputs),
            "nodes": [node.to_dict() for node in self.nodes],
            "values": {name: value.to_dict() for name, value in self.values.items()},
        }
