"""Stepping a graph of the compile target. The values stay in the worker."""

from collections.abc import Mapping, Sequence
from typing import Any

from gdebug.backend.executor import Batch, BatchResult, BodyCall, Handle, Placement, ValuesLostError
from gdebug.backends.compile.messages import Asked, Level
from gdebug.errors import CrashError
from gdebug.graph.model import Graph, Node
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window
from gdebug.workers.process import Worker


class WorkerValue:
    __slots__ = ("__weakref__", "_owner", "device", "dtype", "key", "nbytes", "shape")

    def __init__(
        self, described: Sequence[Any], owner: tuple[Worker, int, list[int]] | None
    ) -> None:
        """Without an owner it is an input or a weight, which the worker finds by its key."""
        self.key, self.dtype, self.shape, self.device, self.nbytes = described[:5]
        self._owner = owner
        if owner:
            owner[2][0] += self.nbytes

    @property
    def reference(self) -> Any:
        if self._owner and (
            self._owner[0].generation != self._owner[1] or not self._owner[0].alive
        ):
            raise ValuesLostError("The process that held this value has ended.")
        return self.key

    def __del__(self) -> None:
        if self._owner:
            worker, generation, counted = self._owner
            worker.released.append((generation, self.key))
            counted[0] -= self.nbytes


def _reference(handle: Handle) -> Any:
    assert isinstance(handle, WorkerValue)
    return handle.reference


def _keys(values: Mapping[str, Handle]) -> dict[str, int]:
    """The worker finds inputs and weights by itself."""
    references = {name: _reference(handle) for name, handle in values.items()}
    return {name: key for name, key in references.items() if isinstance(key, int)}


class CompileExecutor:
    def __init__(self, worker: Worker, asked: Asked, level: Level, keeps: object) -> None:
        """`keeps` owns the files that `asked` names."""
        self._worker, self._address, self._keeps = worker, (asked, level), keeps
        self._bytes, self._device = [0], asked.device
        self._has_crashed = False

    @property
    def held_bytes(self) -> int:
        return self._bytes[0]

    def _held(self, described: Sequence[Any]) -> WorkerValue:
        counted = self._bytes if described[5] else [0]
        return WorkerValue(described, (self._worker, self._worker.generation, counted))

    def given(self, graph: Graph, name: str) -> Handle:
        value, key = graph.values[name], (self._address, name)
        return WorkerValue((key, value.dtype, value.sizes, self._device, value.nbytes or 0), None)

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        fed = _keys(values)
        made = self._worker.call(f"running {node.name}", "run_node", *self._address, node.name, fed)
        return list(map(self._held, made))

    def expect_repeats(self) -> None:
        """Compiled kernels take their weights as they are."""

    def can_batch(self, node: Node) -> bool:
        """The worker ends a batch before any of the user's own code."""
        return not self._has_crashed

    def run_batch(self, batch: Batch) -> BatchResult:
        limits = batch.seconds, batch.most_bytes, batch.only_finite
        asked = [node.name for node in batch.nodes], _keys(batch.values), batch.drops, limits
        try:
            count, is_stuck, made = self._worker.call("", "run_batch", *self._address, *asked)
        except CrashError:
            self._has_crashed = True  # one node at a time, a second crash names its node
            raise ValuesLostError("The process that held the values crashed.") from None
        return BatchResult(count, {name: self._held(it) for name, it in made.items()}, is_stuck)

    def next_body(
        self,
        node: Node,
        values: Mapping[str, Handle],
        last: BodyCall | None,
        results: Sequence[Handle],
    ) -> BodyCall | Sequence[Handle]:
        return self.run_node(node, values)  # control flow is one node, with no body to enter

    def placement(self, node: Node) -> Placement:
        return Placement(self._device)

    def _read(self, method: str, handle: Handle, *more: Any) -> Any:
        return self._worker.call("reading a value", method, _reference(handle), *more)

    def fetch(self, handle: Handle) -> Any:
        return self._read("fetch", handle)

    def put(self, data: Any) -> Handle:
        return self._held(self._worker.call("storing a value", "put", data, self._device))

    def summary(self, handle: Handle) -> Summary:
        found: Summary = self._read("summary", handle, handle.device)
        return found

    def nonfinite(self, handle: Handle) -> Nonfinite:
        found: Nonfinite = self._read("nonfinite", handle)
        return found

    def slice(self, handle: Handle, request: Mapping[str, Any]) -> Window:
        found: Window = self._read("window", handle, dict(request))
        return found

    def plain_layout(self, handle: Handle, layout: str, like: Sequence[int] | None) -> Handle:
        return self._held(self._read("reshape", handle, layout))

    def deviation(self, expected: Handle, actual: Handle, tolerance: Tolerance) -> Deviation:
        found: Deviation = self._read("deviation", expected, _reference(actual), tolerance)
        return found

    def wait(self) -> None:
        """Profiles are taken in the worker, which waits for the device itself."""
