"""The nodes of a graph as models of one node each, and its weights in the worker."""

import uuid
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from gdebug.backend.executor import Handle
from gdebug.backends.onnx.graph.convert import constant_tensor
from gdebug.backends.onnx.graph.ops import VIEWS
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.weights import dense
from gdebug.backends.onnx.ort.remote import Family, Kernel, Remote, kernel_for, load
from gdebug.backends.onnx.ort.worker.settings import BatchedNode, NodeModel, SessionSettings
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.workers.process import Worker

_LEAST_PACKED_BYTES = 64 << 10
"""A session of its own takes a millisecond to build, which a smaller weight does not repay."""
_MOST_PACKED_BYTES, _MOST_PACKED_NODES = 2 << 30, 1024
"""Packing copies a weight out of its file. A larger model is stepped from the file."""
_PRODUCTS = Trait.MULTIPLIES | Trait.CONVOLVES
_IN_FLOAT32 = 1
_PACK_NOTHING = ("Conv", "FusedConv", "Einsum")
_shared: WeakValueDictionary[Hashable, "NodeModels"] = WeakValueDictionary()


class Packed(NamedTuple):
    """A node's own session, which holds its weights as a whole session would."""

    kernel: Kernel
    fed: tuple[str, ...]
    weights: tuple[tuple[Graph, str], ...]


class _Stated(NamedTuple):
    dtype: str
    shape: None = None


class NodeModels:
    """Shared by the executors of one graph, so that its next run sets nothing up again."""

    @staticmethod
    def of(graph: Graph, file: ModelFile, worker: Worker) -> "NodeModels":
        key = id(graph), id(file), id(worker)  # the keys would keep their session alive
        return _shared.get(key) or _shared.setdefault(key, NodeModels(graph, file, worker))

    def __init__(self, graph: Graph, file: ModelFile, worker: Worker) -> None:
        self._root, self._file, self._worker = graph, file, worker
        self._on_device = graph.program.settings.plain()
        self.protos: dict[str, NodeProto] = {}
        self._stored: dict[Graph, dict[str, Any]] = {}
        self._owners: dict[str, Graph] = {}
        self._index(graph, file.model.graph)
        self._loaded: dict[Hashable, Remote] = {}
        self._families: dict[Hashable, Family] = {}
        self._batched: dict[tuple[Node, str], BatchedNode] = {}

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
            self.protos[node.name], self._owners[node.name] = found, graph
            for key, body in protos.bodies(found) if node.subgraphs else ():
                self._index(node.subgraphs[key], body)

    def owner(self, node: Node) -> Graph:
        return self._owners.get(node.name, self._root)

    def _present(self, key: Hashable) -> Remote | None:
        found = self._loaded.get(key)
        is_there = found and found.generation == self._worker.generation and self._worker.alive
        return found if is_there else None

    def weight(self, graph: Graph, name: str) -> Handle:
        if not self._present((graph, name)):
            stored = self._stored[graph][name]
            data = stored if isinstance(stored, TensorProto) else dense(stored)
            self._loaded[graph, name] = load(self._worker, data)
        return self._loaded[graph, name]

    def constant(self, node: Node) -> Handle | None:
        """What a Constant node states. None where only its kernel can tell."""
        if not self._present(node):
            if (tensor := constant_tensor(self.protos[node.name])) is None:
                return None
            self._loaded[node] = load(self._worker, tensor)
        return self._loaded[node]

    def family(self, node: Node, device: str) -> Family:
        # A signature only sketches a tensor.
        alone = node.subgraphs or Trait.FILLS in node.traits or node.domain == "ai.onnx.ml"
        slots = tuple(map(bool, node.inputs)), tuple(map(bool, node.outputs))
        key = node.name if alone else node.signature, slots, device
        return self._families.get(key) or self._families.setdefault(key, Family(self._worker))

    def batched(self, node: Node, device: str) -> BatchedNode:
        if (node, device) not in self._batched:
            self._batched[node, device] = self.family(node, device).names, node.reads, node.writes
        return self._batched[node, device]

    @cached_property
    def always_packed(self) -> dict[Node, Packed]:
        """The nodes whose kernels compute in a narrower type only with constant weights."""
        nbits = (node for node in self._root.walk() if node.op == "MatMulNBits")
        narrow = (node for node in nbits if node.attributes.get("accuracy_level", 0) > _IN_FLOAT32)
        return {node: self._pack(node, own) for node in narrow if (own := self._weights_of(node))}

    @cached_property
    def packed(self) -> dict[Node, Packed]:
        """With them, the nodes whose kernels are quicker so."""
        found, total = {}, 0
        for node in self._root.nodes:
            is_product = node.traits & _PRODUCTS and node not in self.always_packed
            if is_product and not node.subgraphs and node.op not in _PACK_NOTHING:
                own = self._weights_of(node)
                if (size := sum(map(protos.size_of, own.values()))) >= _LEAST_PACKED_BYTES:
                    found[node], total = own, total + size
        if total > _MOST_PACKED_BYTES or len(found) > _MOST_PACKED_NODES:
            return self.always_packed
        return {node: self._pack(node, own) for node, own in found.items()} | self.always_packed

    def _weights_of(self, node: Node) -> dict[tuple[Graph, str], TensorProto]:
        """Empty if the type of one of its inputs is not known."""
        owner = self.owner(node)
        if node.name not in self.protos or not all(owner.values[n].dtype for n in node.reads):
            return {}
        places = ((owner if n in self._stored[owner] else self._root, n) for n in node.reads)
        stored = {(graph, n): self._stored[graph].get(n) for graph, n in places}
        return {place: it for place, it in stored.items() if isinstance(it, TensorProto)}

    def _pack(self, node: Node, weights: Mapping[tuple[Graph, str], TensorProto]) -> Packed:
        types = [_Stated(self.owner(node).values[name].dtype or "") for name in node.reads]
        own = {name: tensor for (_, name), tensor in weights.items()}
        model = self.model(node, self.protos[node.name], types, "cpu", own, is_exact=False)
        fed = tuple(name for name in node.reads if name not in own)
        return Packed(kernel_for(self._worker, model), fed, tuple(weights))

    def holds_its_weights(self, packed: Packed, values: Mapping[str, Handle]) -> bool:
        """Not if one of them was replaced."""
        return all(
            values[name] is self._loaded.get((graph, name)) for graph, name in packed.weights
        )

    def model(
        self,
        node: Node,
        proto: NodeProto,
        handles: Sequence[Handle | _Stated],
        device: str,
        constants: Mapping[str, TensorProto],
        is_exact: bool,
    ) -> NodeModel:
        """It takes inputs of any size, unless it `is_exact`."""
        source, owner = self._file.model, self.owner(node)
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
            if name in constants:
                graph.initializer.append(constants[name])
                graph.initializer[-1].name = port
            elif handle.dtype == "map" or "map" in (stated or ""):
                graph.input.add(name=port, type=self._declared(name))
            elif (stated or "").startswith("optional") or handle.dtype in ("sequence", "optional"):
                kind = stated or f"{handle.dtype}<float32>"
                graph.input.add(name=port, type=protos.make_type(kind, None))
            else:
                shape = handle.shape if is_exact else handle.shape and [None] * len(handle.shape)
                graph.input.add(name=port, type=protos.make_type(handle.dtype, shape))
        for port, name in zip(filter(None, only.output), node.writes, strict=True):
            output = graph.output.add(name=port)
            if is_exact and (dtype := owner.values[name].dtype) and "map" not in dtype:
                output.type.CopyFrom(protos.make_type(dtype, None))
        return NodeModel(
            model.SerializeToString(),
            SessionSettings() if device == "cpu" else self._on_device,
            is_strict=not node.subgraphs,  # a body may hold nodes of both kinds
            is_view=node.op in VIEWS and not (node.domain or node.subgraphs or constants),
            multiplies=bool(node.subgraphs or node.traits & _PRODUCTS),
            has_weights=bool(constants) and not is_exact,
        )

    def _declared(self, name: str) -> onnx.TypeProto:
        """A map's handle does not tell the types of its keys and values."""
        graph = self._file.model.graph
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name == name:
                stated: onnx.TypeProto = info.type
                return stated
        raise RunError(f'"{name}" is a map whose type the model does not state.')
