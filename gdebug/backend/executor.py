"""Running a graph one node at a time, on values that stay where the backend holds them."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol, runtime_checkable

from gdebug.errors import CrashError
from gdebug.graph.model import Graph, Node
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window

KERNEL_STATE = threading.RLock()
"""Held by work that borrows the user's module or the process's random generators."""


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
    cut_from: tuple[tuple[Handle, Handle], ...] = ()
    """Each argument that is a part of one of the node's inputs, with that input."""


@dataclass(frozen=True)
class Batch:
    """Nodes that follow one another, to run in one call. None is random or has a body."""

    nodes: Sequence[Node]
    values: Mapping[str, Handle]
    """What they read from outside."""
    seconds: float
    """No node starts later than this."""
    drops: Sequence[Sequence[str]] = ()
    """For each node, the values that are not wanted once the next has run. Empty keeps all."""
    most_bytes: float = inf
    """Where all are kept, no node starts once the results are larger."""
    only_finite: bool = False
    """It ends before the first node that gives a NaN or an Inf."""


@dataclass(frozen=True)
class BatchResult:
    count: int
    """How many of the nodes ran."""
    values: Mapping[str, Handle]
    is_stuck: bool
    """The next one has to run alone, as when it fails."""


class ValuesLostError(CrashError):
    """The process that held a handle's value has ended."""


@runtime_checkable
class Borrowing(Protocol):
    """An executor that reads the model's own weights."""

    def take_weights(self) -> None:
        """A run begins again, with the weights as they are now."""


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


@runtime_checkable
class Batching(Protocol):
    """What an executor adds if a call to it costs much, as a call to another process does."""

    def expect_repeats(self) -> None:
        """Prepare weights as a whole session does. It may change roundings, so call it first."""

    def can_batch(self, node: Node) -> bool: ...

    def run_batch(self, batch: Batch) -> BatchResult:
        """Bit for bit what `run_node` gives. It may end early, and raises for no node's fault."""


@runtime_checkable
class Seeding(Protocol):
    """What an executor adds if it can repeat a random node's numbers for other inputs."""

    def next_draw(self, node: Node, seed: int, earlier: int) -> None:
        """For its next `run_node`. One with a seed of its own is to go on after `earlier` draws."""

    def fix_draws(self, node: Node, seeds: Mapping[str, int]) -> bool:
        """For its next `run_node`, whatever seeds the model states. `seeds` are by node name, for
        those in its bodies too. Returns whether every draw follows from them."""
