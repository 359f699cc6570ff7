import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gdebug.recompute.budget_planner import budget_of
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


def test_what_lies_behind_dropout_is_compared_and_blamed(compiled):
    def careless(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    def model(x):
        h = nn.functional.dropout(x, 0.5)
        h = h.sin()
        return h * 2

    options = {"post_grad_custom_post_pass": careless}
    with pytest.warns(match="fallback_random"):
        session = compiled(model, normal(32), compile_options=options)
    assert session.blame().source.code == "h = h.sin()" and not session.check().ok
    session.passes.disable("post_grad_custom_post_pass")
    comparison = session.compare()
    assert comparison.ok and comparison.error < 1e-5 and "only checked" in comparison.skipped[0]
    session.passes.disable("inductor_random")
    assert session.compare().ok and not session.compare().skipped


def test_a_budget_that_draws_the_mask_anew_is_wrong_and_not_offered(compiled):
    with pytest.warns(match="fallback_random"):
        session = compiled(network(0.5), normal(32, 8), train=True, loss=loss)
    session.recompute.plan = {"budget=0"}
    assert session.recompute.code().startswith("# Do not train with this")
    blame = session.blame()
    assert (blame.symptom, blame.stage) == ("values", "partitioner")
    assert "backward pass draws random numbers" in blame.headline
    assert all(budget_of(point.plan) != 0 for point in session.recompute.frontier())


class Checkpointed(nn.Module):
    def __init__(self, layer, is_reentrant):
        super().__init__()
        self.first, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)
        self.layer, self.is_reentrant = layer, is_reentrant

    def forward(self, x):
        h = checkpoint(self.layer, self.first(x), use_reentrant=self.is_reentrant)
        return h.sin(), self.unused(x)


@pytest.mark.filterwarnings("ignore:The model draws")
def test_a_reentrant_checkpoint_with_dropout_agrees_and_a_gradient_of_zeros_is_named(compiled):
    model = Checkpointed(nn.Dropout(0.5), is_reentrant=True)
    comparison = compiled(model, normal(8, 8), train=True, loss=lambda o: loss(o[0])).compare()
    assert comparison.ok and comparison.error < 1e-5
    assert 'the gradient of "unused.bias", "unused.weight" is None' in comparison.headline


def test_a_checkpointed_batch_norm_counts_its_batch_twice_only_in_eager_mode(compiled):
    model = Checkpointed(nn.BatchNorm1d(8), is_reentrant=False)
    comparison = compiled(model, normal(8, 8), train=True, loss=lambda o: loss(o[0])).compare()
    wrong = {row.name for row in comparison.rows if row.status == "wrong"}
    assert "layer.num_batches_tracked (written)" in wrong and not comparison.ok


@pytest.mark.filterwarnings("ignore:The model draws", "ignore:An input requires")
def test_draws_inside_a_checkpoint_count_beside_others(compiled):
    def model(x):
        torch.get_rng_state()
        return checkpoint(nn.functional.dropout, x.sin(), use_reentrant=False), torch.rand_like(x)

    comparison = compiled(model, normal(16).requires_grad_()).compare()
    assert comparison.ok and "sets the generator back" not in comparison.headline


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, x):
        context.layer, context.state = layer, torch.get_rng_state()
        context.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(context.state)
            return None, *torch.autograd.grad(context.layer(x), x, gradient)


@pytest.mark.filterwarnings("ignore:The model draws", "ignore:An input requires")
def test_a_checkpoint_that_does_not_get_inductors_draws_back_is_wrong(compiled):
    def model(x):
        return OwnCheckpoint.apply(lambda h: nn.functional.dropout(h) * 3, x * 2)

    session = compiled(model, normal(64).requires_grad_())
    comparison = session.compare()
    assert not comparison.ok and "sets the generator back" in comparison.headline
    assert session.blame().passes == ["inductor_random"]
    session.passes.disable("inductor_random")
    assert session.compare().ok


def test_a_hook_on_a_parameter_changes_its_gradient(compiled):
    model = nn.Linear(8, 2, bias=False)
    model.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    session = compiled(model, x := normal(32, 8), train=True, loss=loss)
    loss(model(x)).backward()
    np.testing.assert_allclose(session.run().resume().gradients["weight"], model.weight.grad, 1e-5)
