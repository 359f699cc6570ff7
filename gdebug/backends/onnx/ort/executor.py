"""Running a graph one node at a time on ONNX Runtime's kernels. Tensors stay in the worker."""

import hashlib
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from gdebug.backend.capabilities import Inputs
from gdebug.backend.executor import BodyCall, Handle, Placement, ValuesLostError
from gdebug.backends.onnx.graph.convert import constant_tensor
from gdebug.backends.onnx.graph.layouts import NCHWC
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.validation import opset_advice
from gdebug.backends.onnx.model.weights import dense, extent_of
from gdebug.backends.onnx.ort import control_flow
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window
from gdebug.workers.process import Worker

_PLACED = "ONNX Runtime has no {} kernel for this op and type, or keeps shape arithmetic on the CPU"
_NO_RANK = "Subgraph must have the shape set"  # a Scan says so only once it runs
_SYNTHETIC = " (The inputs are made up. If they do not suit the model, pass inputs= or dims=.)"


def fallbacks_of(assigned: Mapping[str, str], device: str) -> dict[str, str]:
    return {name: _PLACED.format(device) for name, where in assigned.items() if where != device}


def _reason(error: Exception) -> str:
    """Without the node's name, which is that of a one-node model."""
    return str(error).rpartition("Status Message: ")[2]


class Remote:
    """A tensor in the worker."""

    __slots__ = (
        "__weakref__",
        "counted",
        "device",
        "dtype",
        "generation",
        "key",
        "nbytes",
        "shape",
        "worker",
    )

    def __init__(
        self, worker: Worker, described: tuple[Any, ...], counted: list[int] | None
    ) -> None:
        self.key, self.dtype, self.shape, self.device, self.nbytes = described
        self.worker, self.generation, self.counted = worker, worker.generation, counted
        if counted is not None:
            counted[0] += self.nbytes

    def __del__(self) -> None:
        self.worker.released.append((self.generation, self.key))
        if self.counted is not None:
            self.counted[0] -= self.nbytes


class OnnxExecutor:
    """Nodes with the same op, settings and input types share one session."""

    def __init__(
        self,
        graph: Graph,
        file: ModelFile,
        inputs: Inputs,
        worker: Worker,
        assigned: Mapping[str, str],
    ) -> None:
        self._advice = _SYNTHETIC if inputs.is_synthetic else ""
        self._file, self._inputs, self._worker = file, graph.program.feeds(inputs.values), worker
        self._device: str = graph.program.settings.device
        self._opset = next((o.version for o in file.model.opset_import if not o.domain), 1)
        self._placements = {
            name: Placement(assigned[name], reason)
            for name, reason in fallbacks_of(assigned, self._device).items()
        }
        self._protos: dict[str, NodeProto] = {}
        self._stored: dict[Graph, dict[str, Any]] = {}
        self._owners: dict[str, Graph] = {}
        self._index(graph, file.model.graph)
        self._root = graph
        self._kernels: dict[tuple[Hashable, ...], tuple[str, bytes]] = {}
        self._bytes = [0]

    def _index(self, graph: Graph, proto: onnx.GraphProto) -> None:
        sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        self._stored[graph] = {tensor.name: tensor for tensor in proto.initializer} | sparse
        # By results: ONNX Runtime numbers the nodes that it adds differently from build to build.
        by_results = {tuple(node.output): node for node in proto.node}
        for node in graph.nodes:
            found = by_results.get(node.outputs)
            if found is None or tuple(found.input) != node.inputs:
                raise OptimizerError(
                    f'ONNX Runtime built another graph this time: "{node.name}" differs. '
                    "Call clear_cache() and try again."
                )
            self._protos[node.name], self._owners[node.name] = found, graph
            for key, body in protos.bodies(found) if node.subgraphs else ():
                self._index(node.subgraphs[key], body)

    @property
    def held_bytes(self) -> int:
        return self._bytes[0]

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        return self._worker.call(doing, method, *arguments)

    def _key(self, handle: Any) -> int:
        if handle.generation != self._worker.generation or not self._worker.alive:
            self._file.workspace.check_open()
            raise ValuesLostError(
                "ONNX Runtime's process was restarted, and its values went with it. Try again."
            )
        return int(handle.key)

    def put(self, data: Any) -> Handle:
        return Remote(self._worker, self._call("taking a value", "put", data), self._bytes)

    def given(self, graph: Graph, name: str) -> Handle:
        if graph is self._root and name in self._inputs:
            return self._load(self._inputs[name])
        stored = self._stored[graph][name]
        return self._load(stored if isinstance(stored, TensorProto) else dense(stored))

    def _load(self, data: Any) -> Handle:
        if not isinstance(data, TensorProto):
            return Remote(self._worker, self._call("taking a value", "put", data), None)
        dtype, shape = protos.dtype_name(data.data_type), tuple(data.dims)
        if dtype is None:
            raise RunError(
                f'"{data.name}" has the element type {data.data_type}, which is unknown.'
            )
        if extent := extent_of(data):
            key = self._worker.defer("load", extent.file, extent.offset, dtype, shape)
        else:
            key = self._worker.defer("put", onnx.numpy_helper.to_array(data))
        return Remote(self._worker, (key, dtype, shape, "cpu", protos.size_of(data)), None)

    def placement(self, node: Node) -> Placement:
        return self._placements.get(node.name) or Placement(self._device)

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        proto, handles = self._protos[node.name], [values[name] for name in node.reads]
        if node.op == "Constant" and (tensor := constant_tensor(proto)) is not None:
            return [self._load(tensor)]
        if node.op == "MemcpyToHost":
            moved = self._call("copying to the host", "move", self._key(handles[0]))
            return [Remote(self._worker, moved, self._bytes)]
        if node.op == "MemcpyFromHost":
            proto = helper.make_node("Identity", proto.input, proto.output)
        device = self.placement(node).device
        if device != "cpu":
            try:
                return self._run(node, proto, handles, device)
            except OptimizerError:
                reason = f"ONNX Runtime has no {device} kernel for this op and type"
                self._placements[node.name] = Placement("cpu", reason)
        try:
            return self._run(node, proto, handles, "cpu")
        except OptimizerError as error:
            raise RunError(_reason(error) + opset_advice(self._file.model)) from None
        except RunError as error:
            raise RunError(_reason(error) + self._advice) from None

    def _run(
        self, node: Node, proto: NodeProto, handles: list[Handle], device: str
    ) -> list[Handle]:
        kinds = tuple((handle.dtype, handle.shape and len(handle.shape)) for handle in handles)
        # A seeded generator lives in its session, and a signature only sketches a tensor.
        alone = (
            node.subgraphs
            or node.traits & (Trait.RANDOM | Trait.FILLS)
            or node.domain == "ai.onnx.ml"
        )
        slots = tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
        key = (node.name if alone else node.signature, slots, kinds, device)
        try:
            if key not in self._kernels:
                self._kernels[key] = self._kernel(node, proto, handles, device, exact=False)
            return self._launch(node, self._kernels[key], handles, device)
        except (OptimizerError, RunError) as error:
            if isinstance(error, RunError) and _NO_RANK not in str(error):
                raise
            # Some ops build only with full shapes, or with their weights as constants.
            constants = self._owners[node.name].constants
            fed = [h for name, h in zip(node.reads, handles, strict=True) if name not in constants]
            return self._launch(node, self._kernel(node, proto, handles, device, True), fed, device)

    def _launch(
        self, node: Node, kernel: tuple[str, bytes], handles: Sequence[Handle], device: str
    ) -> list[Handle]:
        doing, keys = f'running "{node.name}"', [self._key(handle) for handle in handles]
        strict = not node.subgraphs  # a body may hold nodes of both kinds
        results = self._call(doing, "run", kernel[0], None, device, strict, keys)
        if results is None:
            results = self._call(doing, "run", *kernel, device, strict, keys)
        made: list[Handle] = [Remote(self._worker, described, self._bytes) for described in results]
        if Trait.RANDOM in node.traits:
            self._worker.pinned.update(made)
        return made

    def _kernel(
        self, node: Node, proto: NodeProto, handles: Sequence[Handle], device: str, exact: bool
    ) -> tuple[str, bytes]:
        """A model of this one node, and a name for it."""
        source, owner = self._file.model, self._owners.get(node.name, self._root)
        model = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        model.functions.extend(source.functions if node.subgraphs else ())
        model.doc_string = uuid.uuid4().hex if Trait.RANDOM in node.traits else ""
        graph = model.graph
        graph.name = "step"
        only = graph.node.add(op_type=proto.op_type, domain=proto.domain, attribute=proto.attribute)
        if proto.overload:
            only.overload = proto.overload
        only.input.extend(name and f"input {at}" for at, name in enumerate(node.inputs))
        only.output.extend(name and f"output {at}" for at, name in enumerate(node.outputs))
        ports = [*filter(None, only.input), *node.captures]
        for port, name, handle in zip(ports, node.reads, handles, strict=True):
            stated = owner.values[name].dtype if name in owner.values else None
            if exact and name in owner.constants:
                graph.initializer.append(onnx.numpy_helper.from_array(self.fetch(handle), port))
            elif handle.dtype == "map" or "map" in (stated or ""):
                graph.input.add(name=port, type=self._declared(name))
            elif (stated or "").startswith("optional") or handle.dtype in ("sequence", "optional"):
                kind = stated or f"{handle.dtype}<float32>"
                graph.input.add(name=port, type=protos.make_type(kind, None))
            else:
                shape = handle.shape if exact else handle.shape and [None] * len(handle.shape)
                graph.input.add(name=port, type=protos.make_type(handle.dtype, shape))
        for port, name in zip(filter(None, only.output), node.writes, strict=True):
            output = graph.output.add(name=port)
            if exact and (dtype := owner.values[name].dtype) and "map" not in dtype:
                output.type.CopyFrom(protos.make_type(dtype, None))
        data = model.SerializeToString()
        return device + hashlib.sha1(data, usedforsecurity=False).hexdigest(), data

    def _declared(self, name: str) -> onnx.TypeProto:
        """A map's handle does not tell the types of its keys and values."""
        graph = self._file.model.graph
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name == name:
                stated: onnx.TypeProto = info.type
                return stated
        raise RunError(f'"{name}" is a map whose type the model does not state.')

    def next_body(
        self,
        node: Node,
        values: Mapping[str, Handle],
        last: BodyCall | None,
        results: Sequence[Handle],
    ) -> BodyCall | Sequence[Handle]:
        found = control_flow.next_body(self, node, values, last, results, self._opset)
        if found is None:
            return self.run_node(node, values)
        if isinstance(found, BodyCall):
            return found
        return [handle for name, handle in zip(node.outputs, found, strict=False) if name]

    def plain_layout(self, handle: Handle, layout: str, like: Sequence[int] | None) -> Handle:
        if handle.shape is None or len(handle.shape) < 3:
            return handle
        if layout == "nhwc":
            return self.put(np.ascontiguousarray(np.moveaxis(self.fetch(handle), -1, 1)))
        channels = (like or handle.shape)[1]
        proto = helper.make_node("ReorderOutput", ["x"], ["y"], domain=NCHWC, channels=channels)
        node = Node("", proto.op_type, ("x",), ("y",), NCHWC, signature=(proto.op_type, channels))
        return self._run(node, proto, [handle], "cpu")[0]

    def fetch(self, handle: Handle) -> Any:
        return self._call("reading a value", "fetch", self._key(handle))

    def summary(self, handle: Handle) -> Summary:
        return self._call("summarizing a value", "summary", self._key(handle))  # type: ignore[no-any-return]

    def nonfinite(self, handle: Handle) -> Nonfinite:
        return self._call("checking a value", "nonfinite", self._key(handle))  # type: ignore[no-any-return]

    def slice(self, handle: Handle, request: Mapping[str, Any]) -> Window:
        return self._call("reading a value", "window", self._key(handle), request)  # type: ignore[no-any-return]

    def deviation(self, expected: Handle, actual: Handle, tolerance: Tolerance) -> Deviation:
        keys = self._key(expected), self._key(actual)
        return self._call("comparing values", "deviation", *keys, tolerance)  # type: ignore[no-any-return]

    def wait(self) -> None:
        # WebGPU's synchronize returns at once. Its queue is in order, so reading back does wait.
        proto = helper.make_node("Neg", ["x"], ["y"])
        node = Node("", "Neg", ("x",), ("y",), signature="fence")
        self.fetch(self._run(node, proto, [self._load(np.zeros(1, np.float32))], self._device)[0])
