"""Counting how often the nodes in loops run, since the profiler keeps about 2 kB for each time."""

import itertools
import uuid

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from gdebug.backends.onnx.model import protos


def counting_model(model: ModelProto) -> ModelProto:
    """A copy whose one output is how many bodies, and nodes in them, a run has run.

    Each body gives its own count as one more output, which a Loop or a Scan stacks.
    """
    copy = onnx.inliner.inline_local_functions(model) if model.functions else protos.copy_of(model)
    names = map(f"{uuid.uuid4().hex} {{}}".format, itertools.count())

    def count(graph: GraphProto, own: int) -> None:
        owners = [n for n in graph.node if n.op_type in ("If", "Loop", "Scan") and not n.domain]
        terms, value = [next(names)], numpy_helper.from_array(np.array(own, np.float32))
        added = [helper.make_node("Constant", [], terms, value=value)]
        for node in owners:
            for _, body in protos.bodies(node):
                count(body, len(body.node) + 1)
            for attribute in node.attribute:
                if attribute.name.startswith("scan_output_") and attribute.ints:
                    attribute.ints.append(0)
            node.output.append(next(names))
            terms.append(next(names))
            added.append(helper.make_node("ReduceSum", node.output[-1:], terms[-1:], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(next(names), TensorProto.FLOAT, []))
        graph.node.extend([*added, helper.make_node("Sum", terms, [graph.output[-1].name])])

    del copy.graph.output[:]
    count(copy.graph, 0)
    return copy
