import numpy as np
import onnx
import pytest

from benchmarks.fusions import exported_minilm, padded_batch
from tests.models import plain_run

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]


def test_the_guard_stops_one_tool_and_the_other_fuses_all_six_layers(debug, tmp_path):
    path, inputs = exported_minilm(), padded_batch(8)
    s = debug(path, inputs)
    s.passes.enable("transformers")
    [miss] = s.passes["FusionAttention"].why_not
    nodes = onnx.load(path, load_external_data=False).graph.node
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    guards = [n.name for n in nodes if n.op_type == "Where" and softmaxes.intersection(n.input)]
    assert [miss.node, *miss.others] == guards and len(guards) == 6
    assert miss.reason == "wanted Softmax, found Where"
    s.passes.reset()
    s.passes.enable("ort_fusions")
    s.save_model(fused := tmp_path / "fused.onnx", graph="ort_fusions")
    assert [node.op_type for node in onnx.load(fused).graph.node].count("Attention") == 6
    for name, expected in plain_run(path, inputs).items():
        np.testing.assert_allclose(plain_run(fused, inputs)[name], expected, atol=1e-4)
