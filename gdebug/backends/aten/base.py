"""What inference and training share: ATen graphs, FX passes and PyTorch's own kernels."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from gdebug.backend.executor import Executor
from gdebug.backend.measurements import Measurement, PlacedRun, Sample
from gdebug.backend.optimized import Optimized, PassInfo
from gdebug.backend.protocol import Spec
from gdebug.backends.arrays import to_array
from gdebug.backends.aten import pipeline, running
from gdebug.backends.aten.arena import run_in_arena
from gdebug.backends.aten.executor import TorchExecutor
from gdebug.backends.aten.passes.context import Context
from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.program import AtenProgram, to_graph
from gdebug.backends.aten.shapes import Shapes
from gdebug.backends.aten.tensors import to_python
from gdebug.backends.digest import model_digest, wiring
from gdebug.backends.pytorch.private import has_elements
from gdebug.backends.pytorch.tf32 import tf32_on
from gdebug.errors import UsageError
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Provenance, Trait


class AtenBackend(ABC):
    runs_in_kernel = True

    def __init__(self, title: str, users: list[pipeline.Listed]) -> None:
        self.title, self._users = title, users
        self._shapes = Shapes()
        self._folded: dict[Hashable, Any] = {}
        self._notices: Sequence[str] = ()
        self._is_closed = False

    @abstractmethod
    def export(self, spec: Spec) -> Graph: ...

    def notices(self) -> Sequence[str]:
        return self._notices

    def choices(self) -> Mapping[str, Sequence[str]]:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return {
            "device": ["cpu", *([accelerator.type] if accelerator else [])],
            "precision": ["fp32", *LOW],
        }

    @staticmethod
    def _check_settings(spec: Spec) -> None:
        if (spec.level, spec.order) != (Spec.level, Spec.order):
            raise UsageError('level= and order= are ONNX Runtime\'s, and need target="onnx".')

    @staticmethod
    def _with_autocast(spec: Spec) -> Spec:
        kind = spec.device.partition(":")[0]
        if spec.precision is not None or not torch.is_autocast_enabled(kind):
            return spec
        names = {dtype: name for name, dtype in LOW.items()}
        return replace(spec, precision=names.get(torch.get_autocast_dtype(kind)))

    def tf32(self, spec: Spec) -> Trait:
        return tf32_on([self.export(spec).program.device])

    def _listed(self) -> list[pipeline.Listed]:
        return [*pipeline.CLEANING, *self._users, *pipeline.LOWERING]

    def passes(self) -> Sequence[PassInfo]:
        return [info for info, _ in self._listed()]

    def register(self, function: Callable[..., Any], name: str, description: str) -> None:
        if name in (
            pipeline.STAGE,
            *(info.name for info, _ in (*pipeline.CLEANING, *pipeline.LOWERING)),
        ):
            raise UsageError(f'"{name}" is the name of a built-in pass. Give another as name=.')
        others = [listed for listed in self._users if listed[0].name != name]
        self._users[:] = [*others, pipeline.users_pass(function, name, description)]

    def optimize(self, spec: Spec, last: Collection[str] = ()) -> Optimized:
        exported = self.export(spec)
        source: AtenProgram = exported.program
        module = pipeline.copy_of(source.module)
        enabled = [listed for listed in self._listed() if listed[0].name not in spec.disabled]
        enabled.sort(key=lambda listed: listed[0].name in last)
        context = Context(spec, self._shapes, self._folded)
        record = pipeline.run_passes(
            module, enabled, context, [info.name for info, _ in self._users]
        )
        graph = self._graph_of(AtenProgram(module, source.inputs, source.device), spec)
        origins = {
            node.name: tuple(
                name for name in record.origins.get(node.name, ()) if name in exported.by_name
            )
            for node in graph.nodes
        }
        counterparts = record.counterparts | dict(
            zip(graph.outputs, exported.outputs, strict=False)
        )
        provenance = Provenance()
        graph = link(exported, graph, Evidence(counterparts, origins=origins), provenance)
        return Optimized(
            graph,
            provenance,
            "",
            tuple(record.effects),
            record.effects,
            record.makers,
            record.removers,
        )

    def _graph_of(self, program: AtenProgram, spec: Spec) -> Graph:
        return to_graph(program, self.title)

    def executor(self, graph: Graph) -> Executor:
        return TorchExecutor(graph)

    def measure(self, graph: Graph, warmup: int, repeats: int) -> Measurement:
        return running.time_runs(graph, warmup, repeats)

    def measure_memory(self, graph: Graph, reuse: bool) -> Sequence[Sample]:
        return [] if reuse else running.watch_allocator(graph)  # PyTorch plans no reuse of its own

    def run_in_arena(self, graph: Graph, offsets: Mapping[str, int], size: int) -> PlacedRun:
        return run_in_arena(graph, offsets, size)

    def trial(
        self, spec: Spec, optimize: bool = True, last: Collection[str] = ()
    ) -> Mapping[str, Any]:
        exported = self.export(spec)
        graph = self.optimize(spec, last).graph if optimize else exported
        outputs = running.run_whole(graph)
        return {
            old: to_python(outputs[new])
            for old, new in zip(exported.outputs, graph.outputs, strict=False)
        }

    def workaround(self, spec: Spec, guilty: Collection[str]) -> str:
        return f"session.passes.disable({', '.join(map(repr, guilty))})" if guilty else ""

    def digest(self, spec: Spec) -> str:
        graph = self.export(spec)
        named = {node.meta.get("gdebug_path") for node in graph.program.module.graph.nodes}
        weights = (
            t for name, t in graph.program.stored.items() if name in named and has_elements(t)
        )
        return model_digest(wiring(graph), ([to_array(tensor).tobytes()] for tensor in weights))

    def versions(self) -> Mapping[str, str]:
        return {"torch": torch.__version__, "python": platform.python_version()}

    def clear_cache(self) -> None:
        self._folded.clear()

    def close(self) -> None:
        self._is_closed = True
        self._folded.clear()
