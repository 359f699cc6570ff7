"""Capturing whatever the user passed: by torch.export or, failing that, by tracing one run."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gdebug.backends.aten.capture import Captured, from_program
from gdebug.backends.aten.tracing import trace
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.export import export_program
from gdebug.backends.pytorch.modules import Call, EagerRun, borrowed, cause_of, run_eagerly
from gdebug.errors import InputError, ModelError, SetupError, UsageError


@dataclass(frozen=True)
class AtenSource:
    captured: Captured
    eager: EagerRun | None = None
    notice: str = ""


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f'PyTorch has no device "{name}". Try cpu, cuda or mps.') from None
    try:
        found = torch.zeros(1, device=device)
        found.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(
            f'PyTorch cannot run on "{name}": {str(error).splitlines()[0]}. '
            "Install a build of torch for that device, and its driver."
        ) from None
    return found.device


def check_model(model: Any) -> None:
    is_program = isinstance(model, torch.export.ExportedProgram)
    if not is_program and (not callable(model) or isinstance(model, type | torch.onnx.ONNXProgram)):
        raise ModelError(
            f'target="torch" takes a torch.nn.Module, a function or an ExportedProgram, '
            f"not {type(model).__name__}."
        )


def capture(model: Any, inputs: Any, device: torch.device, dims: Mapping[str, int]) -> AtenSource:
    if isinstance(model, torch.export.ExportedProgram):
        if dims:
            raise InputError("An ExportedProgram takes its sizes from its inputs, not from dims.")
        call = Call(*model.example_inputs).copy() if inputs is None else modules.as_call(inputs)
        return AtenSource(from_program(model, call, device))
    module = modules.as_module(model)
    call = modules.resized(modules.bind_call(module, inputs), dims)
    with borrowed(module):
        eager = run_eagerly(module, call.copy())
    try:
        return AtenSource(from_program(export_program(module, call), call, device), eager)
    except Exception as error:
        reason = cause_of(error)
    if any(tensor.device != device for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module).to(device)
    notice = (
        "This is a trace of one run: it holds only the branches that these inputs took. "
        f"torch.export failed with {reason}"
    )
    return AtenSource(trace(module, call.map(lambda tensor: tensor.to(device))), eager, notice)
