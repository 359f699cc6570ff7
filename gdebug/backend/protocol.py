"""What shared code may ask of a framework, and the plain data that crosses that line."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, PlacedRun, Sample
from gdebug.backend.optimized import Optimized, PassInfo
from gdebug.backend.reference import EagerRecord
from gdebug.graph.model import Graph, Node, Trait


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
