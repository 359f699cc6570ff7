"""A module and its loss as ONNX, in training mode.

The exporter is made for inference, and drops what only training needs. That is put back here.
"""

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gdebug.backends.frames import is_framework
from gdebug.backends.onnx.model import protos, torch_export
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.onnx.training.preparing import STOP
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.axes import Axes
from gdebug.backends.pytorch.modules import Call, borrowed, tensors_in
from gdebug.backends.pytorch.outputs import Loss, loss_of
from gdebug.backends.pytorch.programs import Constraints
from gdebug.errors import GdebugError, ModelError


def export_step(
    module: torch.nn.Module,
    call: Call,
    loss: Loss | None,
    axes: Axes,
    weights: Weights,
) -> tuple[ModelProto, Constraints]:
    """The model, whose one output is the loss."""
    watch, failures = _Gradients(), list[GdebugError]()

    def finish(_module: Any, _inputs: Any, output: Any) -> Any:
        try:
            return loss_of(output, loss)
        except GdebugError as error:
            failures.append(error)
            raise

    with (
        borrowed(module, call, train=True),
        private.without_checkpoints(lambda: None),
        torch.enable_grad(),
    ):
        names = _train_everything(module)
        module.register_forward_hook(finish)
        module.register_forward_pre_hook(lambda *_: watch.begin())
        module.register_forward_hook(lambda *_: watch.end(), always_call=True)
        try:
            model, constraints = torch_export.from_module(module, call, axes, weights)
        except ModelError as error:
            raise (failures[0] if failures else error) from None
    if watch.custom:
        raise ModelError(
            f"ONNX has no form for the backward of a custom autograd function: {watch.custom}\n"
            'target="torch" records it.'
        )
    _merge_tied(model, names)
    for graph in protos.graphs(model.graph):
        for node in graph.node:
            _restore_training(node, graph)
    return model, constraints


def _train_everything(module: torch.nn.Module) -> dict[str, str]:
    """So that one export serves every set of trained parameters. Returns name → first name."""
    made: dict[int, tuple[str, torch.nn.Parameter]] = {}
    names = {}
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        if id(parameter) not in made:
            counterpart = torch.nn.Parameter(parameter.detach(), parameter.is_floating_point())
            made[id(parameter)] = name, counterpart
        names[name], counterpart = made[id(parameter)]
        owner, _, key = name.rpartition(".")
        private.own_tensors(module.get_submodule(owner))[0][key] = counterpart
    return names


class _Gradients(TorchFunctionMode):
    """Marks where `detach`, `no_grad` and padding stop a gradient, and notes custom functions."""

    def __init__(self) -> None:
        self.custom = ""

    def begin(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> None:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cut = (
            isinstance(result, torch.Tensor)
            and result.is_floating_point()
            and not result.requires_grad
            and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        )
        if is_cut and private.is_in_autograd_function():
            frames = [f for f in traceback.extract_stack() if not is_framework(f.filename)]
            where = "".join(f"\n  at {f.filename}:{f.lineno}: {f.line}" for f in frames[-2:])
            self.custom = self.custom or f'the node "{func.__name__}" is inside one.{where}'
        elif is_cut and all(result is not given for given in args):
            return _stopped(result)
        elif func is functional.embedding and kwargs and kwargs.get("padding_idx") is not None:
            is_padding = args[0].unsqueeze(-1) == kwargs["padding_idx"] % len(args[1])
            return torch.where(is_padding, _stopped(result), result)
        return result


def _stopped(value: torch.Tensor) -> torch.Tensor:
    return torch.onnx.ops.symbolic(
        "::Identity", [value], dtype=value.dtype, shape=value.shape, metadata_props={STOP: "1"}
    )


def _merge_tied(model: ModelProto, names: Mapping[str, str]) -> None:
    """The exporter may call a tied weight by any of its names."""
    kept = {names.get(tensor.name, tensor.name): tensor for tensor in model.graph.initializer}
    for name, tensor in kept.items():
        tensor.name = name
    for at in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[at] is not kept.get(model.graph.initializer[at].name):
            del model.graph.initializer[at]
    for graph in protos.graphs(model.graph):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]


def _restore_training(node: NodeProto, graph: Any) -> None:
    """Batch norms come out in eval mode, and the dropout inside attention switched off."""
    call = next((e.value for e in node.metadata_props if e.key == "pkg.torch.onnx.fx_node"), "")
    if node.op_type == "BatchNormalization" and ", True, " in call:
        attributes = [a for a in node.attribute if a.name != "training_mode"]
        node.attribute.extend([helper.make_attribute("training_mode", 1), *attributes])
        del node.attribute[: -len(attributes) - 1]
        node.output.extend(
            f"{node.output[0]}_{part}" for part in ("mean", "var")[len(node.output) - 1 :]
        )
    if node.op_type == "Dropout":  # so that a comparison can give both graphs the same mask
        node.output.extend([f"{node.output[0]}_mask"][len(node.output) - 1 :])
    if node.op_type == "Dropout" and len(node.input) == 2 and "attention" in call:
        node.input.append(f"{node.output[0]}_training")
        graph.initializer.append(numpy_helper.from_array(np.array(True), node.input[2]))
