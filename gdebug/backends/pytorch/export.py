"""A module as an `ExportedProgram`."""

import contextlib
import io
from typing import Any

import torch

from gdebug.backends.pytorch.modules import Call, Scripted, borrowed, keep_tensor_outputs
from gdebug.backends.pytorch.strays import without_strays
from gdebug.backends.quiet import quiet
from gdebug.errors import ModelError


def refuse_torchscript(module: torch.nn.Module) -> None:
    if isinstance(module, Scripted):
        raise ModelError('No exporter takes a TorchScript module. target="torch" traces one run.')


def export_program(module: torch.nn.Module, call: Call, is_open: bool = False) -> Any:
    """With `is_open`, every axis is dynamic that the model lets be."""
    refuse_torchscript(module)
    with borrowed(module, call), quiet("torch"), contextlib.redirect_stderr(io.StringIO()):
        module.register_forward_hook(keep_tensor_outputs)
        example = call.copy()
        args, kwargs = example.args, example.kwargs
        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor in example.tensors():
            shapes[tensor] = {a: torch.export.Dim.AUTO for a, n in enumerate(tensor.shape) if n > 1}
        dynamic = shapes.dynamic_shapes(module, args, kwargs) if is_open else None
        with without_strays(module):
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic, strict=False)
