"""PyTorch models as origins of ONNX ones, with what they give in eager mode on the same inputs."""

import os
import zlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.config import GivenInputs
from gdebug.backend.protocol import Reference
from gdebug.backend.reference import EagerRecord
from gdebug.backends.arrays import read_file, to_array
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import torch_export
from gdebug.backends.onnx.model.origin import Binding, FixedOrigin, Origin
from gdebug.backends.onnx.model.source import OnnxSource, Store, adopt_export
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.arrays import from_array
from gdebug.backends.pytorch.export import refuse_torchscript
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call, borrowed, run_eagerly
from gdebug.backends.pytorch.private import has_elements, version_of
from gdebug.cache import Cache
from gdebug.errors import InputError, ModelError
from gdebug.progress import report


def _feeds_of(source: OnnxSource, call: Call) -> feeds.Feeds | None:
    """None if the export does not take the call's tensors one for one."""
    tensors = call.tensors()
    if len(tensors) != len(feeds.required(source.file.model)):
        return None
    # ONNX holds a complex number as a last axis of two.
    arrays = (to_array(torch.view_as_real(t) if t.is_complex() else t) for t in tensors)
    return feeds.bind(source.file.model, tuple(arrays))


def _call_with(like: Call, inputs: feeds.Feeds) -> Call:
    """A call of the same structure and types that holds these inputs."""
    arrays = iter(inputs.values())

    def fill(old: torch.Tensor) -> torch.Tensor:
        new = from_array(next(arrays), old.device)
        return (torch.view_as_complex(new) if old.is_complex() else new).to(old.dtype, copy=True)

    return like.map(fill)


def _eager(module: torch.nn.Module, call: Call) -> EagerRecord:
    with borrowed(module):
        return run_eagerly(module, call.copy())


def _held(eager: EagerRecord | Unavailable, source: OnnxSource) -> Reference:
    if isinstance(eager, EagerRecord) and any(o.dtype.kind == "c" for o in eager.outputs.values()):
        eager = Unavailable("The model has complex outputs, which ONNX holds in another form.")
    if isinstance(eager, EagerRecord):
        eager = eager.named([value.name for value in source.file.model.graph.output])
    return lambda: eager


def _tried(module: torch.nn.Module, call: Call) -> EagerRecord | Unavailable:
    try:
        return _eager(module, call)
    except ModelError as error:
        return Unavailable(str(error))


class ProgramOrigin(FixedOrigin):
    """An `ExportedProgram` or an `ONNXProgram`. Its own example serves if no inputs are given."""

    def __init__(self, program: Any, store: Store) -> None:
        is_onnx = isinstance(program, torch.onnx.ONNXProgram)
        proto = torch_export.from_program(program, store.weights)
        source = adopt_export(type(program).__name__, proto, store)
        self._program = program.exported_program if is_onnx else program
        example = self._program and self._program.example_inputs
        self._example = Call(*example).copy() if example else None
        source.example = _feeds_of(source, self._example) if self._example else None
        super().__init__(source, store, from_torch=not is_onnx)

    def feeds_from(self, inputs: Any) -> feeds.Feeds:
        inputs = read_file(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        is_nested = isinstance(inputs, tuple) and modules.tensors_in(inputs)
        return super().feeds_from(tuple(modules.tensors_in(inputs)) if is_nested else inputs)

    def _reference(self, inputs: feeds.Feeds) -> Reference:
        if not self.from_torch or self._example is None or self.source.example is None:
            return lambda: None
        eager = _tried(self._program.module(), _call_with(self._example, inputs))
        eager = replace(eager, modules=[]) if isinstance(eager, EagerRecord) else eager
        return _held(eager, self.source)


@dataclass(frozen=True, eq=False)
class ModuleExport:
    source: OnnxSource
    structure: Hashable
    """All of its call but the sizes."""
    axes: frozenset[str]
    versions: list[int]
    """Of the weights that it copied."""


class ModuleOrigin(Origin):
    """A module or a function. It is exported again only for a call that no export so far takes."""

    def __init__(self, model: Any, store: Store) -> None:
        super().__init__(getattr(model, "__name__", type(model).__name__), store, from_torch=True)
        self.module = modules.as_module(model)
        self._calls = modules.BoundCalls(self.module)
        self._exports: Cache[ModuleExport, ModuleExport] = Cache(4)
        self._chosen: WeakKeyDictionary[GivenInputs, dict[frozenset[str], ModuleExport]]
        self._chosen = WeakKeyDictionary()  # so that a config never changes its export

    def _export(self, call: Call, dims: Mapping[str, int]) -> OnnxSource:
        with borrowed(self.module):
            self.module.register_forward_hook(modules.keep_tensor_outputs)
            proto = torch_export.from_module(self.module, call, dims, self.store.weights)
        return adopt_export(self.title, proto, self.store)

    def _reference(self, call: Call, export: ModuleExport, eager: EagerRecord | None) -> Reference:
        """`eager` is the result for this very call, if it has been run."""
        if export.versions != self._versions():
            return lambda: WEIGHTS_CHANGED
        return _held(eager or _tried(self.module, call), export.source)

    def _try_eagerly(self, call: Call) -> EagerRecord | None:
        """Inputs that PyTorch itself refuses get its error, and not the exporter's."""
        return _eager(self.module, call)

    def _versions(self) -> list[int]:
        """Buffers go by content: an eager run may write to one, which is then put back."""
        buffers = (
            b for b in self.module.buffers() if b.layout == torch.strided and has_elements(b)
        )
        contents = (zlib.crc32(to_array(buffer).tobytes()) for buffer in buffers)
        return [*map(version_of, self.module.parameters()), *contents]

    def _export_for(self, call: Call, dims: Mapping[str, int]) -> ModuleExport:
        structure = call.signature(with_sizes=False)
        for export in self._exports.values():
            if export.structure == structure and export.axes >= dims.keys():
                with suppress(InputError):
                    _feeds_of(export.source, call)
                    return export
        report("Exporting the model")
        export = ModuleExport(
            self._export(call, dims), structure, frozenset(dims), self._versions()
        )
        return self._exports.get(export, lambda: export)

    def _bind(self, given: GivenInputs, dims: Mapping[str, int], is_dynamic: bool) -> Binding:
        refuse_torchscript(self.module)
        call, chosen = self._calls.get(given), self._chosen.setdefault(given, {})
        axes = modules.usual_dims(call) if is_dynamic and not dims else dims
        eager = None if chosen else self._try_eagerly(call)
        if frozenset(axes) not in chosen:
            chosen[frozenset(axes)] = self._export_for(call, axes)
        export = chosen[frozenset(axes)]
        own = _feeds_of(export.source, call)
        inputs = own if own is not None and not dims else self._sized(export.source, own, dims)
        if own is None:
            unfit = Unavailable("The export does not take the model's own inputs.")
            return Binding(export.source, inputs, True, lambda: unfit)
        if inputs is not own:
            call, eager = _call_with(call, inputs), None
        return Binding(export.source, inputs, False, self._reference(call, export, eager))

    def sizes_in(self, source: OnnxSource, inputs: Any) -> Mapping[str, int]:
        tensors, names = modules.as_call(inputs).tensors(), feeds.required(source.file.model)
        if len(tensors) != len(names):
            return {}
        return feeds.sizes_of(source.named, dict(zip(names, tensors, strict=True)))
