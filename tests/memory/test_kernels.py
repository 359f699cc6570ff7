"""What single kernels allocate: the prediction against the runtime's own allocator."""

import re

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import conformance, in_place
from tests.models import parse

WATCHED = (
    "scatter|softmax_axis_1$|bitcast_2d|shrink|batchnorm|optional_get|tree_ensemble|^test_relu$"
)


@pytest.mark.slow
def test_a_sample_of_onnxs_own_cases_allocate_what_is_predicted():
    cases = conformance.node_cases()
    sample = [c for at, c in enumerate(cases) if at % 23 == 0 or re.search(WATCHED, c.name)]
    ops = in_place.by_op(case for case in sample if "attention" not in case.name)
    assert all(ops[op] for op in ("ScatterND", "TensorScatter", "Softmax", "BatchNormalization"))
    assert sum(map(len, ops.values())) > 100
    assert not {n: p for found in ops.values() for n, p in found.items() if p[0] != p[1]}


@pytest.mark.parametrize(
    "op",
    [
        "ScaledTanh<alpha = 1.0, beta = 1.0>",
        "ParametricSoftplus<alpha = 1.0, beta = 1.0>",
        "com.microsoft.Gelu",
        "com.microsoft.Trilu",
        "ai.onnx.ml.Scaler<scale = [1.0], offset = [1.0]>",
        "ai.onnx.ml.Normalizer",
        "ai.onnx.ml.Binarizer",
    ],
)
def test_ops_that_have_no_published_case_allocate_what_is_predicted(op):
    model = parse(f"g (float[4,4] x) => (float[4,4] y) {{ y = {op}(x) }}", opset=9)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    predicted, measured = in_place.bytes_in_use(model, {"x": np.ones((4, 4), np.float32)})
    assert predicted == measured


@pytest.mark.parametrize("axis", ["n", "?"])
def test_nothing_is_in_place_where_the_runtime_does_not_know_the_shape(debug, axis):
    body = "a = Neg(x) b = Relu(a) c = ReduceMax(b) y = Neg(c)"
    s = debug(parse(f"g (float[{axis},64] x) => (float[1,1] y) {{ {body} }}"))
    assert s.memory().live_bytes == list(s.memory().measured().curve)
    s.configure(order="priority")
    assert (
        s.memory().peak_bytes == s.memory().measured().peak_bytes == (260 if axis == "n" else 512)
    )


@pytest.mark.parametrize(
    ("shape", "mask", "options"),
    [
        ((2, 4, 64, 16), torch.ones(2, 1, 64, 64, dtype=torch.bool), {}),
        ((1, 2, 200, 8), torch.zeros(200, 200), {}),
        ((1, 1, 800, 8), None, {"is_causal": True}),
        ((4, 64, 16), None, {}),
        ((4, 64, 16), None, {"is_causal": True}),
        ((2, 4, 64, 16), torch.ones(4, 64, 64, dtype=torch.bool), {}),
    ],
)
def test_attention_takes_the_scratch_space_that_is_predicted(debug, shape, mask, options):
    def attend(x, mask):
        return scaled_dot_product_attention(x, x, x, mask, **options)

    memory = debug(attend, (torch.ones(shape), mask), target="torch").memory("exported")
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.02)
