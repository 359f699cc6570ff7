"""What shared code may ask of a framework, and the plain data that crosses that line."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from gdebug.graph.model import Graph, Node, Provenance, Trait
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window


@dataclass(frozen=True)
class Spec:
    """One specialization of a model. Frozen, because it is the cache key."""

    disabled: frozenset[str] = frozenset()
    target: str = "onnx"
    device: str = "cpu"
    train: bool = False
    precision: str | None = None
    dims: tuple[tuple[str, int], ...] = ()
    level: str = "all"
    order: str = "default"
    allow: frozenset[str] = frozenset()
    block: frozenset[str] = frozenset()
    recompute: frozenset[str] = frozenset()
    """What a training step computes again instead of keeping."""
    cast_strategy: str = "FLOOD_FILL"
    cast_level: int = 1
    layer_norm_fp32: bool = True
    shapes: str = "static"
    trainable: frozenset[str] | None = None
    """None leaves it to the model."""
    revision: int = 0
    """Goes up when weights that are only borrowed are written to."""


@dataclass(frozen=True)
class PassInfo:
    name: str
    stage: str
    description: str
    default: bool = True
    inside: str | None = None
    """The pass that holds this rule. Such a rule reports nothing, and shows only by its effect."""
    required: bool = False
    """The runtime runs it even when it is switched off."""
    tidies: bool = False
    """It keeps the model valid after other passes."""


@dataclass(frozen=True)
class Effect:
    """The nodes that a pass removes and adds, counted by op."""

    removed: Mapping[str, int]
    added: Mapping[str, int]
    note: str = ""

    @property
    def nodes(self) -> int:
        """The change in the number of nodes."""
        return sum(self.added.values()) - sum(self.removed.values())

    def __str__(self) -> str:
        parts = [f"−{count} {op}" for op, count in self.removed.items()]
        parts += [f"+{count} {op}" for op, count in self.added.items()]
        return ", ".join(parts) or self.note


@dataclass(frozen=True)
class Optimized:
    """An optimized graph, with what the optimizer itself told of its work."""

    graph: Graph
    provenance: Provenance
    fingerprint: str
    """Equal for two results only if they are the same model."""
    fired: tuple[str, ...] = ()
    """The passes that reported a change, in the order in which they ran."""
    effects: Mapping[str, Effect] = field(default_factory=dict)
    """Of the passes that could be watched at work. The others' are found by switching them off."""
    makers: Mapping[str, str] = field(default_factory=dict)
    """optimized node → pass, where that was seen"""
    removers: Mapping[str, str] = field(default_factory=dict)
    """exported node → pass, where that was seen"""
    rewritten: frozenset[str] = frozenset()
    """The nodes that passes made or changed unwatched."""
    pairs: Mapping[str, str] | None = None
    """right node → left node, where names do not tell which are the same"""
    rules: tuple[str, ...] | None = None
    """The hidden rules that fired, where that is known already."""


@dataclass(frozen=True)
class Placement:
    """Where a node runs, and why not on the device that was asked for."""

    device: str
    reason: str = ""


class Handle(Protocol):
    """A value that an executor holds. Its storage is freed when the last reference goes."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...] | None: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class BodyCall:
    """One run of a subgraph: a branch, or an iteration of a loop."""

    key: str
    arguments: tuple[Handle, ...]
    iteration: int | None = None
    carry: Any = None
    """Whatever the executor needs for the next iteration."""


class Executor(Protocol):
    """Runs the nodes of one graph, one at a time."""

    @property
    def held_bytes(self) -> int:
        """Bytes in the node results that are still referenced."""

    def given(self, graph: Graph, name: str) -> Handle:
        """An input or a weight of the graph or of one of its subgraphs."""

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        """The results for `node.writes`, given `node.reads`. Inputs are never changed."""

    def next_body(
        self,
        node: Node,
        values: Mapping[str, Handle],
        last: BodyCall | None,
        results: Sequence[Handle],
    ) -> BodyCall | Sequence[Handle]:
        """The subgraph that runs after `last` gave `results` or, at the end, the node's results."""

    def placement(self, node: Node) -> Placement: ...
    def fetch(self, handle: Handle) -> Any: ...
    def put(self, data: Any) -> Handle: ...
    def summary(self, handle: Handle) -> Summary: ...
    def nonfinite(self, handle: Handle) -> Nonfinite: ...
    def slice(self, handle: Handle, request: Mapping[str, Any]) -> Window: ...

    def plain_layout(self, handle: Handle, layout: str, like: Sequence[int] | None) -> Handle:
        """A value that is stored in `layout`, in the order of the exported graph."""

    def deviation(self, expected: Handle, actual: Handle, tolerance: Tolerance) -> Deviation:
        """Either handle may come from another executor of the same backend."""

    def wait(self) -> None:
        """Return once the device has finished all that it was given."""


@dataclass(frozen=True)
class Sample:
    """One execution of one node within a whole run."""

    node: str | None
    """None for work that the runtime added and the graph does not show."""
    op: str
    start: float
    seconds: float
    device: str
    bytes_in_use: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Measurement:
    """Whole runs of a graph. The first run stands apart."""

    setup_seconds: float
    first_run_seconds: float
    run_seconds: tuple[float, ...]
    runs: tuple[tuple[Sample, ...], ...]
    allocation_seconds: float | None = None
    has_waited: bool = False
    """Each sample waited for its device to finish."""


@dataclass(frozen=True)
class PlacedRun:
    """A run that wrote into planned storage, beside a normal one."""

    expected: Mapping[str, Any]
    outputs: Mapping[str, Any]
    placed: tuple[str, ...]
    still_held: tuple[str, ...]


@dataclass(frozen=True)
class ModuleOutput:
    """Some elements of what one call of a module returned in eager mode."""

    scope: str
    shape: tuple[int, ...]
    stride: int
    sample: Any


@dataclass(frozen=True)
class EagerRecord:
    """What the model gave in its own framework, before any export."""

    outputs: Mapping[str, Any]
    modules: Sequence[ModuleOutput]
    gradients: Mapping[str, Any] = field(default_factory=dict)
    """By parameter, where the exported graph is only the forward pass."""
    tf32: Trait = Trait.NONE
    """The ops that ran in TF32."""


class Backend(Protocol):
    """One model in one framework."""

    @property
    def title(self) -> str: ...

    @property
    def runs_in_kernel(self) -> bool:
        """Whether its work shares global state, such as random generators, with the user's code."""

    def notices(self) -> Sequence[str]:
        """What the user should know about this set-up, such as a stage that is missing."""

    def choices(self) -> Mapping[str, Sequence[str]]:
        """The values that each setting can take here."""

    def resolve(self, spec: Spec) -> Spec:
        """`spec` in its one spelling, or an error that says why it cannot be had."""

    def specialize(self, spec: Spec) -> Spec:
        """`spec` with what the caller's present context adds to it."""

    def tf32(self, spec: Spec) -> Trait:
        """The ops whose float32 factors the device rounds to TF32."""

    def register(self, function: Callable[..., Any], name: str, description: str) -> None:
        """Add a pass of the user's own."""

    def run_in_arena(self, graph: Graph, offsets: Mapping[str, int], size: int) -> PlacedRun: ...
    def export(self, spec: Spec) -> Graph: ...
    def passes(self) -> Sequence[PassInfo]: ...
    def optimize(self, spec: Spec) -> Optimized: ...
    def save(self, spec: Spec, path: Path) -> None: ...
    def executor(self, graph: Graph) -> Executor: ...

    def measure(self, graph: Graph, warmup: int, repeats: int) -> Measurement:
        """Time whole runs."""

    def measure_memory(self, graph: Graph, reuse: bool) -> Sequence[Sample]:
        """One whole run, with the allocator's count after each node."""

    def trial(
        self, spec: Spec, optimize: bool = True, last: Collection[str] = ()
    ) -> Mapping[str, Any]:
        """The outputs of one whole run as in production, by their names in the exported graph.

        The passes in `last` are held back, and run alone on the result of the others.
        """

    def eager(self, spec: Spec) -> EagerRecord | None: ...

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> "Backend":
        """A model of only these exported nodes. `values` holds what they read from outside."""

    def workaround(self, spec: Spec, guilty: Collection[str]) -> str:
        """Code that avoids these passes, for use without gdebug."""

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        """Write the model, its inputs and a script that shows the fault without gdebug."""

    def digest(self, spec: Spec) -> str:
        """A hash of the model's ops and weights."""

    def versions(self) -> Mapping[str, str]: ...
    def clear_cache(self) -> None: ...
    def close(self) -> None: ...


LEVEL_VARIABLE, CONFIG_VARIABLE = "ORTMODULE_MEMORY_OPT_LEVEL", "ORTMODULE_MEMORY_OPT_CONFIG"
WITHIN_LAYERS = "within layers"
"""In a runtime's plan: its clusters end at the bounds of each layer."""


@dataclass(frozen=True)
class Cluster:
    """A pattern that a runtime's own memory optimizer offers to recompute."""

    id: str
    strategy: int
    count: int
    stated_bytes: int | None
    formula: str
    saved_bytes: int = 0
    """How much less the graph that it builds keeps for the backward pass."""
    flops: int = 0


class TrainingBackend(Backend, Protocol):
    """A backend whose optimized graph is one training step under `spec.recompute`."""

    def clusters(self, spec: Spec, within_layers: bool) -> Sequence[Cluster] | None:
        """None where gdebug plans by itself: `spec.recompute` then names values to drop."""

    def formulas(self, spec: Spec) -> Mapping[str, str]:
        """The bytes of forward values in terms of the input sizes, where those are known."""

    def default_plan(self) -> tuple[str, int, str]:
        """A configuration and a level to begin with, and where they come from."""

    def apply(self, spec: Spec) -> Any:
        """A module that trains with the plan."""

    def checkpoint_caveats(self) -> Sequence[str]:
        """Lines that `torch.utils.checkpoint` code for this model must begin with."""
