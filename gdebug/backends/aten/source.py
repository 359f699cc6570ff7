"""Capturing whatever the user passed: by torch.export or, failing that, by tracing one run."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.config import GivenInputs
from gdebug.backends.aten.capture import Captured, from_program
from gdebug.backends.aten.tracing import trace
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.axes import resized
from gdebug.backends.pytorch.eager import EagerRun, run_eagerly
from gdebug.backends.pytorch.export import export_program
from gdebug.backends.pytorch.modules import Call, cause_of
from gdebug.backends.pytorch.programs import Constraints, ProgramReference
from gdebug.errors import GdebugError, InputError, ModelError
from gdebug.limits import Limits

_MOST_OPEN = 8


class AtenSource(Protocol):
    def call(self, given: GivenInputs, dims: Mapping[str, int]) -> Call: ...

    def signature(self, call: Call, device: torch.device) -> Hashable:
        """Equal for two calls that one capture serves."""

    def run_eagerly(
        self, call: Call, after: EagerRun | None = None, keeps_state: bool = False
    ) -> EagerRun | Unavailable | None: ...

    def weights(self, device: torch.device) -> Hashable:
        """Changes when a capture on that device no longer has the model's weights."""
        return None

    def outside(self, call: Call) -> str:
        """A sentence, if the call's sizes are outside the constraints of a program."""
        return ""

    def capture(self, call: Call, device: torch.device) -> tuple[Captured, Sequence[str]]:
        """With a notice if it is only a trace."""

    def capture_openly(self, call: Call, device: torch.device) -> Captured | None:
        """From an export with open axes, which later shapes share. None if there is no such."""
        return None


def source_of(model: Any, limits: Limits) -> AtenSource:
    if isinstance(model, torch.export.ExportedProgram):
        return _ProgramSource(model)
    if not callable(model) or isinstance(model, type | torch.onnx.ONNXProgram):
        raise ModelError(
            f'target="torch" takes a torch.nn.Module, a function or an ExportedProgram, '
            f"not {type(model).__name__}."
        )
    return _ModuleSource(modules.as_module(model), limits)


class _ModuleSource(AtenSource):
    def __init__(self, module: torch.nn.Module, limits: Limits) -> None:
        self._module, self._calls, self._limits = module, modules.BoundCalls(module), limits
        self._open: list[tuple[Hashable, Constraints, Any]] = []
        self._tries = 0

    def call(self, given: GivenInputs, dims: Mapping[str, int]) -> Call:
        return resized(self._calls.get(given), dims, limits=self._limits)

    def signature(self, call: Call, device: torch.device) -> Hashable:
        return call.signature(), self.weights(device)

    def weights(self, device: torch.device) -> Hashable:
        return modules.weights_signature(self._module, device)

    def run_eagerly(
        self, call: Call, after: EagerRun | None = None, keeps_state: bool = False
    ) -> EagerRun:
        return run_eagerly(self._module, call, after, keeps_state)

    def capture(self, call: Call, device: torch.device) -> tuple[Captured, Sequence[str]]:
        module = self._module
        try:
            return from_program(export_program(module, call), call, device), []
        except Exception as error:
            reason = cause_of(error)
        if any(tensor.device != device for tensor in (*module.parameters(), *module.buffers())):
            module = copy.deepcopy(module).to(device)
        notice = (
            "This is a trace of one run: it holds only the branches that these inputs took. "
            f"torch.export failed with {reason}"
        )
        if inside := call.first_inside():
            notice += f"\nTensors inside objects, such as {inside}, are constants of this graph."
        try:
            return trace(module, call.map(lambda tensor: tensor.to(device))), [notice]
        except GdebugError:
            raise
        except Exception as error:
            raise ModelError(
                f"This model can be neither exported nor traced. The export: {reason}\n"
                f"The trace: {cause_of(error)}"
            ) from None

    def capture_openly(self, call: Call, device: torch.device) -> Captured | None:
        shapes = [tensor.shape for tensor in call.tensors()]
        small = tuple(min(size, 2) for shape in shapes for size in shape)  # 0 and 1 stay fixed
        key = (
            call.signature(with_sizes=False),
            small,
            self.weights(device),
        )
        if not all(tensor.is_contiguous() for tensor in call.tensors()):
            return None
        for known, constraints, program in self._open:
            if known == key and not constraints.broken_by(shapes):
                return from_program(program, call, device)
        if self._tries == _MOST_OPEN:
            return None
        self._tries += 1
        try:
            program = export_program(self._module, call, is_open=True)
        except Exception:  # the capture for this one shape says why
            return None
        self._open.append((key, Constraints.of(program), program))
        return from_program(program, call, device)


class _ProgramSource(AtenSource):
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._program, self._reference = program, ProgramReference(program)

    def call(self, given: GivenInputs, dims: Mapping[str, int]) -> Call:
        if dims:
            raise InputError("An ExportedProgram takes its sizes from its inputs, not from dims.")
        if given.data is None:
            return Call(*self._program.example_inputs).copy()
        call, example = modules.as_call(given.data), self._program.example_inputs
        return (
            call if example is None else _in_form_of_example(self._reference, Call(*example), call)
        )

    def signature(self, call: Call, device: torch.device) -> Hashable:
        return call.signature()

    def run_eagerly(
        self, call: Call, after: EagerRun | None = None, keeps_state: bool = False
    ) -> EagerRun | Unavailable:
        return self._reference.run(call, after, keeps_state)

    def outside(self, call: Call) -> str:
        return self._reference.outside(call)

    def capture(self, call: Call, device: torch.device) -> tuple[Captured, Sequence[str]]:
        return from_program(self._program, call, device), []


def _in_form_of_example(program: ProgramReference, example: Call, call: Call) -> Call:
    """A program takes its inputs in one order, so those given by name are put into it."""
    if call.kwargs.keys() == example.kwargs.keys():
        call = Call(call.args, {name: call.kwargs[name] for name in example.kwargs})
    names = list(program.constraints.shapes)
    if not call.args and call.kwargs.keys() == set(names):
        tensors = (call.kwargs[name] for name in names)
        return example.map(lambda _: next(tensors))
    if len(call.tensors()) != len(names):
        raise InputError(
            f"The program takes the tensors {', '.join(names)}; you gave {len(call.tensors())}."
        )
    return call


class CapturedSource(AtenSource):
    """A part of another capture, with the inputs that it had there."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured

    def call(self, given: GivenInputs, dims: Mapping[str, int]) -> Call:
        return Call(tuple(self._captured.inputs.values()), {})

    def signature(self, call: Call, device: torch.device) -> None:
        return None

    def run_eagerly(
        self, call: Call, after: EagerRun | None = None, keeps_state: bool = False
    ) -> None:
        return None

    def capture(self, call: Call, device: torch.device) -> tuple[Captured, Sequence[str]]:
        return self._captured, []
