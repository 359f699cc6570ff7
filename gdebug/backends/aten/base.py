"""What inference and training share: ATen graphs, FX passes and PyTorch's own kernels."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from gdebug.backend.capabilities import Capabilities, Inputs, Pipeline, Runner
from gdebug.backend.config import Config
from gdebug.backend.measurements import Sample
from gdebug.backend.optimized import Optimized, PrecisionLoss, StageInfo
from gdebug.backend.protocol import BackendInfo, Exported, Reference
from gdebug.backend.reference import written
from gdebug.backends.arrays import to_array
from gdebug.backends.aten import pipeline, running
from gdebug.backends.aten.arena import run_in_arena
from gdebug.backends.aten.capture import OF_ARGUMENT
from gdebug.backends.aten.executor import TorchExecutor, fallbacks
from gdebug.backends.aten.options import AtenOptions
from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.program import AtenProgram, to_graph
from gdebug.backends.aten.shapes import Shapes
from gdebug.backends.aten.tensors import to_python, to_tensor
from gdebug.backends.digest import ends_digest, model_digest, wiring
from gdebug.backends.oversize import check_folding, check_values
from gdebug.backends.pytorch.gpu.tf32 import tf32_on
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.private import has_elements
from gdebug.backends.pytorch.state import is_same_content
from gdebug.cache import Caches
from gdebug.errors import CLOSED, UsageError
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Provenance
from gdebug.limits import Limits

Found = TypeVar("Found")


class AtenBackend(ABC):
    def __init__(
        self, title: str, users: list[pipeline.Listed], caches: Caches, limits: Limits
    ) -> None:
        self._limits = limits
        self._users, self._shapes, self._is_closed = users, Shapes(), False
        self._folded: dict[Hashable, Any] = {}
        caches.on_clear(self._folded.clear)
        self.info = BackendInfo(title, _versions, _choices, runs_in_kernel=True)
        self.can = Capabilities(
            new_inputs=lambda _config, _inputs: {},  # shapes are static, so no size has a name
            run=self._runner,
            step=self._checking(TorchExecutor),
            fallbacks=fallbacks,
            profile=self._checking(running.time_runs),
            measure_memory=self._checking(_measure_memory),
            arena=self._checking(run_in_arena),
            workaround=_workaround,
            custom_passes=self._register,
        )

    @abstractmethod
    def export(self, config: Config) -> Exported: ...

    def _checking(self, run: Callable[..., Found]) -> Callable[..., Found]:
        """For a way to run a graph, which is its first argument."""
        limits = self._limits

        def checked(graph: Graph, *arguments: Any, **options: Any) -> Found:
            check_values(graph, limits)
            return run(graph, *arguments, **options)

        return checked

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError(CLOSED)

    def _options(self, config: Config) -> AtenOptions:
        """As the passes see them."""
        return config.options_as(AtenOptions)

    def _listed(self) -> list[pipeline.Listed]:
        return [*pipeline.CLEANING, *self._users, *pipeline.LOWERING]

    def stages(self, config: Config) -> Sequence[StageInfo]:
        loses = PrecisionLoss.FLOAT if self._options(config).precision else PrecisionLoss.NONE
        return [StageInfo(pipeline.STAGE, tuple(info for info, _ in self._listed()), loses)]

    def _register(self, function: Callable[..., Any], name: str, description: str) -> None:
        built_in = (info.name for info, _ in (*pipeline.CLEANING, *pipeline.LOWERING))
        if name in (pipeline.STAGE, *built_in):
            raise UsageError(f'"{name}" is the name of a built-in pass. Give another as name=.')
        others = [listed for listed in self._users if listed[0].name != name]
        self._users[:] = [*others, pipeline.users_pass(function, name, description)]

    def optimize(self, config: Config, last: Collection[str] = ()) -> Optimized:
        exported = self.export(config).graph
        check_folding(exported, self._limits)
        source: AtenProgram = exported.program
        module = pipeline.copy_of(source.module)
        enabled = [listed for listed in self._listed() if listed[0].name not in config.disabled]
        enabled.sort(key=lambda listed: listed[0].name in last)
        context = Context(
            replace(config, options=self._options(config)), self._shapes, self._folded
        )
        record = pipeline.run_passes(
            module, enabled, context, [info.name for info, _ in self._users]
        )
        graph = self._graph_of(AtenProgram(module, source.inputs, source.device), config)
        origins = {
            node.name: tuple(
                name for name in record.origins.get(node.name, ()) if name in exported.by_name
            )
            for node in graph.nodes
        }
        ends = dict(zip(graph.outputs, exported.outputs, strict=False))
        provenance = Provenance()
        evidence = Evidence(record.counterparts | ends, origins=origins)
        return Optimized(
            link(exported, graph, evidence, provenance),
            provenance,
            fingerprint=None,
            fired=tuple(record.effects),
            effects=record.effects,
            makers=record.makers,
            removers=record.removers,
        )

    def _graph_of(self, program: AtenProgram, config: Config) -> Graph:
        return to_graph(program, self.info.title)

    @contextmanager
    def _runner(self, asked: Pipeline) -> Iterator[Runner]:
        exported = self.export(asked.config).graph
        graph = self.optimize(asked.config, asked.last).graph if asked.optimize else exported
        check_values(graph, self._limits)

        def run(inputs: Inputs) -> Mapping[str, Any]:
            source: AtenProgram = exported.program
            given = {
                name: to_tensor(data, source.device) if isinstance(data, np.ndarray) else data
                for name, data in inputs.values.items()
            }
            writes: dict[str, Any] = {}
            outputs = running.run_whole(graph, given, writes=writes)
            ends = zip(exported.outputs, graph.outputs, strict=False)
            results = {old: outputs[new] for old, new in ends}
            if exported.training is None:
                results |= _left_in(source, {**source.stored, **given}, writes)
            return {name: to_python(data) for name, data in results.items()}

        yield run

    def close(self) -> None:
        self._is_closed = True
        self._folded.clear()


def _left_in(
    source: AtenProgram, before: Mapping[str, Any], writes: Mapping[str, Any]
) -> dict[str, Any]:
    """What a run left where the exported graph writes, and in whatever else it changed."""
    changed = {n for n in writes if n in before and not is_same_content(writes[n], before[n])}
    return {written(n): writes.get(n, before[n]) for n in sorted(source.mutated | changed)}


def exported_for(
    graph: Graph, values: Mapping[str, Any], notices: Sequence[str], reference: Reference
) -> Exported:
    return Exported(
        graph,
        Inputs(values),
        lambda: _digest(graph) + ends_digest(graph),
        notices,
        reference,
        lambda: tf32_on([graph.program.device]),
        digest_of=lambda other: _digest(graph, other),
        constants_digest=lambda: _constants_digest(graph),
    )


def inputs_from(call: Call, graph: Graph) -> dict[str, Any]:
    """For a call with the signature of the one that the graph was recorded on."""
    program: AtenProgram = graph.program
    pairs = zip(program.inputs, call.tensors(), strict=True)
    return {name: tensor.detach().to(program.device) for name, tensor in pairs}


def autocast_precision(device: str) -> str | None:
    """Of the caller's `torch.autocast`, if it is in one."""
    kind = device.partition(":")[0]
    if not torch.is_autocast_enabled(kind):
        return None
    return {dtype: name for name, dtype in LOW.items()}.get(torch.get_autocast_dtype(kind))


def _choices() -> Mapping[str, Sequence[str]]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"device": ["cpu", *([accelerator.type] if accelerator else [])]}


def _versions() -> Mapping[str, str]:
    return {"torch": str(torch.__version__), "python": platform.python_version()}


def _measure_memory(graph: Graph, inputs: Inputs, reuse: bool) -> Sequence[Sample]:
    return [] if reuse else running.watch_allocator(graph, inputs)  # PyTorch plans no reuse


def _workaround(config: Config, guilty: Collection[str]) -> str:
    return f"session.passes.disable({', '.join(map(repr, guilty))})" if guilty else ""


def _paths(graph: Graph) -> set[str | None]:
    """The stored tensors that the model itself has a name for."""
    nodes = graph.program.module.graph.nodes
    return {node.meta.get("gdebug_path") for node in nodes if not node.meta.get(OF_ARGUMENT)}


def _digest(graph: Graph, other: Graph | None = None) -> str:
    """With `other`, of that graph's ops, and of the weights in the order that it lists them."""
    named = _paths(graph)
    stored = graph.program.stored
    names = (name for name in (other.values if other else stored) if name in named)
    weights = (stored[name] for name in names if name in stored and has_elements(stored[name]))
    return model_digest(wiring(other or graph), ([to_array(t).tobytes()] for t in weights))


def _constants_digest(graph: Graph) -> str:
    named = _paths(graph)
    made = (t for name, t in graph.program.stored.items() if name not in named and has_elements(t))
    return model_digest((), ([to_array(tensor).tobytes()] for tensor in made))
