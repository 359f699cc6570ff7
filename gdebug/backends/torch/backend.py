"""The torch backend: ATen graphs, rewritten by FX passes and run by PyTorch's own kernels."""

import platform
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gdebug.backends.arrays import to_array
from gdebug.backends.digest import model_digest, wiring
from gdebug.backends.torch import pipeline, repro, running
from gdebug.backends.torch.arena import run_in_arena
from gdebug.backends.torch.executor import TorchExecutor
from gdebug.backends.torch.opening import Opened, capture, check_model, find_device
from gdebug.backends.torch.passes.context import Context
from gdebug.backends.torch.passes.mixed_precision import LOW
from gdebug.backends.torch.private import has_elements, version_of
from gdebug.backends.torch.program import Program, to_graph
from gdebug.backends.torch.shapes import Shapes
from gdebug.backends.torch.tensors import to_python
from gdebug.cache import Cache
from gdebug.errors import CLOSED, StorageError, UsageError, suggestion
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Node, Provenance
from gdebug.graph.protocols import (
    Backend,
    EagerRecord,
    Executor,
    Measurement,
    Optimized,
    PassInfo,
    PlacedRun,
    Sample,
    Spec,
)


def open_backend(model: Any, inputs: Any) -> Backend:
    check_model(model)
    title = getattr(model, "__name__", type(model).__name__)
    return TorchBackend(title, lambda device, dims: capture(model, inputs, device, dims), [])


class TorchBackend:
    runs_in_kernel = True

    def __init__(
        self,
        title: str,
        open_at: Callable[[torch.device, Mapping[str, int]], Opened],
        users: list[pipeline.Listed],
    ) -> None:
        self.title, self._open_at, self._users = title, open_at, users
        self._shapes = Shapes()
        self._folded: dict[Hashable, Any] = {}
        self._exports: Cache[Hashable, tuple[Opened, Graph, list[int]]] = Cache(4)
        self._notices: Sequence[str] = ()
        self._is_closed, self._revision = False, 0

    def notices(self) -> Sequence[str]:
        return self._notices

    def choices(self) -> Mapping[str, Sequence[str]]:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return {
            "device": ["cpu", *([accelerator.type] if accelerator else [])],
            "precision": ["fp32", *LOW],
        }

    def resolve(self, spec: Spec) -> Spec:
        self._check_settings(spec)
        present = {node.op for node in self.export(spec).walk()}
        for name in (spec.allow | spec.block) - present:
            if not hasattr(torch.ops.aten, name):
                raise UsageError(f'There is no op "{name}".' + suggestion(name, present))
        self._notices = list(filter(None, [self._opened(spec)[0].notice]))
        return spec

    @staticmethod
    def _check_settings(spec: Spec) -> None:
        if (spec.level, spec.order) != (Spec.level, Spec.order):
            raise UsageError('level= and order= are ONNX Runtime\'s, and need target="onnx".')

    def specialize(self, spec: Spec) -> Spec:
        """Inside the caller's `torch.autocast`, its dtype is the precision unless one was set."""
        spec = replace(spec, revision=sum(_versions(self.export(spec))))
        if spec.revision != self._revision:
            self._folded, self._revision = {}, spec.revision
        return self._with_autocast(spec)

    @staticmethod
    def _with_autocast(spec: Spec) -> Spec:
        kind = spec.device.partition(":")[0]
        if spec.precision is not None or not torch.is_autocast_enabled(kind):
            return spec
        names = {dtype: name for name, dtype in LOW.items()}
        return replace(spec, precision=names.get(torch.get_autocast_dtype(kind)))

    def _opened(self, spec: Spec) -> tuple[Opened, Graph, list[int]]:
        def make() -> tuple[Opened, Graph, list[int]]:
            device = find_device(spec.device)
            opened = self._open_at(device, dict(spec.dims))
            if not opened.notice:  # a trace has seen its shapes
                self._shapes.refresh(opened.captured.module)
            graph = to_graph(
                Program(opened.captured.module, opened.captured.inputs, device), self.title
            )
            return opened, graph, _versions(graph)

        if self._is_closed:
            raise UsageError(CLOSED)
        return self._exports.get((spec.device, spec.dims), make)

    def export(self, spec: Spec) -> Graph:
        return self._opened(spec)[1]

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
        source: Program = exported.program
        module = pipeline.copy_of(source.module)
        enabled = [listed for listed in self._listed() if listed[0].name not in spec.disabled]
        enabled.sort(key=lambda listed: listed[0].name in last)
        context = Context(spec, self._shapes, self._folded)
        record = pipeline.run_passes(
            module, enabled, context, [info.name for info, _ in self._users]
        )
        graph = self._graph_of(Program(module, source.inputs, source.device), spec)
        origins = {
            node.name: tuple(
                name for name in record.origins.get(node.name, ()) if name in exported.by_name
            )
            for node in graph.nodes
        }
        twins = record.twins | dict(zip(graph.outputs, exported.outputs, strict=False))
        provenance = Provenance()
        graph = link(exported, graph, Evidence(twins, origins=origins), provenance)
        return Optimized(
            graph,
            provenance,
            "",
            tuple(record.effects),
            record.effects,
            record.makers,
            record.removers,
        )

    def _graph_of(self, program: Program, spec: Spec) -> Graph:
        return to_graph(program, self.title)

    def save(self, spec: Spec, path: Path) -> None:
        """An ExportedProgram with flat inputs and outputs, as `torch.export.load` reads it."""
        graph = self.optimize(spec).graph
        inputs = tuple(data.clone() for data in graph.program.inputs.values())
        program = torch.export.export(_Runner(graph), inputs)
        partial = path.with_name(f".{path.name}.saving.pt2")
        try:
            torch.export.save(program, partial)
            partial.replace(path)
        except (OSError, RuntimeError) as error:
            partial.unlink(missing_ok=True)
            raise StorageError(f"Cannot write to {path}: {error}") from None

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

    def eager(self, spec: Spec) -> EagerRecord | None:
        """None once the borrowed weights have changed, as the record is then out of date."""
        opened, graph, versions = self._opened(spec)
        if (
            opened.eager is None
            or versions != _versions(graph)
            or len(opened.eager[0]) != len(graph.outputs)
        ):
            return None
        return EagerRecord(dict(zip(graph.outputs, opened.eager[0], strict=True)), opened.eager[1])

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> Backend:
        part = Opened(repro.cut(self.export(spec), nodes, values))
        return TorchBackend(self.title, lambda _device, _dims: part, self._users)

    def workaround(self, spec: Spec, guilty: Collection[str]) -> str:
        return f"session.passes.disable({', '.join(map(repr, guilty))})" if guilty else ""

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        repro.write_script(folder, self.export(spec), self.optimize(spec).graph, tolerances)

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
        self._exports.clear()


def _versions(graph: Graph) -> list[int]:
    return [version_of(tensor) for tensor in graph.program.stored.values()]


class _Runner(torch.nn.Module):
    """Runs a graph's steps, for `torch.export` to record."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, *inputs: torch.Tensor) -> tuple[Any, ...]:
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        outputs = running.run_whole(self.graph, inputs=given)
        return tuple(outputs[name] for name in self.graph.outputs)
