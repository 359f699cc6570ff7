"""A small transformer on each target and device, against eager PyTorch."""

import numpy as np
import pytest
import torch

import gdebug
from gdebug.examples.transformer import small_transformer


@pytest.fixture(scope="module", params=["onnx-cpu", "torch-cpu", "onnx-cuda", "torch-cuda"])
def opened(request):
    target, device = request.param.split("-")
    model, tokens = small_transformer(layers=2)
    try:
        session = gdebug.debug(model, tokens, target=target, device=device)
    except gdebug.SetupError as error:
        pytest.skip(f"no {device} device here: {error}")
    with session:
        yield session, model(tokens).detach().numpy(), device


def test_the_optimized_graph_is_smaller_and_its_lineage_is_whole(opened):
    s, _, _ = opened
    diff, names = (
        s.diff(),
        [{node.name for node in graph.nodes} for graph in (s.exported, s.optimized)],
    )
    assert len(names[1]) < len(names[0])
    assert {*diff.kept, *diff.changed, *diff.removed} == names[0]
    assert {*diff.kept, *diff.changed, *diff.added} == names[1]
    assert all(node.source and set(node.origins) <= names[0] for node in s.optimized.nodes)
    assert all(s.passes[s.optimized.node(name).created_by].fired for name in diff.added)


@pytest.mark.parametrize("graph", ["exported", "optimized"])
def test_stepping_forwards_and_backwards_equals_eager(opened, graph):
    s, expected, device = opened
    state = torch.get_rng_state()
    run = s.run(graph, history_bytes=50_000).break_on(nonfinite=True)
    (name,) = run.graph.outputs
    bound = 2e-3 if device == "cuda" else 1e-4  # TF32
    np.testing.assert_allclose(run.resume().value(name), expected, bound, bound)
    first, summary = run.value(name), run.summary(name)
    np.testing.assert_array_equal(run.back(30).resume().value(name), first)
    assert (summary.min, summary.std, sum(summary.histogram)) == pytest.approx(
        (first.min(), first.std(), first.size), 1e-4
    )
    assert np.array_equal(run.window(name, start=[1]).cells, first[1])
    assert run.device_of(name) == device
    assert torch.equal(torch.get_rng_state(), state)


def test_compare_blame_profile_and_memory_work(opened):
    s, _, device = opened
    assert (s.compare().ok, s.compare().export.ok, s.blame().symptom) == (True, True, "none")
    assert {row.name for row in s.profile(repeats=1).nodes} == {
        node.name for node in s.optimized.nodes
    }
    memory = s.memory()
    assert memory.peak_bytes <= memory.arena_bytes <= memory.cluster_bytes <= memory.total_bytes
    if device == "cpu":
        assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.05)
