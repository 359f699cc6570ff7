"""Whatever the user passed as a model, as an ONNX model with inputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backend.reference import EagerRecord
from gdebug.backends.arrays import read_file
from gdebug.backends.onnx.inputs import feeds, synthetic
from gdebug.backends.onnx.model import protos, reader
from gdebug.backends.onnx.model.bounds import check_bounds
from gdebug.backends.onnx.model.normalize import blaming_the_model, normalize
from gdebug.backends.onnx.model.weights import Weights, pieces_of, total_bytes
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES
from gdebug.cache import Cache
from gdebug.errors import InputError, ModelError, SetupError
from gdebug.files import writing
from gdebug.limits import Limits
from gdebug.workers.workspace import Workspace

_PROGRAMS = ("ExportedProgram", "ONNXProgram")


@dataclass(eq=False)
class ModelFile:
    """A model without its large tensors, written to the workspace when ONNX Runtime needs it."""

    model: ModelProto
    workspace: Workspace
    weights: Weights

    @cached_property
    def path(self) -> str:
        self.weights.ready()
        path = self.workspace.new_path(".onnx", owner=self)
        with writing(path):
            path.write_bytes(self.model.SerializeToString())
        return str(path)

    @cached_property
    def weight_bytes(self) -> int:
        return total_bytes(self.model)


@dataclass(eq=False)
class OnnxSource:
    """A model as it was exported or read."""

    title: str
    file: ModelFile
    given: feeds.Inputs | None
    """None if inputs are to be made up."""
    from_torch: bool = False
    eager: EagerRecord | None = None
    module: tuple[Any, Any] | None = field(default=None, repr=False)
    """The module and its call, kept to export again with other dynamic axes."""
    limits: Limits = field(default_factory=Limits)
    _sized: Cache[Any, feeds.Inputs] = field(default_factory=lambda: Cache(1), repr=False)

    @cached_property
    def named(self) -> ModelProto:
        return feeds.name_open_axes(self.file.model)

    def inputs(self, dims: Mapping[str, int]) -> feeds.Inputs:
        if self.given is not None and not dims:
            return self.given
        return self._sized.get(frozenset(dims.items()), lambda: self._in_sizes(dims))

    def _in_sizes(self, dims: Mapping[str, int]) -> feeds.Inputs:
        with blaming_the_model(self.title):
            if self.given is None:
                return synthetic.make_up(self.named, dims, self.limits)
            return synthetic.resize(self.named, self.given, dims, self.limits)


def open_model(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    workspace: Workspace,
    weights: Weights,
    limits: Limits,
) -> OnnxSource:
    if isinstance(model, str | os.PathLike):
        path = Path(os.path.expanduser(model))
        title, proto = path.name, _from_file(path, weights, limits)
    elif isinstance(model, ModelProto):
        title = model.graph.name or "model"
        with blaming_the_model(title):
            proto = _from_memory(model, weights, limits)
    else:
        return _open_torch(model, inputs, dims, workspace, weights, limits)
    with blaming_the_model(title):
        normalize(proto)
    given = None if inputs is None else feeds.bind(proto, inputs)
    opened = OnnxSource(title, ModelFile(proto, workspace, weights), given, limits=limits)
    for name, size in feeds.sizes_of(opened.named, given).items() if given else ():
        if dims.get(name, size) != size:
            raise InputError(
                f'dims gives "{name}" the size {dims[name]}, but the inputs have {size}.'
            )
    return opened


def _from_file(path: Path, weights: Weights, limits: Limits) -> ModelProto:
    with reader.opened(path) as file, blaming_the_model(path.name):
        model, places = reader.read(path, file, limits)
        check_bounds(model, limits)
        apart = {at: partial(pieces_of, file, place) for at, place in places.items()}
        return weights.take(model, path, apart)


def _from_memory(model: ModelProto, weights: Weights, limits: Limits) -> ModelProto:
    def raw_data(at: int) -> list[bytes]:
        return [model.graph.initializer[at].raw_data]

    check_bounds(model, limits)
    light, emptied = protos.without_raw_data(model, INLINE_BYTES)
    return weights.take(light, None, {at: partial(raw_data, at) for at in emptied})


def _open_torch(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    workspace: Workspace,
    weights: Weights,
    limits: Limits,
) -> OnnxSource:
    is_program = any(kind.__name__ in _PROGRAMS for kind in type(model).__mro__)
    if not is_program and (not callable(model) or isinstance(model, type)):
        what = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise ModelError(
            f"Cannot debug {what}. "
            "Pass a torch.nn.Module, a function, an ExportedProgram, an ONNXProgram, "
            "an onnx.ModelProto or the path of an ONNX file."
        )
    try:
        import torch

        from gdebug.backends.onnx.model import torch_export
        from gdebug.backends.pytorch import modules as torch_modules
    except ImportError as error:
        raise SetupError(f"A function needs PyTorch ({error}): `pip install torch`.") from None
    if isinstance(inputs, str | os.PathLike):
        inputs = read_file(inputs)
    title, kept = getattr(model, "__name__", type(model).__name__), None
    if isinstance(model, torch.onnx.ONNXProgram):
        proto, given, eager = torch_export.adopt_onnx_program(model, inputs, weights)
    elif isinstance(model, torch.export.ExportedProgram):
        proto, given, eager = torch_export.export_program(model, inputs, weights)
    else:
        module = torch_modules.as_module(model)
        call = torch_modules.bind_call(module, inputs)
        proto, given, eager = torch_export.export_module(module, call, dims, weights)
        kept = model, call.kwargs or call.args
    check_bounds(proto, limits)
    normalize(proto)
    return OnnxSource(
        title,
        ModelFile(proto, workspace, weights),
        None if given is None else feeds.bind(proto, given),
        not isinstance(model, torch.onnx.ONNXProgram),
        eager,
        kept,
        limits,
    )
