"""Running nodes, on values that stay in the worker."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gdebug.backends.compile.private.hooks import is_hurried
from gdebug.backends.compile.worker.graphs.assembly import Assembled
from gdebug.backends.compile.worker.graphs.between import Past
from gdebug.backends.compile.worker.graphs.routines import (
    plain_tensors,
    variable_for,
    with_own_storage,
)
from gdebug.backends.compile.worker.model import as_array
from gdebug.backends.pytorch.arrays import from_array
from gdebug.backends.pytorch.private import storage_id
from gdebug.errors import RunError
from gdebug.graph.model import Value
from gdebug.tensors.summary import count_nonfinite

Described = tuple[int, str, tuple[int, ...] | None, str, int, bool]
"""key, dtype, shape, device, bytes, and whether those are in a new storage"""


class ValueStore:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._put: set[int] = set()
        self._keys = itertools.count()

    def keep(self, data: Any, is_new: bool = True) -> Described:
        self._values[key := next(self._keys)] = data
        if isinstance(data, Past):
            return key, "uint8", (0,), "cpu", 0, False
        variable, device = variable_for(data), str(getattr(data, "device", "cpu"))
        size = sum(tensor.numel() * tensor.element_size() for tensor in plain_tensors(data))
        dtype = variable.dtype or ("sequence" if isinstance(data, list | tuple) else "object")
        return key, dtype, variable.shape, device.removesuffix(":0"), size, is_new

    def put(self, data: Any, device: str) -> Described:
        described = self.keep(_from_python(data, device))
        self._put.add(described[0])
        return described

    def free(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._values.pop(key, None)
            self._put.discard(key)

    def get(self, key: int) -> Any:
        return self._values[key]

    def run(self, program: Assembled, node: str, fed: Mapping[str, int]) -> Sequence[Described]:
        """`fed` lacks the inputs and weights that the user has not replaced."""
        step = program.steps[node]
        variables = {
            name: self._values[fed[value]] if value in fed else program.given[value]
            for name, value in step.reads.items()
        }
        for name, value in step.reads.items():
            if fed.get(value) in self._put:
                variables[name] = _laid_out(variables[name], program.graph.values[value])
        old = {storage_id(it) for it in variables.values() if isinstance(it, torch.Tensor)}
        if step.copies:
            variables = with_own_storage(variables, [variables[name] for name in step.copies])
        with torch.no_grad():
            step.run(variables)
        found = []
        for data in (variables.get(name) for name in step.gives):
            own = set(map(storage_id, plain_tensors(data)))
            found.append(self.keep(data, is_new=not own <= old))
            old |= own
        return found

    def run_batch(
        self,
        program: Assembled,
        nodes: Sequence[str],
        fed: Mapping[str, int],
        drops: Sequence[Sequence[str]],
        limits: tuple[float, float, bool],
    ) -> tuple[int, bool, dict[str, Described]]:
        """How many of the nodes ran, whether the next must run alone, and the results left."""
        seconds, room, only_finite = limits
        deadline, keys = time.perf_counter() + seconds, dict(fed)
        made: dict[str, Described] = {}
        for count, node in enumerate(nodes):
            if count and (room < 0 or is_hurried() or time.perf_counter() > deadline):
                return count, False, made
            if not program.steps[node].is_pure:
                return count, True, made
            try:
                results = self.run(program, node, keys)
            except Exception:  # it fails again when it runs alone, and is reported then
                return count, True, made
            if only_finite and not all(self._is_finite(key) for key, *_ in results):
                self.free(key for key, *_ in results)
                return count, True, made
            for name, result in zip(program.steps[node].gives.values(), results, strict=True):
                made[name], keys[name] = result, result[0]
                room -= 0 if drops else result[4] * result[5]
            if drops and count:
                self.free(made.pop(name)[0] for name in drops[count - 1] if name in made)
        return len(nodes), False, made

    def _is_finite(self, key: int) -> bool:
        return not any(count_nonfinite(fetched(self._values[key])))


def fetched(data: Any) -> Any:
    return np.zeros(0, np.uint8) if isinstance(data, Past) else as_array(data)


def _from_python(data: Any, device: str) -> Any:
    if isinstance(data, list):
        return [_from_python(item, device) for item in data]
    return from_array(data, torch.device(device))


def _laid_out(data: Any, value: Value) -> Any:
    """A value that the user gave, as a kernel takes for granted that it is."""
    if not isinstance(data, torch.Tensor) or value.sizes is None:
        return data
    if data.shape != value.sizes:
        raise RunError(f'It was compiled for "{value.name}" to be {value.type}.')
    if value.strides is None or 0 in value.strides:
        return data.contiguous()
    return data.new_empty_strided(value.sizes, value.strides).copy_(data)
