"""Lossy copies of a model from ONNX Runtime's own converters, and errors from plain sessions."""

import copy
import tempfile
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.models import plain_run


def named(model):
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def in_float16(model):
    return convert_float_to_float16(copy.deepcopy(model), keep_io_types=True)


def in_int8(model, feed=None, ops=None):
    """Static if it is given a feed to calibrate on."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/int8.onnx"
        if feed is None:
            quantize_dynamic(copy.deepcopy(model), path, weight_type=QuantType.QUInt8)
        else:
            reader = SimpleNamespace(get_next=[None, feed].pop)
            quantize_static(copy.deepcopy(model), path, reader, op_types_to_quantize=ops)
        return onnx.load(path)


def plain_error(first, second, feed, level="ORT_DISABLE_ALL"):
    (expected,), (actual,) = (
        plain_run(first, feed).values(),
        plain_run(second, feed, level).values(),
    )
    return np.linalg.norm(actual.astype("f8") - expected) / np.linalg.norm(expected.astype("f8"))
