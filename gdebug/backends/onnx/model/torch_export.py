"""PyTorch models as ONNX, with a record of what they gave in eager mode."""

import contextlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto
from torch.overrides import TorchFunctionMode

from gdebug.backend.reference import EagerRecord
from gdebug.backends.arrays import to_array
from gdebug.backends.frames import source_from
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model.ir_bridge import from_ir
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.pytorch import modules as torch_modules
from gdebug.backends.pytorch.export import export_program as aten_program
from gdebug.backends.pytorch.export import refuse_torchscript
from gdebug.backends.pytorch.modules import (
    Call,
    EagerRun,
    borrowed,
    cause_of,
    run_eagerly,
    tensors_in,
)
from gdebug.backends.quiet import quiet
from gdebug.errors import ModelError

Exported = tuple[ModelProto, Any, EagerRecord | None]
"""The model, its inputs as `inputs.bind` takes them, and the eager record."""


def export_module(
    module: torch.nn.Module, call: Call, dims: Mapping[str, int], weights: Weights
) -> Exported:
    refuse_torchscript(module)
    with borrowed(module):
        eager = run_eagerly(module, call.copy())
    with borrowed(module):
        module.register_forward_hook(torch_modules.keep_tensor_outputs)
        model, given = export_as_it_is(module, call, dims, weights)
    return model, given, _record(model, eager)


def export_as_it_is(
    module: torch.nn.Module, call: Call, dims: Mapping[str, int], weights: Weights
) -> tuple[ModelProto, Any]:
    """In the mode that the module is in."""
    axes = torch_modules.dynamic_axes(call, dims)
    example = torch_modules.widened(call, axes)
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, named in zip(example.tensors(), axes, strict=True):
        shapes[tensor] = dict.fromkeys(named, torch.export.Dim.DYNAMIC)
    program = _export(module, example, shapes if dims else None)
    _name_axes(program.model, axes)
    model = from_ir(weights, program.model, None)
    return model, _inputs_of(model, call)


def export_program(program: Any, inputs: Any, weights: Weights) -> Exported:
    """An `ExportedProgram`. Its own example inputs serve if none are given."""
    exported = _export(program, Call((), {}), None)
    model = from_ir(weights, exported.model, None)
    if inputs is not None or program.example_inputs is None:
        return model, _flat(inputs), None
    call = Call(*program.example_inputs).copy()
    module = program.module()
    with borrowed(module):
        eager = run_eagerly(module, call.copy())
    return model, _inputs_of(model, call), _record(model, replace(eager, modules=[]))


def adopt_onnx_program(program: Any, inputs: Any, weights: Weights) -> Exported:
    model = from_ir(weights, program.model, None)
    example = program.exported_program and program.exported_program.example_inputs
    given = _inputs_of(model, Call(*example)) if inputs is None and example else _flat(inputs)
    return model, given, None


def _flat(inputs: Any) -> Any:
    return tuple(tensors_in(inputs)) or inputs if isinstance(inputs, tuple) else inputs


def _inputs_of(model: ModelProto, call: Call) -> tuple[Any, ...] | None:
    tensors = call.tensors()
    if len(tensors) != len(feeds.required(model)):
        return None
    # ONNX holds a complex number as a last axis of two.
    return tuple(to_array(torch.view_as_real(t) if t.is_complex() else t) for t in tensors)


class _ContiguousAttention(TorchFunctionMode):
    """The exporter traces twice. Attention with a learned bias, as in T5 and Swin, gets another
    kernel the second time, whose strides do not fit the views of the first."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            return result.clone(memory_format=torch.contiguous_format)
        return result


def _export(model: Any, call: Call, shapes: Any) -> Any:
    try:
        return _export_once(model, call, shapes)
    except ModelError as error:
        if "Cannot view a tensor" not in str(error):
            raise
    with _ContiguousAttention():
        return _export_once(model, call, shapes)


def _export_once(model: Any, call: Call, shapes: Any) -> Any:
    try:
        # On failure the exporter prints the whole partial graph.
        with quiet("torch", "torch.onnx"), contextlib.redirect_stderr(io.StringIO()):
            return torch.onnx.export(
                model,
                call.args,
                kwargs=call.kwargs,
                dynamo=True,
                optimize=False,
                verbose=False,
                dynamic_shapes=shapes and shapes.dynamic_shapes(model, call.args, call.kwargs),
            )
    except Exception as error:
        cause = cause_of(error)
        raise ModelError(
            f"PyTorch cannot export this model to ONNX. {cause}{_ops_at_fault(model, call, cause)}"
            '\ntarget="torch" shows its ATen graph instead, or a trace of one run.'
        ) from None


def _ops_at_fault(model: Any, call: Call, cause: str) -> str:
    """The op that the exporter stopped at, and the custom ones that it would stop at next."""
    named = re.search(r"op='(\w+\.\w+)'", cause)
    if named is None:
        return ""
    try:
        program = model if not isinstance(model, torch.nn.Module) else aten_program(model, call)
    except Exception:
        return ""
    lines = {
        f"\n  {node.target} at {source}: {source.code}": None
        for node in program.graph.nodes
        if f"{node.target}".startswith(f"{named[1]}.")
        or getattr(node.target, "namespace", "aten")
        not in ("aten", "prims", "higher_order", "onnx")
        if (source := source_from(node.meta.get("stack_trace") or ""))
    }
    return "\nOps with no ONNX form:" + "".join(list(lines)[:10]) if lines else ""


def _name_axes(model: Any, axes: list[dict[int, str]]) -> None:
    """Replace the exporter's symbols (`s31`) by the user's names."""
    names = {
        str(value.shape[axis]): name
        for value, named in zip(model.graph.inputs, axes, strict=False)
        for axis, name in named.items()
    }
    for graph in model.graphs() if names else ():
        for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
            if value.shape is not None and not value.shape.is_static():
                value.shape = type(value.shape)(
                    dim
                    if isinstance(dim, int) or dim.value is None
                    else re.sub(r"\bs\d+\b", lambda m: names.get(m[0], m[0]), str(dim))
                    for dim in value.shape
                )


def _record(model: ModelProto, eager: EagerRun) -> EagerRecord | None:
    if any(output.dtype.kind == "c" for output in eager.outputs):
        return None
    return eager.record([value.name for value in model.graph.output])
