from collections import Counter

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

import gdebug
from benchmarks.models import REPOSITORIES, example_inputs, pretrained
from tests.models import ops, plain_events, plain_saved, wiring

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module", params=list(REPOSITORIES))
def opened(request):
    model, inputs = pretrained(request.param), example_inputs(request.param)
    with gdebug.debug(model, inputs) as session:
        yield request.param, model, inputs, session


def test_nodes_have_lineage_source_lines_and_sizes(opened):
    name, _, _, s = opened
    nodes = s.optimized.nodes
    assert all(node.origins and node.source for node in nodes)
    assert all(s.optimized.node(added).created_by for added in s.diff().added)
    assert all(value.nbytes is not None for value in s.optimized.values.values())
    if name == "resnet":
        leads = [
            [o for o in node.origins if s.exported.node(o).op == "Conv"]
            for node in nodes
            if "Conv" in node.op
        ]
        assert sorted(leads) == sorted(
            [node.name] for node in s.exported.nodes if node.op == "Conv"
        )
        assert len(leads) == 53
    if name == "bert":
        s.passes.disable("MatMulAddFusion")
        assert (len(nodes), len(s.optimized.nodes), ops(s.optimized).count("BiasGelu")) == (
            429,
            321,
            12,
        )
        s.passes.reset()


def test_stepping_equals_eager_and_nothing_raises_an_alarm(opened):
    _, model, inputs, s = opened
    run = s.run().break_on(nonfinite=True).resume()
    expected = model(**{name: torch.tensor(data) for name, data in inputs.items()})[0].detach()
    assert run.done
    np.testing.assert_allclose(run.outputs[s.optimized.outputs[0]], expected, 1e-3, 1e-3)
    assert Counter(row.status for row in s.compare().rows).keys() == {"agrees"}
    assert s.blame().symptom == "none"


def test_graph_and_peak_equal_a_plain_sessions_and_the_arena_is_at_the_floor(opened, tmp_path):
    _, _, inputs, s = opened
    s.configure(level="disable")
    s.save_model(path := tmp_path / "staged.onnx")
    s.configure(level="all")
    with gdebug.debug(path, inputs) as staged:
        assert wiring(staged.optimized) == wiring(plain_saved(path, tmp_path))
        memory = staged.memory()
    held = [
        int(event["args"]["mem_bytes_requested_in_use"])
        for event in plain_events(path, inputs, tmp_path)
    ]
    assert memory.peak_bytes == pytest.approx(max(held), rel=0.05)
    assert memory.arena_bytes <= 1.02 * memory.peak_bytes
    for file in tmp_path.glob("*.onnx"):
        file.unlink()


def test_the_aten_graph_shrinks_equals_eager_and_has_its_measured_peak(opened, debug):
    _, model, inputs, _ = opened
    s = debug(model, inputs, target="torch")
    expected = model(**{name: torch.tensor(data) for name, data in inputs.items()})[0].detach()
    assert len(s.optimized.nodes) < len(s.exported.nodes)
    assert all(node.origins and node.source for node in s.optimized.nodes)
    np.testing.assert_allclose(s.run().resume().value(s.optimized.outputs[0]), expected, 1e-3, 1e-3)
    memory = s.memory()
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.05)
    assert memory.check().ok


@pytest.mark.parametrize("opened", ["bert"], indirect=True)
def test_the_page_of_bert_base_is_under_five_megabytes(opened, tmp_path):
    s = opened[-1]
    s.compare(), s.memory(), s.profile(warmup=0, repeats=1)
    s.to_html(tmp_path / "page.html")
    assert 1e6 < (tmp_path / "page.html").stat().st_size < 5e6


def minilm(name):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def test_a_real_model_is_stepped_on_each_device(debug, device):
    from tests.models import inputs_of, plain_run

    s = debug(minilm("model"), dims={"sequence_length": 4}, device=device)
    run = s.run().resume()
    products = [node for node in s.optimized.nodes if "MatMul" in node.op]
    assert {run.device_of(node.outputs[0]) for node in products} == {device}
    expected = plain_run(minilm("model"), inputs_of(s))["last_hidden_state"]
    np.testing.assert_allclose(run.outputs["last_hidden_state"], expected, 1e-2, 1e-2)


def test_a_quantized_file_raises_no_alarm_and_matches_its_original(debug):
    assert debug(minilm("model_quantized")).blame().symptom == "none"
    s = debug(minilm("model"), against=minilm("model_quantized"))
    integer = [node for node in s.optimized.nodes if node.op == "MatMulInteger"]
    assert [node.origins for node in integer] == [
        (node.name.removesuffix("_quant"),) for node in integer
    ]
    assert len(integer) == 36
    assert all(
        "dense" in layer.name or "embeddings" in layer.name for layer in s.compare().layers[:5]
    )
