"""Between protos that point at the workspace's weights and onnx-ir models."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.onnx.ort.worker.settings import INLINE_BYTES


def to_ir(weights: Weights, model: ModelProto) -> tuple[ir.Model, dict[int, tuple[Any, Any]]]:
    """An IR model, and by id the tensors in it that are views of our files.

    onnx-ir would open each external tensor on a file descriptor of its own.
    """
    weights.ready()
    result = ir.serde.deserialize_model(model)
    ir.external_data.set_base_dir(result.graph, weights.folder)
    files: dict[str, Any] = {}
    views = {}
    for value in _initializers(result):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
            name = str(tensor.location)
            if name not in files:
                files[name] = np.memmap(weights.folder / name, np.uint8, "r").view(np.ndarray)
            raw = files[name][tensor.offset or 0 :][: tensor.nbytes]
            array = raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
            value.const_value = view = ir.Tensor(array, tensor.dtype, name=tensor.name)
            views[id(view)] = view, tensor
    return result, views


def from_ir(
    weights: Weights, model: ir.Model, views: dict[int, tuple[Any, Any]] | None
) -> ModelProto:
    """The proto of an IR model, which is left as it was. `views` come from `to_ir`."""
    originals = [(value, value.const_value) for value in _initializers(model)]
    try:
        for value, tensor in originals:
            if views is not None and id(tensor) in views:
                value.const_value = views[id(tensor)][1]
            elif tensor is not None and _must_store(weights, tensor):
                extent = weights.store(tensor.tobytes(), share=views is not None)
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    extent.file,
                    extent.offset,
                    extent.length,
                    tensor.dtype,
                    shape=shape,
                    name=value.name or "",
                )
        return ir.serde.serialize_model(model)
    finally:
        for value, tensor in originals:
            value.const_value = tensor


def _must_store(weights: Weights, tensor: ir.TensorProtocol) -> bool:
    if isinstance(tensor, ir.ExternalTensor):
        return Path(tensor.base_dir) != weights.folder
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= INLINE_BYTES


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]
