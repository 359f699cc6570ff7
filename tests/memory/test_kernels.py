"""What single kernels allocate: the prediction against the runtime's own allocator."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import gdebug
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
def test_attention_takes_the_scratch_space_that_its_rule_gives(
    debug, monkeypatch, shape, mask, options
):
    monkeypatch.setattr("gdebug.backends.aten.trying.MOST_TRIED_BYTES", 0)

    def attend(x, mask):
        return scaled_dot_product_attention(x, x, x, mask, **options)

    memory = debug(attend, (torch.ones(shape), mask), target="torch").memory("exported")
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.02)


KERNELS = {
    "small convolution": (lambda: nn.Conv2d(3, 8, 3), (1, 3, 16, 16)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(8, 8, 2, 2), (2, 8, 8, 8)),
    "upsampling": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (2, 8, 8, 8)),
    "lstm": (lambda: nn.LSTM(16, 32, batch_first=True), (2, 16, 16)),
    "rms norm": (lambda: nn.RMSNorm(32), (2, 8, 32)),
    "einsum": (lambda: lambda x: torch.einsum("bqhd,bkhd->bhqk", x, x), (2, 8, 4, 32)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_the_work_inside_an_op_is_predicted_and_saved(debug, tmp_path, name):
    build, shape = KERNELS[name]
    s = debug(build(), torch.randn(shape), target="torch")
    memory = s.memory()
    assert memory.peak_bytes > sum(b.nbytes for b in memory.buffers if "scratch" not in b.name)
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.02)
    first, second = memory.live_at()[:2]
    assert not memory.can_share(first.name, second.name)
    s.save(tmp_path / "a.gdebug")
    assert gdebug.load(tmp_path / "a.gdebug").memory().buffers == memory.buffers


def small_transformer(name):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    encoder, ids = sizes | {"intermediate_size": 64}, torch.full((2, 16), 5)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "ModernBERT":
        config = transformers.ModernBertConfig(vocab_size=99, pad_token_id=0, **encoder)
    elif name == "CLIP":
        vision = encoder | {"image_size": 32, "patch_size": 8}
        config = transformers.CLIPConfig(
            text_config=encoder | {"vocab_size": 99}, vision_config=vision
        )
        inputs["pixel_values"] = torch.ones(2, 3, 32, 32)
    else:
        widths = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_layers": 1}
        config = transformers.BartConfig(vocab_size=99, use_cache=False, **widths, **sizes)
    return transformers.AutoModel.from_config(config), inputs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ModernBERT", "CLIP", "BART"])
def test_a_small_transformers_peak_is_the_measured_one(debug, name):
    memory = debug(*small_transformer(name), target="torch").memory()
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.01)
