import numpy as np
import pytest
import torch
from torch import nn

from tests.compile.models import normal

pytestmark = pytest.mark.slow


def loss(output):
    return output.square().mean()


def network(rate):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(rate), nn.Linear(64, 2))


def test_a_step_gives_autograds_gradients_and_a_budget_saves_less(compiled):
    model, x = network(0.0), normal(32, 8)
    session = compiled(model, x, train=True, loss=loss)
    for graph in (session.exported, session.optimized):
        assert {"forward", "backward"} <= {node.phase for node in graph.nodes}
    gradients = session.run().resume().gradients
    loss(model(x)).backward()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-6)
    memory = session.memory()
    assert memory.peak_bytes == pytest.approx(memory.measured(reuse=True).peak_bytes, rel=0.02)
    assert session.recompute["budget=0"].saved_bytes == 32 * 64 * 4
    assert "activation_memory_budget = 0" in session.recompute.enable("budget=0").code()
    assert "recompute" in {node.phase for node in session.optimized.nodes}
    assert session.compare().ok


def test_dropout_is_compared_only_where_the_draws_are_eagers(compiled):
    model, x = network(0.5), normal(32, 8)
    with pytest.warns(match="fallback_random"):
        session = compiled(model, x, train=True, loss=loss)
    assert session.compare().skipped
    session.configure(compile_options={"fallback_random": True})
    comparison = session.compare()
    assert comparison.ok and not comparison.skipped and comparison.error < 1e-5
