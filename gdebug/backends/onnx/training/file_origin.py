"""An ONNX model to train. It computes its own loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gdebug.backends.onnx.inputs.feeds import Feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.origin import FixedOrigin
from gdebug.backends.onnx.model.source import OnnxSource
from gdebug.backends.onnx.training.preparing import lower_opset
from gdebug.errors import UsageError
from gdebug.graph.sizes import is_float


class LossFileOrigin(FixedOrigin):
    """An ONNX model, cut down to the one output that is its loss."""

    def __init__(self, whole: FixedOrigin, loss: Any) -> None:
        super().__init__(_with_only_the_loss(whole.source, loss), whole.store)
        self._whole = whole

    def feeds_from(self, inputs: Any) -> Feeds:
        return self._whole.feeds_from(inputs)

    def parameters(self) -> Mapping[str, bool]:
        """A file does not say. Its float tensors are, but for scalars and running statistics."""
        graph = self.source.file.model.graph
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


def _with_only_the_loss(source: OnnxSource, loss: Any) -> OnnxSource:
    model = protos.copy_of(source.file.model)
    outputs = {value.name: protos.read_type(value.type) for value in model.graph.output}
    scalars = [
        name
        for name, (dtype, shape) in outputs.items()
        if is_float(dtype) and all(size == 1 for size in shape or ())
    ]
    chosen = [n for n in scalars if n == (loss or "loss")] or ([] if loss else scalars)
    if len(chosen) != 1:
        listed = ", ".join(f"{name} {list(shape or ())}" for name, (_, shape) in outputs.items())
        raise UsageError(
            f"Training an ONNX model needs a scalar loss among its outputs: the only scalar, "
            f'the one called "loss", or one that loss= names as text. It has {listed}.'
        )
    for at in reversed(range(len(outputs))):
        if model.graph.output[at].name != chosen[0]:
            del model.graph.output[at]
    return replace(source, file=replace(source.file, model=lower_opset(model)))
