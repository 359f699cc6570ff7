"""Running ATen nodes one at a time. A node that writes to a tensor is given a copy of it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gdebug.backend.capabilities import Inputs
from gdebug.backend.executor import KERNEL_STATE, BodyCall, Handle, Placement
from gdebug.backends.aten import tensors
from gdebug.backends.aten.program import AtenProgram, bound, dtype_name
from gdebug.backends.aten.running import invoke, synchronize
from gdebug.backends.pytorch.private import storage_id
from gdebug.backends.pytorch.randomness import own_randomness
from gdebug.backends.pytorch.sharing import over_copied_storage
from gdebug.backends.pytorch.state import is_plain, quick_stamp
from gdebug.errors import UsageError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.progress import holding
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window, cut_window


class Held:
    """A tensor, or the plain number that an op such as `item` gives."""

    __slots__ = ("__weakref__", "counted", "data", "nbytes")

    def __init__(self, data: Any, counted: list[int] | None = None) -> None:
        self.data, self.counted = data, counted
        self.nbytes = data.numel() * data.element_size() if isinstance(data, torch.Tensor) else 0
        if counted is not None:
            counted[0] += self.nbytes

    def __del__(self) -> None:
        if self.counted is not None:
            self.counted[0] -= self.nbytes

    @property
    def dtype(self) -> str:
        is_tensor = isinstance(self.data, torch.Tensor)
        return dtype_name(self.data.dtype) if is_tensor else type(self.data).__name__

    @property
    def shape(self) -> tuple[int, ...] | None:
        return tuple(self.data.shape) if isinstance(self.data, torch.Tensor) else None

    @property
    def device(self) -> str:
        return tensors.device_of(self.data)


def _data(handle: Handle) -> Any:
    assert isinstance(handle, Held)
    return handle.data


class TorchExecutor:
    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self._program: AtenProgram = graph.program
        with holding(KERNEL_STATE):
            self._given = self._program.given(inputs.values)
        self._bytes, self._seeds = [0], dict[Node, int]()
        stored = (graph.values[name] for name in self._program.stored if name in graph.values)
        self._has_folded = any(value.origin != value.name for value in stored)
        self._weights = self._stamped()

    def _stamped(self) -> dict[int, tuple[str, torch.Tensor, Hashable]]:
        with holding(KERNEL_STATE):
            weights = ((n, t) for n, t in self._program.stored.items() if is_plain(t) and t.numel())
            return {storage_id(t): (name, t, quick_stamp(t)) for name, t in weights}

    def take_weights(self) -> None:
        now = self._stamped()
        if self._has_folded and any(now[key][2] != old[2] for key, old in self._weights.items()):
            raise UsageError(
                "The weights were written to since passes folded some into this graph. Start "
                "another run."
            )
        self._weights = now

    @property
    def held_bytes(self) -> int:
        return self._bytes[0]

    def given(self, graph: Graph, name: str) -> Handle:
        return Held(self._given[name])

    def next_draw(self, node: Node, seed: int, earlier: int) -> None:
        self._seeds[node] = seed

    def fix_draws(self, node: Node, seeds: Mapping[str, int]) -> bool:
        self._seeds[node] = seeds[node.name]
        return True

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        step = self._program.steps[node.name]
        fed = {name: _data(handle) for name, handle in values.items()}
        self._check_weights(fed.values())
        if step.written:
            fed = over_copied_storage(fed, step.written)
        is_random, seed = Trait.RANDOM in node.traits, self._seeds.pop(node, None)
        randomness = own_randomness(self._program.device, is_random, seed)
        with holding(KERNEL_STATE), torch.no_grad(), randomness:
            results = invoke(step, fed)
        results += [fed[before] for before, _ in step.renewed]
        old = {
            storage_id(data)
            for data in map(_data, values.values())
            if isinstance(data, torch.Tensor)
        }
        return [
            Held(
                data,
                self._bytes
                if isinstance(data, torch.Tensor) and storage_id(data) not in old
                else None,
            )
            for data in results
        ]

    def _check_weights(self, fed: Iterable[Any]) -> None:
        """They are borrowed, and a run on old and new ones would give the results of neither."""
        storages = (storage_id(data) for data in fed if isinstance(data, torch.Tensor))
        for name, weight, stamp in filter(None, map(self._weights.get, storages)):
            with holding(KERNEL_STATE):
                if quick_stamp(weight) != stamp:
                    raise UsageError(f'"{name}" was written to since this run began. Restart it.')

    def next_body(
        self,
        node: Node,
        values: Mapping[str, Handle],
        last: BodyCall | None,
        results: Sequence[Handle],
    ) -> BodyCall | Sequence[Handle]:
        if last is not None:
            return results[: len(node.writes)]
        arguments, _ = bound(self._program.steps[node.name], values)
        keys = list(node.subgraphs)
        if self._program.steps[node.name].written:  # only a whole call renews the outer aliases
            return self.run_node(node, values)
        if node.op == "cond":
            test = arguments[0]
            taken = _data(test) if isinstance(test, Held) else test
            return BodyCall(keys[0 if taken else 1], tuple(arguments[3]))
        if node.op == "wrap_with_set_grad_enabled":
            return BodyCall(keys[0], tuple(arguments[2:]))
        return self.run_node(node, values)

    def placement(self, node: Node) -> Placement:
        return _placement(self._program, node)

    def fetch(self, handle: Handle) -> Any:
        return tensors.to_python(_data(handle))

    def put(self, data: Any) -> Handle:
        return Held(tensors.to_tensor(data, self._program.device), self._bytes)

    def summary(self, handle: Handle) -> Summary:
        return tensors.summary_of(_data(handle))

    def nonfinite(self, handle: Handle) -> Nonfinite:
        return tensors.count_nonfinite(_data(handle))

    def slice(self, handle: Handle, request: Mapping[str, Any]) -> Window:
        data = _data(handle)
        data = data if isinstance(data, torch.Tensor) else tensors.to_python(data)
        return cut_window(data, **request, to_host=tensors.to_python)

    def plain_layout(self, handle: Handle, layout: str, like: Sequence[int] | None) -> Handle:
        return handle  # strides never change the order in which a tensor is indexed

    def deviation(self, expected: Handle, actual: Handle, tolerance: Tolerance) -> Deviation:
        return deviation(self.fetch(expected), self.fetch(actual), tolerance)

    def wait(self) -> None:
        synchronize(self._program.device)


def _placement(program: AtenProgram, node: Node) -> Placement:
    asked, form = program.device, program.forms.get(next(iter(node.writes), ""))
    if form is None or form.device.type == asked.type:
        return Placement(tensors.device_name(asked))
    return Placement(str(form.device), "the model itself puts this value there")


def fallbacks(graph: Graph) -> dict[str, str]:
    return {n.name: why for n in graph.walk() if (why := _placement(graph.program, n).reason)}
