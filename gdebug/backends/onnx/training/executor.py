"""Stepping through a gradient graph."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from gdebug.backend.executor import Handle
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from gdebug.backends.onnx.training.step_graph import YIELD
from gdebug.errors import RunError
from gdebug.graph.model import Node

_SHAPE_FROM_GRAPH = ("MaxPoolGrad", "AveragePoolGrad")
"""These kernels read the shape of their result from the graph, and crash without one."""


class StepExecutor(OnnxExecutor):
    def run_node(self, node: Node, values: Mapping[str, Handle]) -> Sequence[Handle]:
        if node.op == YIELD:
            loss = values[node.inputs[0]]
            return [self.put(np.ones(loss.shape or (), loss.dtype))]
        # A repeat draws the same mask as its original only from a new generator.
        if "seed" in node.attributes or node.op in _SHAPE_FROM_GRAPH:
            own = (node.name, node.signature)
            self._kernels = {
                key: kernel for key, kernel in self._kernels.items() if key[0] not in own
            }
        return super().run_node(node, values)

    def _kernel(
        self, node: Node, proto: NodeProto, handles: Sequence[Handle], device: str, exact: bool
    ) -> tuple[str, bytes]:
        name, data = super()._kernel(node, proto, handles, device, exact)
        if node.op not in _SHAPE_FROM_GRAPH:
            return name, data
        model, sizes = ModelProto.FromString(data), self._root.values[node.outputs[0]].sizes
        if sizes is None:
            raise RunError('Its kernel needs a static shape. Try shapes="static".')
        model.graph.output[0].type.CopyFrom(protos.make_type(handles[0].dtype, sizes))
        return f"{name}{sizes}", model.SerializeToString()
