"""What is trained: a module with its loss, or an ONNX model that computes one."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from onnx import ModelProto

from gdebug.backend.reference import EagerRecord
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile, OnnxSource
from gdebug.backends.onnx.training.preparing import lower_opset
from gdebug.errors import UsageError
from gdebug.graph.sizes import is_float


class Origin(Protocol):
    opened: OnnxSource
    """A model whose one output is the loss."""

    @property
    def is_live(self) -> bool:
        """Whether it is a module, which the user's cells use too."""

    def parameters(self) -> Mapping[str, bool]:
        """name → whether it is trained"""

    def allow(self, dims: Mapping[str, int], is_dynamic: bool) -> None:
        """Make `opened` one that takes these sizes."""

    def reference(self, dims: Mapping[str, int]) -> EagerRecord | None: ...


def is_onnx(model: Any) -> bool:
    return (
        isinstance(model, str | os.PathLike | ModelProto)
        or not callable(model)
        or hasattr(model, "model_proto")
    )


class FileOrigin:
    is_live = False

    def __init__(self, opened: OnnxSource, loss: Any) -> None:
        model, file = protos.copy_of(opened.file.model), opened.file
        outputs = {value.name: protos.read_type(value.type) for value in model.graph.output}
        scalars = [
            name
            for name, (dtype, shape) in outputs.items()
            if is_float(dtype) and all(size == 1 for size in shape or ())
        ]
        chosen = [n for n in scalars if n == (loss or "loss")] or ([] if loss else scalars)
        if len(chosen) != 1:
            listed = ", ".join(
                f"{name} {list(shape or ())}" for name, (_, shape) in outputs.items()
            )
            raise UsageError(
                f"Training an ONNX model needs a scalar loss among its outputs: the only scalar, "
                f'the one called "loss", or one that loss= names as text. It has {listed}.'
            )
        for at in reversed(range(len(outputs))):
            if model.graph.output[at].name != chosen[0]:
                del model.graph.output[at]
        self.opened = replace(
            opened, file=ModelFile(lower_opset(model), file.workspace, file.weights)
        )

    def parameters(self) -> Mapping[str, bool]:
        """A file does not say. Its float tensors are, but for scalars and running statistics."""
        graph = self.opened.file.model.graph
        statistics = {
            n for node in graph.node if node.op_type == "BatchNormalization" for n in node.input[3:]
        }
        return {
            tensor.name: True
            for tensor in graph.initializer
            if is_float(protos.dtype_name(tensor.data_type))
            and tensor.dims
            and tensor.name not in statistics
        }

    def allow(self, dims: Mapping[str, int], is_dynamic: bool) -> None:
        """Its axes are as the file states them."""

    def reference(self, dims: Mapping[str, int]) -> EagerRecord | None:
        return None
