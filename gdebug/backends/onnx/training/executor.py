"""Stepping through a gradient graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from gdebug.backend.executor import Handle
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.ort.remote import Family
from gdebug.backends.onnx.ort.worker.settings import NodeModel
from gdebug.backends.onnx.training.step_graph import YIELD
from gdebug.errors import RunError
from gdebug.graph.model import Node

_SHAPE_FROM_GRAPH = ("MaxPoolGrad", "AveragePoolGrad")
"""These kernels read the shape of their result from the graph, and crash without one."""


def _is_built_anew(node: Node) -> bool:
    """A repeat draws the same mask as its original only from a new generator."""
    return "seed" in node.attributes or node.op in _SHAPE_FROM_GRAPH


class StepExecutor(OnnxExecutor):
    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        if node.op == YIELD:
            loss = values[node.inputs[0]]
            return [self.put(np.ones(loss.shape or (), loss.dtype))]
        return super().run_node(node, values)

    def can_batch(self, node: Node) -> bool:
        return node.op != YIELD and not _is_built_anew(node) and super().can_batch(node)

    def _family(self, node: Node, device: str) -> Family:
        return Family(self._worker) if _is_built_anew(node) else super()._family(node, device)

    def _model(
        self,
        node: Node,
        proto: NodeProto,
        handles: Sequence[Handle],
        device: str,
        constants: Mapping[str, TensorProto] | None,
    ) -> NodeModel:
        usual = super()._model(node, proto, handles, device, constants)
        if node.op not in _SHAPE_FROM_GRAPH:
            return usual
        model, sizes = ModelProto.FromString(usual.data), self._root.values[node.outputs[0]].sizes
        if sizes is None:
            raise RunError('Its kernel needs a static shape. Try shapes="static".')
        model.graph.output[0].type.CopyFrom(protos.make_type(handles[0].dtype, sizes))
        return replace(usual, data=model.SerializeToString())
