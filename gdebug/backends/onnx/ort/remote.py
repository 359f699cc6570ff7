"""The kernel's references to what the stepping worker holds: tensors and one-node sessions."""

import hashlib
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto, numpy_helper

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.weights import extent_of
from gdebug.backends.onnx.ort.worker.settings import COUNTS, Described, Kinds, NodeModel
from gdebug.errors import RunError
from gdebug.workers.process import Worker


class Remote:
    """A tensor in the worker."""

    __slots__ = (
        "__weakref__",
        "counted",
        "device",
        "dtype",
        "generation",
        "item",
        "key",
        "nbytes",
        "shape",
        "worker",
    )

    def __init__(self, worker: Worker, described: Described, counted: list[int] | None) -> None:
        self.key, self.dtype, self.shape, self.device, self.nbytes, self.item = described
        self.worker, self.generation, self.counted = worker, worker.generation, counted
        if counted is not None:
            counted[0] += self.nbytes

    def __del__(self) -> None:
        self.worker.released.append((self.generation, self.key))
        if self.counted is not None:
            self.counted[0] -= self.nbytes


def put(worker: Worker, data: Any, counted: list[int] | None) -> Remote:
    if isinstance(data, np.ndarray) and data.size == 1 and (dtype := data.dtype.name) in COUNTS:
        key = worker.defer("load_array", data.copy())
        return Remote(worker, (key, dtype, data.shape, "cpu", data.nbytes, data.item()), counted)
    return Remote(worker, worker.call("taking a value", "put", data), counted)


def load(worker: Worker, data: Any) -> Remote:
    """An input or a weight, which the history does not count."""
    if not isinstance(data, TensorProto):
        return put(worker, data, None)
    dtype, shape = protos.dtype_name(data.data_type), tuple(data.dims)
    if dtype is None:
        raise RunError(f'"{data.name}" has the element type {data.data_type}, which is unknown.')
    if extent := extent_of(data):
        key = worker.defer("load", extent.file, extent.offset, dtype, shape)
    elif (array := numpy_helper.to_array(data)).size == 1 and dtype in COUNTS:
        return put(worker, array, None)
    else:
        key = worker.defer("load_array", array)
    return Remote(worker, (key, dtype, shape, "cpu", protos.size_of(data), None), None)


class Kernel:
    """A one-node session. If it holds weights, it is freed with this."""

    def __init__(self, worker: Worker, model: NodeModel) -> None:
        self._worker, self.model = worker, model
        content = model.data + repr(model.settings).encode()
        self.name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
        self.generation = 0
        """Of the worker that was last sent the model."""

    def __del__(self) -> None:
        if self.model.has_weights:
            self._worker.released.append((self.generation, self.name))


_kernels: WeakValueDictionary[tuple[int, NodeModel], Kernel] = WeakValueDictionary()


def kernel_for(worker: Worker, model: NodeModel) -> Kernel:
    key = id(worker), model  # the worker itself would keep its session alive
    return _kernels.get(key) or _kernels.setdefault(key, Kernel(worker, model))


class Family:
    """The sessions of nodes with the same op and settings, by the types of their inputs."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.kernels: dict[Kinds, Kernel] = {}
        self.names: dict[Kinds, str] = {}

    def add(self, kinds: Kinds, model: NodeModel) -> None:
        kernel = kernel_for(self._worker, model)
        self.kernels[kinds], self.names[kinds] = kernel, kernel.name
