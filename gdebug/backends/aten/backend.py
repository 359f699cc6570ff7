"""The torch backend: what torch.export gives in eval mode."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gdebug.backend.protocol import Backend, Spec
from gdebug.backend.reference import EagerRecord
from gdebug.backends.aten import pipeline, repro, running
from gdebug.backends.aten.base import AtenBackend
from gdebug.backends.aten.program import AtenProgram, to_graph
from gdebug.backends.aten.source import AtenSource, capture, check_model, find_device
from gdebug.backends.pytorch.private import version_of
from gdebug.cache import Cache
from gdebug.errors import CLOSED, StorageError, UsageError, suggestion
from gdebug.graph.model import Graph, Node


def open_backend(model: Any, inputs: Any) -> Backend:
    check_model(model)
    title = getattr(model, "__name__", type(model).__name__)
    return TorchBackend(title, lambda device, dims: capture(model, inputs, device, dims), [])


class TorchBackend(AtenBackend):
    def __init__(
        self,
        title: str,
        open_at: Callable[[torch.device, Mapping[str, int]], AtenSource],
        users: list[pipeline.Listed],
    ) -> None:
        super().__init__(title, users)
        self._open_at, self._revision = open_at, 0
        self._exports: Cache[Hashable, tuple[AtenSource, Graph, list[int]]] = Cache(4)

    def resolve(self, spec: Spec) -> Spec:
        self._check_settings(spec)
        present = {node.op for node in self.export(spec).walk()}
        for name in (spec.allow | spec.block) - present:
            if not hasattr(torch.ops.aten, name):
                raise UsageError(f'There is no op "{name}".' + suggestion(name, present))
        self._notices = list(filter(None, [self._opened(spec)[0].notice]))
        return spec

    def specialize(self, spec: Spec) -> Spec:
        """Inside the caller's `torch.autocast`, its dtype is the precision unless one was set."""
        spec = replace(spec, revision=sum(_versions(self.export(spec))))
        if spec.revision != self._revision:
            self._folded, self._revision = {}, spec.revision
        return self._with_autocast(spec)

    def _opened(self, spec: Spec) -> tuple[AtenSource, Graph, list[int]]:
        def make() -> tuple[AtenSource, Graph, list[int]]:
            device = find_device(spec.device)
            opened = self._open_at(device, dict(spec.dims))
            if not opened.notice:  # a trace has seen its shapes
                self._shapes.refresh(opened.captured.module)
            graph = to_graph(
                AtenProgram(opened.captured.module, opened.captured.inputs, device), self.title
            )
            return opened, graph, _versions(graph)

        if self._is_closed:
            raise UsageError(CLOSED)
        return self._exports.get((spec.device, spec.dims), make)

    def export(self, spec: Spec) -> Graph:
        return self._opened(spec)[1]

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

    def eager(self, spec: Spec) -> EagerRecord | None:
        """None once the borrowed weights have changed, as the record is then out of date."""
        opened, graph, versions = self._opened(spec)
        if opened.eager is None or versions != _versions(graph):
            return None
        return opened.eager.record(graph.outputs)

    def extract(self, nodes: Sequence[Node], values: Mapping[str, Any], spec: Spec) -> Backend:
        part = AtenSource(repro.cut(self.export(spec), nodes, values))
        return TorchBackend(self.title, lambda _device, _dims: part, self._users)

    def write_repro(
        self,
        spec: Spec,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        repro.write_script(folder, self.export(spec), self.optimize(spec).graph, tolerances)

    def close(self) -> None:
        super().close()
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
