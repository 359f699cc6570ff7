"""The torch backend: what torch.export gives in eval mode."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch

from gdebug.backend.capabilities import Reducing, Unavailable
from gdebug.backend.config import Config, GivenInputs
from gdebug.backend.protocol import Backend, Exported
from gdebug.backend.reference import EagerRecord, written
from gdebug.backend.request import OpenRequest
from gdebug.backend.samples import Binder, BoundSample, OtherExport
from gdebug.backends.arrays import to_array
from gdebug.backends.aten import pipeline
from gdebug.backends.aten.base import AtenBackend, autocast_precision, exported_for, inputs_from
from gdebug.backends.aten.options import TorchOptions
from gdebug.backends.aten.program import AtenProgram, to_graph
from gdebug.backends.aten.source import AtenSource, CapturedSource, source_of
from gdebug.backends.aten.trying import TriedScratch
from gdebug.backends.aten.writers import repro
from gdebug.backends.aten.writers.saving import DEPLOYMENT, save_program
from gdebug.backends.pytorch.arrays import find_device
from gdebug.backends.pytorch.axes import resized_along, swept_axes
from gdebug.backends.pytorch.bounds import within
from gdebug.backends.pytorch.eager import EagerRun
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call
from gdebug.backends.pytorch.private import version_of
from gdebug.backends.pytorch.state import checksums, is_same_content
from gdebug.cache import Cache, Caches
from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import Graph, Node
from gdebug.limits import Limits

_FEW_SHAPES = 4
"""So many get an export each. Further samples share one whose axes are open."""
_MOST_SHAPES = 64
"""A recording borrows its weights. A data set comes back to the same few shapes."""


def open_backend(request: OpenRequest, config: Config) -> Backend:
    if request.against is not None:
        raise UsageError('against= compares ONNX models, and needs target="onnx".')
    title = getattr(request.model, "__name__", type(request.model).__name__)
    return TorchBackend(
        title, source_of(request.model, request.limits), [], request.caches, request.limits
    )


class _CallerState(NamedTuple):
    revision: int
    """Goes up when weights that are only borrowed are written to."""
    autocast: str | None


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    notices: Sequence[str]
    call: Call


class TorchBackend(AtenBackend):
    def __init__(
        self,
        title: str,
        source: AtenSource,
        users: list[pipeline.Listed],
        caches: Caches,
        limits: Limits,
    ) -> None:
        super().__init__(title, users, caches, limits)
        self._source, self._revision = source, 0
        self._contents: WeakKeyDictionary[Graph, Hashable] = WeakKeyDictionary()
        """Of each graph's weights, when they were last read."""
        self._uncounted_writes = 0
        self._recordings: Cache[Hashable, _Recording] = Cache(_MOST_SHAPES)
        self._exports: Cache[Hashable, Exported] = Cache(4)
        self.can = replace(
            self.can,
            samples=self._binder,
            notice_writes=lambda config: self._notice_writes(self.export(config).graph),
            reduce=Reducing(self._extract, self._write_repro),
            save_model=save_program,
            deployment=lambda _config: DEPLOYMENT,
            scratch=TriedScratch().of,
        )

    def resolve(self, config: Config) -> Config:
        """Inside the caller's `torch.autocast`, its dtype is the precision unless one was set."""
        graph, options = self.export(config).graph, config.options_as(TorchOptions)
        if unknown := {n for n in options.allow | options.block if not hasattr(torch.ops.aten, n)}:
            present = {node.op for node in graph.walk()}
            if name := min(unknown - present, default=None):
                raise UsageError(f'There is no op "{name}".' + suggestion(name, present))
        revision = sum(self._versions(graph))
        if revision != self._revision:
            self._folded.clear()
            self._revision = revision
        autocast = None if options.precision else autocast_precision(config.device)
        return replace(config, context=_CallerState(revision, autocast))

    def _options(self, config: Config) -> TorchOptions:
        options, state = config.options_as(TorchOptions), cast(_CallerState | None, config.context)
        return replace(options, precision=state.autocast) if state and state.autocast else options

    def export(self, config: Config) -> Exported:
        self._check_open()
        key = config.inputs, config.device, config.dims
        return self._exports.get(key, lambda: self._export(config))

    def _export(self, config: Config) -> Exported:
        call = self._source.call(config.inputs, dict(config.dims))
        eager = self._run_eagerly(call, config.inputs if config.dims else None)
        return self._bound(call, find_device(config.device), eager, is_watched=True)

    def _versions(self, graph: Graph) -> list[int]:
        return [*map(version_of, graph.program.stored.values()), self._uncounted_writes]

    def _notice_writes(self, graph: Graph) -> None:
        program: AtenProgram = graph.program
        now = self._source.weights(program.device), *checksums(program.stored.values())
        self._uncounted_writes += self._contents.get(graph, now) != now
        self._contents[graph] = now

    def _run_eagerly(
        self, call: Call, resized_from: GivenInputs | None, *state: Any
    ) -> EagerRun | Unavailable | None:
        example = self._source.call(resized_from, {}) if resized_from else call
        return within(self._limits, call, example, lambda: self._source.run_eagerly(call, *state))

    def _bound(
        self,
        call: Call,
        device: torch.device,
        eager: EagerRun | Unavailable | None,
        may_share: bool = False,
        is_watched: bool = False,
    ) -> Exported:
        key = self._source.signature(call, device), device
        recording = self._recordings.peek(key)
        if recording and recording.notices and not _is_same_data(recording.call, call):
            recording = self._record(call, device)  # a trace holds for its own data alone
        recording = recording or self._recordings.get(
            key, lambda: self._record(call, device, may_share)
        )
        if is_watched:
            self._notice_writes(recording.graph)
        graph, versions = recording.graph, self._versions(recording.graph)
        values = graph.program.inputs if recording.call is call else inputs_from(call, graph)

        def reference() -> EagerRecord | Unavailable | None:
            if not isinstance(eager, EagerRun):
                return eager
            is_current = versions == self._versions(graph)
            return _held(eager, graph, values) if is_current else WEIGHTS_CHANGED

        exported = exported_for(graph, values, recording.notices, reference)
        return replace(exported, outside=self._source.outside(call))

    def _binder(self, config: Config, is_followed: bool) -> Binder:
        """The passes work on fixed shapes, so each other shape gets a graph of its own."""
        own, device = self.export(config), find_device(config.device)

        def bound(
            call: Call, after: EagerRun | None = None, resized_from: GivenInputs | None = None
        ) -> BoundSample:
            eager = self._run_eagerly(call, resized_from, after, is_followed)
            exported = self._bound(call, device, eager, len(self._recordings) >= _FEW_SHAPES)
            graph, other = exported.graph, None
            if graph is not own.graph:
                words = "traced on this sample" if exported.notices else "for its shapes"
                unlike = self._source.call(config.inputs, {}).built_in_unlike(call)
                other = OtherExport(
                    graph, replace(config, inputs=GivenInputs(call), dims=()), words, unlike
                )

            def then(arrays: Mapping[str, Any]) -> BoundSample:
                changed = {at: arrays[n] for at, n in enumerate(graph.inputs) if n in arrays}
                return bound(call.holding(changed), eager if isinstance(eager, EagerRun) else None)

            reference = exported.reference()
            return BoundSample(
                exported.inputs, call.as_given(), reference, then, other, exported.outside
            )

        def bind(given: GivenInputs, dims: Mapping[str, int]) -> BoundSample:
            self.export(config)  # so that it stays the last to leave the cache
            if not dims:
                return bound(
                    self._source.call(given, dict(config.dims if given is config.inputs else ()))
                )
            example, call = (self._source.call(each, {}) for each in (config.inputs, given))
            axes = swept_axes(example, dims, dict(config.dims))
            if example.signature(with_sizes=False) != call.signature(with_sizes=False):
                axes = swept_axes(call, dims, {})
            sizes = {**dict(config.dims), **dims} if given is config.inputs else dims
            return bound(resized_along(call, axes, sizes, self._limits), resized_from=given)

        return bind

    def _record(self, call: Call, device: torch.device, may_share: bool = False) -> _Recording:
        shared = self._source.capture_openly(call, device) if may_share else None
        captured, notices = (shared, ()) if shared else self._source.capture(call, device)
        if not notices:  # a trace has seen its shapes
            self._shapes.refresh(captured.module)
        program = AtenProgram(captured.module, captured.inputs, device)
        return _Recording(to_graph(program, self.info.title), notices, call)

    def _extract(self, config: Config, nodes: Sequence[Node], values: Mapping[str, Any]) -> Backend:
        part = CapturedSource(repro.cut(self.export(config).graph, nodes, values))
        return TorchBackend(self.info.title, part, self._users, Caches(), self._limits)

    def _write_repro(
        self,
        config: Config,
        folder: Path,
        guilty: Collection[str],
        tolerances: Mapping[str, tuple[float, float]],
    ) -> None:
        exported, optimized = self.export(config).graph, self.optimize(config).graph
        repro.write_script(folder, exported, optimized, tolerances)

    def close(self) -> None:
        super().close()
        self._exports.clear()
        self._recordings.clear()


def _is_same_data(one: Call, other: Call) -> bool:
    return one is other or all(map(is_same_content, one.tensors(), other.tensors()))


def _held(eager: EagerRun, graph: Graph, inputs: Mapping[str, Any]) -> EagerRecord | Unavailable:
    """Where only the graph writes, PyTorch left what was there."""
    program: AtenProgram = graph.program
    record = eager.held_to(graph.inputs, graph.outputs, program.mutated)
    if isinstance(record, Unavailable):
        return record
    before = {**program.stored, **inputs}
    # A tensor in a list has another name in the graph, so only its shape tells it.
    unmatched = {data.shape for path, data in eager.buffers.items() if path not in program.mutated}
    alone = (n for n in program.mutated if n in inputs or before[n].shape not in unmatched)
    left = {written(name): to_array(before[name]) for name in alone}
    return replace(record, writes={**left, **record.writes})
