"""A module as an `ExportedProgram`."""

import contextlib
import io
from typing import Any

import torch

from gdebug.backends.pytorch.modules import Call, Scripted, borrowed, keep_tensor_outputs
from gdebug.backends.quiet import quiet
from gdebug.errors import ModelError


def refuse_torchscript(module: torch.nn.Module) -> None:
    if isinstance(module, Scripted):
        raise ModelError('No exporter takes a TorchScript module. target="torch" traces one run.')


def export_program(module: torch.nn.Module, call: Call) -> Any:
    refuse_torchscript(module)
    with borrowed(module), quiet("torch"), contextlib.redirect_stderr(io.StringIO()):
        module.register_forward_hook(keep_tensor_outputs)
        example = call.copy()
        return torch.export.export(module, example.args, example.kwargs, strict=False)
