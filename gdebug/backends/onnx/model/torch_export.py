"""PyTorch's ONNX exporter, with errors that name the user's op and line."""

import contextlib
import io
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from onnx import ModelProto
from torch.overrides import TorchFunctionMode

from gdebug.backends.frames import source_from
from gdebug.backends.onnx.model.ir_bridge import from_ir
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.pytorch.axes import Axes, widened
from gdebug.backends.pytorch.export import export_program as aten_program
from gdebug.backends.pytorch.modules import (
    Call,
    cause_of,
)
from gdebug.backends.pytorch.programs import Constraints
from gdebug.backends.pytorch.strays import without_strays
from gdebug.backends.quiet import quiet
from gdebug.errors import ModelError


def from_module(
    module: torch.nn.Module,
    call: Call,
    axes: Axes,
    weights: Weights,
    optional: Collection[str] = (),
) -> tuple[ModelProto, Constraints]:
    """In the mode that the module is in. An axis that is `optional` may come out fixed."""
    example, kinds = widened(call, axes), torch.export.Dim
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, named in zip(example.tensors(), axes, strict=True):
        shapes[tensor] = {
            a: kinds.AUTO if n in optional else kinds.DYNAMIC for a, n in named.items()
        }
    program = _export(module, example, shapes if any(axes) else None)
    constraints = Constraints.of(program.exported_program, _name_axes(program.model, axes))
    return from_ir(weights, program.model, None), constraints


def from_program(program: Any, weights: Weights) -> ModelProto:
    """An `ExportedProgram` or an `ONNXProgram`."""
    if not isinstance(program, torch.onnx.ONNXProgram):
        program = _export(program, Call((), {}), None)
    return from_ir(weights, program.model, None)


class _Exportable(TorchFunctionMode):
    """The exporter traces twice. Attention with a learned bias, as in T5 and Swin, gets another
    kernel the second time, whose strides do not fit the views of the first. And it takes `.data`
    for a constant that has no storage, on which the process crashes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            bias = args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")
            if bias is not None and bias.requires_grad:
                return result.clone(memory_format=torch.contiguous_format)
        return result


def _export(model: Any, call: Call, shapes: Any) -> Any:
    try:
        # On failure the exporter prints the whole partial graph.
        silent = contextlib.redirect_stderr(io.StringIO())
        with quiet("torch", "torch.onnx"), silent, _Exportable(), without_strays(model):
            return torch.onnx.export(
                model,
                call.args if call.kwargs else (*call.args, {}),  # it takes a last dict for kwargs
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


def _name_axes(model: Any, axes: Axes) -> dict[str, str]:
    """Replace the exporter's symbols (`s31`) by the user's names, and return those by symbol."""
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
    return names
