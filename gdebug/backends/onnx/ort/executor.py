"""Running a graph one node at a time on ONNX Runtime's kernels. Tensors stay in the worker."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper
from onnx.numpy_helper import from_array

from gdebug.backend.capabilities import Inputs
from gdebug.backend.executor import Batch, BatchResult, BodyCall, Handle, Placement, ValuesLostError
from gdebug.backends.onnx.graph.layouts import NCHWC
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.model.validation import opset_advice
from gdebug.backends.onnx.ort import control_flow
from gdebug.backends.onnx.ort.draws import Draws
from gdebug.backends.onnx.ort.figure_models import write_figure_models
from gdebug.backends.onnx.ort.node_models import NodeModels, Packed
from gdebug.backends.onnx.ort.remote import Family, Kernel, Remote, load, put
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES, BatchedNode, Kinds, NodeModel
from gdebug.errors import CrashError, OptimizerError, RunError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.tensors.deviation import Deviation, Tolerance
from gdebug.tensors.summary import Nonfinite, Summary
from gdebug.tensors.window import Window
from gdebug.workers.process import Worker

_BUILT_IN = ("", "ai.onnx.ml", "com.microsoft", NCHWC, "com.ms.internal.nhwc")
_NO_RANK = "Subgraph must have the shape set"  # a Scan says so only once it runs
_SYNTHETIC = " (The inputs are made up. If they do not suit the model, pass inputs= or dims=.)"


def _reason(error: Exception) -> str:
    """Without the node's name, which is that of a one-node model."""
    return str(error).rpartition("Status Message: ")[2]


def _kinds(handles: Sequence[Handle]) -> Kinds:
    return tuple((handle.dtype, handle.shape and len(handle.shape)) for handle in handles)


class OnnxExecutor:
    """Nodes with the same op, settings and input types share one session."""

    def __init__(
        self,
        graph: Graph,
        file: ModelFile,
        inputs: Inputs,
        worker: Worker,
        fallbacks: Mapping[str, str],
    ) -> None:
        self._advice = _SYNTHETIC if inputs.is_synthetic else ""
        self._file, self._inputs, self._worker = file, graph.program.feeds(inputs.values), worker
        self._device: str = graph.program.settings.device
        self._opset = next((o.version for o in file.model.opset_import if not o.domain), 1)
        self._placements = {name: Placement("cpu", why) for name, why in fallbacks.items()}
        self._root, self._models = graph, NodeModels.of(graph, file, worker)
        self._draws = Draws(worker)
        self._packed: dict[Node, Packed] = (
            self._models.always_packed if self._device == "cpu" else {}
        )
        self._has_crashed = self._keeps_on_card = False
        self._bytes = [0]
        if self._device != "cpu":
            write_figure_models(file.workspace.folder)

    @property
    def held_bytes(self) -> int:
        return self._bytes[0]

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        return self._worker.call(doing, method, *arguments)

    def _keys(self, handles: Iterable[Any]) -> list[int]:
        generation = self._worker.alive and self._worker.generation
        keys = [handle.key if handle.generation == generation else 0 for handle in handles]
        if 0 in keys:
            self._file.workspace.check_open()
            raise ValuesLostError(
                "ONNX Runtime's process was restarted, and its values went with it. Try again."
            )
        return keys

    def _key(self, handle: Handle) -> int:
        return self._keys([handle])[0]

    def put(self, data: Any) -> Handle:
        return put(self._worker, data, self._bytes)

    def given(self, graph: Graph, name: str) -> Handle:
        if graph is self._root and name in self._inputs:
            return load(self._worker, self._inputs[name])
        weight = self._models.weight(graph, name)
        if self._keeps_on_card and weight.nbytes >= INLINE_BYTES:
            self._worker.defer("keep_on_card", self._key(weight))
        return weight

    def expect_repeats(self) -> None:
        if self._device == "cpu":  # now, while the last run still holds the sessions to share
            self._packed = self._models.packed
        self._keeps_on_card = self._device.startswith("cuda")

    def placement(self, node: Node) -> Placement:
        return self._placements.get(node.name) or Placement(self._device)

    def next_draw(self, node: Node, seed: int, earlier: int) -> None:
        self._draws.aim(node, seed, earlier)

    def fix_draws(self, node: Node, seeds: Mapping[str, int]) -> bool:
        proto = self._models.protos.get(node.name)
        return proto is not None and self._draws.fix(node, proto, seeds)

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        proto = self._models.protos[node.name]
        if Trait.RANDOM in node.traits:
            proto, passed_over = self._draws.prepared(node, proto)
            for _ in range(passed_over):
                self._run_placed(node, proto, values)
        return self._run_placed(node, proto, values)

    def _run_placed(
        self, node: Node, proto: NodeProto, values: Mapping[str, Handle]
    ) -> Sequence[Handle]:
        handles = [values[name] for name in node.reads]
        if node.op == "Constant" and (constant := self._models.constant(node)):
            return [constant]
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
                reason = f"by itself, it does not build on {device}"
                self._placements[node.name] = Placement("cpu", reason)
        try:
            return self._run_packed(node, values) or self._run(node, proto, handles, "cpu")
        except OptimizerError as error:
            raise RunError(_reason(error) + opset_advice(self._file.model)) from None
        except RunError as error:
            raise RunError(_reason(error) + self._advice) from None

    def _packed_for(self, node: Node, values: Mapping[str, Handle]) -> Packed | None:
        packed = self._packed.get(node)
        return packed if packed and self._models.holds_its_weights(packed, values) else None

    def _run_packed(self, node: Node, values: Mapping[str, Handle]) -> list[Handle] | None:
        if packed := self._packed_for(node, values):
            try:
                return self._launch(node, packed.kernel, [values[name] for name in packed.fed])
            except OptimizerError:
                self._packed.pop(node, None)
        return None

    def _run(
        self, node: Node, proto: NodeProto, handles: list[Handle], device: str
    ) -> list[Handle]:
        family, kinds = self._family(node, device), _kinds(handles)
        try:
            if kinds not in family.names:
                family.add(kinds, self._model(node, proto, handles, device, None))
            return self._launch(node, family.kernels[kinds], handles)
        except (OptimizerError, RunError) as error:
            if isinstance(error, RunError) and _NO_RANK not in str(error):
                raise
            # Some ops build only with full shapes, or with their weights as constants.
            reads = dict(zip(node.reads, handles, strict=True))
            known = self._models.owner(node).constants
            constants = {n: from_array(self.fetch(h)) for n, h in reads.items() if n in known}
            model = self._model(node, proto, handles, device, constants)
            fed = [reads[name] for name in node.reads if name not in constants]
            return self._launch(node, Kernel(self._worker, model), fed)

    def _family(self, node: Node, device: str) -> Family:
        if Trait.RANDOM in node.traits:
            return self._draws.family(node, device)
        return self._models.family(node, device)

    def _model(
        self,
        node: Node,
        proto: NodeProto,
        handles: Sequence[Handle],
        device: str,
        constants: Mapping[str, TensorProto] | None,
    ) -> NodeModel:
        """With `constants`, it states full shapes too."""
        is_exact = constants is not None
        return self._models.model(node, proto, handles, device, constants or {}, is_exact)

    def _launch(self, node: Node, kernel: Kernel, handles: Sequence[Handle]) -> list[Handle]:
        doing, keys = f'running "{node.name}"', self._keys(handles)
        results = self._call(doing, "run", kernel.name, None, keys) if kernel.generation else None
        if results is None:
            kernel.generation = self._worker.generation
            results = self._call(doing, "run", kernel.name, kernel.model, keys)
        made: list[Handle] = [Remote(self._worker, described, self._bytes) for described in results]
        if Trait.RANDOM in node.traits:
            self._worker.pinned.update(made)
        return made

    def can_batch(self, node: Node) -> bool:
        # A custom op may have state or side effects, so it never runs ahead, or is passed over.
        return not self._has_crashed and node.op != "MemcpyToHost" and node.domain in _BUILT_IN

    def run_batch(self, batch: Batch) -> BatchResult:
        values, steps, constants = batch.values, [], {}
        unsent: list[Kernel] = []
        for node in batch.nodes:
            step: BatchedNode
            if node.op == "Constant" and (constant := self._models.constant(node)):
                constants[node.outputs[0]] = constant
                step = None, (), node.outputs
            elif packed := self._packed_for(node, values):
                step = packed.kernel.name, packed.fed, node.writes
                if packed.kernel.generation != self._worker.generation:
                    unsent.append(packed.kernel)
            else:
                placed = self._placements.get(node.name)
                step = self._models.batched(node, placed.device if placed else self._device)
            steps.append(step)
        fed_all = {**values, **constants}
        feeds = dict(zip(fed_all, self._keys(fed_all.values()), strict=True))
        limits = batch.seconds, batch.most_bytes, batch.only_finite
        try:
            for kernel in unsent:
                kernel.generation = self._worker.generation
            if unsent:
                self._call("", "pack", {kernel.name: kernel.model for kernel in unsent})
            count, is_stuck, made = self._call("", "run_batch", steps, feeds, batch.drops, limits)
        except CrashError:
            self._has_crashed = True  # one node at a time, a second crash names its node
            raise ValuesLostError("ONNX Runtime crashed, and its values went with it.") from None
        results = {name: Remote(self._worker, it, self._bytes) for name, it in made.items()}
        return BatchResult(count, constants | results, is_stuck)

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
        key = self._key(handle)
        if isinstance(handle, Remote) and handle.item is not None:
            return np.full(handle.shape or (), handle.item, handle.dtype)
        return self._call("reading a value", "fetch", key)

    def summary(self, handle: Handle) -> Summary:
        return self._call("summarizing a value", "summary", self._key(handle))  # type: ignore[no-any-return]

    def nonfinite(self, handle: Handle) -> Nonfinite:
        return self._call("checking a value", "nonfinite", self._key(handle))  # type: ignore[no-any-return]

    def slice(self, handle: Handle, request: Mapping[str, Any]) -> Window:
        return self._call("reading a value", "window", self._key(handle), request)  # type: ignore[no-any-return]

    def deviation(self, expected: Handle, actual: Handle, tolerance: Tolerance) -> Deviation:
        keys = self._keys([expected, actual])
        return self._call("comparing values", "deviation", *keys, tolerance)  # type: ignore[no-any-return]

    def wait(self) -> None:
        # WebGPU's synchronize returns at once. Its queue is in order, so reading back does wait.
        proto = helper.make_node("Neg", ["x"], ["y"])
        node = Node("", "Neg", ("x",), ("y",), signature="fence")
        zero = load(self._worker, np.zeros(1, np.float32))
        self.fetch(self._run(node, proto, [zero], self._device)[0])
