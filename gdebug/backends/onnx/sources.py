"""Whatever the user passed as a model, as an ONNX model with inputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backends.arrays import read_file
from gdebug.backends.onnx import inputs as feeds
from gdebug.backends.onnx import protos
from gdebug.backends.onnx.loading import normalize, read_model
from gdebug.backends.onnx.weights import Weights, total_bytes
from gdebug.backends.onnx.workspace import Workspace, writing
from gdebug.errors import InputError, ModelError, SetupError
from gdebug.graph.protocols import EagerRecord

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
class Opened:
    """A model as it was exported or read."""

    title: str
    file: ModelFile
    given: feeds.Inputs | None
    """None if inputs are to be made up."""
    from_torch: bool = False
    eager: EagerRecord | None = None
    module: tuple[Any, Any] | None = field(default=None, repr=False)
    """The module and its call, kept to export again with other dynamic axes."""

    @cached_property
    def named(self) -> ModelProto:
        return feeds.name_open_axes(self.file.model)

    def inputs(self, dims: Mapping[str, int]) -> feeds.Inputs:
        if self.given is None:
            return feeds.make_up(self.named, dims)
        sizes = feeds.sizes_of(self.named, self.given)
        feeds.check_names(dims, sizes)
        return feeds.resize(self.named, self.given, {**sizes, **dims}) if dims else self.given


def open_model(
    model: Any, inputs: Any, dims: Mapping[str, int], workspace: Workspace, weights: Weights
) -> Opened:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        title, proto = path.name, weights.take(read_model(path), path)
    elif isinstance(model, ModelProto):
        title, proto = model.graph.name or "model", weights.take(protos.copy_of(model), None)
    else:
        return _open_torch(model, inputs, dims, workspace, weights)
    normalize(proto)
    given = None if inputs is None else feeds.bind(proto, inputs)
    opened = Opened(title, ModelFile(proto, workspace, weights), given)
    for name, size in feeds.sizes_of(opened.named, given).items() if given else ():
        if dims.get(name, size) != size:
            raise InputError(
                f'dims gives "{name}" the size {dims[name]}, but the inputs have {size}.'
            )
    return opened


def _open_torch(
    model: Any, inputs: Any, dims: Mapping[str, int], workspace: Workspace, weights: Weights
) -> Opened:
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

        from gdebug.backends.onnx import torch_export
        from gdebug.backends.torch import modules as torch_modules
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
        module = torch_modules.as_module(getattr(model, "_orig_mod", model))
        call = torch_modules.bind_call(module, inputs)
        proto, given, eager = torch_export.export_module(module, call, dims, weights)
        kept = model, call.kwargs or call.args
    normalize(proto)
    return Opened(
        title,
        ModelFile(proto, workspace, weights),
        None if given is None else feeds.bind(proto, given),
        not isinstance(model, torch.onnx.ONNXProgram),
        eager,
        kept,
    )
