"""Stepping a graph in which each of a provider's partitions is one node."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto

from gdebug.backend.capabilities import Inputs
from gdebug.backend.executor import BodyCall, Handle, Placement
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.errors import OptimizerError, RunError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.graph.partitions import NO_REASON, members
from gdebug.tables import counted
from gdebug.workers.process import Worker

_keys = itertools.count()
Cuts = dict[Hashable, tuple[str, ModelFile]]
"""Each partition's model, and the key of its session in the worker."""


class PartitionExecutor(OnnxExecutor):
    """A partition is cut out with its weights, and runs where whole models do: a provider that
    crashes then takes no stepped value with it. The other nodes run on the CPU."""

    def __init__(
        self,
        graph: Graph,
        file: ModelFile,
        inputs: Inputs,
        workers: Callable[[bool], Worker],
        cuts: Cuts,
    ) -> None:
        """`file` has the model that the provider was handed. `workers` gives the one that steps,
        or the other. `cuts` outlast the run, since compiling takes long."""
        program: OnnxProgram = graph.program
        assert program.delegation is not None
        self._folded, self._handed = graph, program.delegation.handed
        super().__init__(self._handed, file, inputs, workers(True), {})
        self._settings, self._reasons = program.settings.plain(), program.delegation.reasons
        self._native = program.delegation.native
        self._runner, self._weights = workers(False), dict[str, Handle]()
        self._cuts, self._strays = cuts, dict[str, int]()

    def given(self, graph: Graph, name: str) -> Handle:
        if graph is not self._folded:
            return super().given(graph, name)
        if name not in self._weights:
            self._weights[name] = super().given(self._handed, name)
        return self._weights[name]

    def can_batch(self, node: Node) -> bool:
        return Trait.DELEGATED not in node.traits and super().can_batch(node)

    def placement(self, node: Node) -> Placement:
        if Trait.DELEGATED in node.traits:
            strays = self._strays.get(node.name, 0) * (not node.subgraphs)
            apart = f"stepped by itself, it has {counted(strays, 'node')} on the CPU"
            return Placement(self._settings.device, apart if strays else "")
        return Placement("cpu", self._reasons.get(node.name, NO_REASON))

    def next_body(
        self,
        node: Node,
        values: Mapping[str, Handle],
        last: BodyCall | None,
        results: Sequence[Handle],
    ) -> BodyCall | Sequence[Handle]:
        if Trait.DELEGATED in node.traits:
            return self.run_node(node, values)
        return super().next_body(node, values, last, results)

    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        if Trait.DELEGATED not in node.traits:
            return super().run_node(node, values)
        # A weight is compiled in, unless the user has replaced it.
        fed = {
            n: h for n, h in values.items() if h is not self._weights.get(n) or n in self._inputs
        }
        if (known := (node.outputs, tuple(fed), tuple(self._inputs))) not in self._cuts:
            key, cut = f"partition {next(_keys)}", self._cut(node, fed)
            self._cuts[known] = key, replace(self._file, model=cut)
            weakref.finalize(self._cuts[known][1], _release, self._runner, key)
        key, file = self._cuts[known]
        ports = (port.name for port in file.model.graph.input)
        feeds = {n: self._inputs[n] if n not in fed else self.fetch(fed[n]) for n in ports}
        arguments = key, file.path, self._settings, feeds
        try:
            results, strays = self._runner.call(f'running "{node.name}"', "run_part", *arguments)
        except OptimizerError as error:
            raise RunError(str(error)) from None
        self._strays[node.name] = strays
        made = [self.put(results[name]) for name in node.writes]
        if Trait.RANDOM in node.traits:
            self._worker.pinned.update(made)
        return made

    def _cut(self, step: Node, values: Mapping[str, Handle]) -> ModelProto:
        source, nodes = self._file.model, members(self._handed, step)
        cut = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        cut.functions.extend(source.functions)
        graph, names = cut.graph, {node.name for node in nodes}
        graph.name = "partition"
        native = [(whole, parts) for whole, parts in self._native if parts <= names]
        spelled_out = {name for _, parts in native for name in parts}
        results = {node.outputs for node in nodes if node.name not in spelled_out}
        graph.node.extend(whole for whole, _ in native)
        graph.node.extend(n for n in source.graph.node if tuple(n.output) in results)
        made = {name for node in nodes for name in node.writes}
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        stored = (protos.stored_names(source.graph) & read.keys()).difference(self._inputs, values)
        graph.initializer.extend(t for t in source.graph.initializer if t.name in stored)
        sparse = source.graph.sparse_initializer
        graph.sparse_initializer.extend(t for t in sparse if t.values.name in stored)
        infos = (*source.graph.value_info, *source.graph.output, *source.graph.input)
        declared = {info.name: info for info in infos}
        for name in (name for name in read if name not in stored):
            if name in declared:
                graph.input.append(declared[name])
            else:
                shape = values[name].shape
                kind = protos.make_type(values[name].dtype, shape and [None] * len(shape))
                graph.input.add(name=name, type=kind)
        for name in step.writes:
            graph.output.add(name=name, type=declared[name].type if name in declared else None)
        inner = (name for node in graph.node for name in node.output if name not in step.writes)
        graph.value_info.extend(declared[name] for name in inner if name in declared)
        return cut


def _release(worker: Worker, key: str) -> None:
    worker.released.append((worker.generation, key))
