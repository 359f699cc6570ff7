import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gdebug
from gdebug.examples.training import LanguageModel, small_language_model
from tests.training.oracles import assert_same, autograd, gradients_of


def stepped(session, graph="optimized", seed=1):
    torch.manual_seed(seed)
    return session.run(graph).resume().gradients


@pytest.mark.slow
def test_stepping_gives_autograds_gradients_and_leaves_the_model_alone(debug, task):
    state, generator = copy.deepcopy(task.model.state_dict()), torch.get_rng_state()
    session = debug(task.model, task.inputs, train=True, loss=task.loss, device=task.device)
    session.recompute.level = 1
    assert session.compare().ok
    assert session.compare().export.ok
    assert torch.equal(torch.get_rng_state(), generator)
    expected = autograd(task.model, task.inputs, task.loss or (lambda output: output.loss))
    for graph in ("exported", "optimized"):
        assert_same(stepped(session, graph), expected)
    assert all(parameter.grad is None for parameter in task.model.parameters())
    torch.testing.assert_close(task.model.state_dict(), state, rtol=0, atol=0)


def test_a_gradient_that_is_only_noise_raises_no_alarm_but_a_wrong_one_does(debug):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(64, 8)
    session = debug(model, x, train=True, loss=lambda output: output.sin().sum())

    def sum_in_reverse(module):
        for node in module.graph.nodes:
            if node.target is torch.ops.aten.sum.dim_IntList:
                with module.graph.inserting_before(node):
                    flipped = module.graph.call_function(
                        torch.ops.aten.flip.default, (node.args[0], [0])
                    )
                node.update_arg(0, flipped)

    def spoil(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.sin.default

    session.passes.register(sum_in_reverse)
    bias = next(row for row in session.compare().rows if row.name.endswith("0_bias_grad"))
    assert (bias.relative > 0.01, bias.status) == (True, "agrees")
    assert session.blame().symptom == "none"
    assert '"0.bias" differs, but is so small' in session.blame().skipped[0]
    session.passes.register(spoil, "wrong_derivative")
    assert session.blame().passes == ["wrong_derivative"]


def test_a_dropout_that_drops_nothing_takes_no_memory(debug):
    layers = nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0), nn.Dropout().eval(), nn.Linear(8, 8)
    sessions = (
        debug(nn.Sequential(*some), torch.randn(64, 8), train=True, loss=torch.sum)
        for some in (layers, layers[:2] + layers[4:])
    )
    assert len({session.memory().total_bytes for session in sessions}) == 1


def test_a_backward_node_names_its_forward_node_and_source_line(debug):
    graph = debug(*small_language_model(2), train=True).optimized
    gelus = [node for node in graph.nodes if node.op == "gelu_backward"]
    assert [node.scope for node in gelus] == [
        ("layer.1", "feed_forward"),
        ("layer.0", "feed_forward"),
    ]
    for node in gelus:
        assert (node.phase, graph.node(node.forward).op) == ("backward", "gelu")
        assert "functional.gelu" in node.source.code
    working = [n for n in graph.nodes if n.phase == "backward" and n.op in ("mm", "bmm", "sum")]
    assert {graph.node(node.forward).op for node in working} == {"addmm", "bmm"}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(8, 8) for _ in range(3))
        self.lstm, self.norm = nn.LSTM(8, 8, 2, dropout=0.3), nn.BatchNorm1d(5)
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.2)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.register_buffer("mean", torch.zeros(8))
        self.body = body

    def forward(self, x):
        return self.second(self.body(self, self.first(x)).tanh()).square().mean()


def hooked(_, h):
    h.register_hook(lambda gradient: gradient * 3)
    return h


def partly_written(_, h):
    h = h.exp() + 1
    before = h * 2
    h[:, :2] = 0
    h[0].mul_(3)
    return h.cos() + before


def averaged(model, h):
    shifted = (h - model.mean).sin()
    model.mean = 0.5 * model.mean + h.detach().mean((0, 1))
    return shifted


BODIES = {
    "custom function": lambda _, h: Reverse.apply(h),
    "tensor hook": hooked,
    "in place": lambda _, h: functional.dropout(torch.relu_(h).clone().add_(1), 0.5, inplace=True),
    "write through a view": partly_written,
    "noise": lambda _, h: (h * torch.randn_like(h)).sin() * torch.empty_like(h).uniform_(),
    "module used twice": lambda model, h: model.first(h.sigmoid()),
    "lstm": lambda model, h: model.lstm(h)[0],
    "lstm on data": lambda model, h: model.lstm(h.detach())[0] + h,
    "interpolate": lambda _, h: functional.interpolate(h.sin(), 16, mode="linear")[..., ::2],
    "attention": lambda model, h: model.attention(h, h, h)[0],
    "batch norm twice": lambda model, h: model.norm(model.norm(h).relu()),
    "spectral norm": lambda model, h: model.spectral(h),
    "buffer assigned": averaged,
    "constant written": lambda _, h: h * torch.tensor([1.0] * 8, device=h.device).add_(1),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.slow
def test_odd_models_step_and_train_as_in_plain_pytorch(debug, body, torch_device, monkeypatch):
    if "lstm" in body:  # cuDNN's layer draws other masks
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    model, x = Odd(BODIES[body]).to(torch_device), torch.randn(4, 5, 8, device=torch_device)
    plain = copy.deepcopy(model)
    session = debug(model, x, train=True, device=torch_device)
    session.recompute.plan = session.optimized.values
    assert session.recompute.extra_flops
    assert_same(stepped(session), autograd(model, (x,)))
    applied = session.recompute.apply()
    for module in (applied, plain):
        torch.manual_seed(2)
        for _ in range(2):
            module(x).backward()
    assert_same(gradients_of(model), gradients_of(plain))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpoint_is_replaced_by_the_plan(debug, reentrant):
    def body(_, h):
        return checkpoint(
            lambda t: functional.dropout(t.sin(), 0.5).exp(), h, use_reentrant=reentrant
        )

    model, x = Odd(body), torch.randn(4, 5, 8)
    with pytest.warns(UserWarning, match="checkpoint calls are left out"):
        session = debug(model, x, train=True)
    assert_same(stepped(session), autograd(model, (x,)))


def test_a_model_that_uses_torch_func_opens_with_nothing_to_recompute(debug):
    model = Odd(lambda _, h: torch.func.grad(lambda t: t.sin().sum())(h))
    x = torch.randn(4, 5, 8)
    with pytest.warns(UserWarning, match="Nothing can be recomputed"):
        session = debug(model, x, train=True)
    assert_same(stepped(session), autograd(model, (x,)))
    assert not len(session.recompute)


def test_frozen_tied_and_unused_parameters(debug):
    model, x = Odd(lambda model, h: model.spare(h)), torch.randn(4, 5, 8)
    model.spare.weight = model.second.weight
    model.first.requires_grad_(False)
    session = debug(model, x, train=True)
    assert_same(stepped(session), autograd(model, (x,)))
    without = session.optimized.training.without_gradient
    assert (without["first.weight"], without["norm.bias"]) == ("frozen", "no gradient reaches it")
    before = session.exported
    session.configure(train=False)
    session.configure(train=True)
    assert session.exported is before
    model.first.requires_grad_(True)
    assert "first.weight" in stepped(session)


def test_where_gradients_stop(debug):
    def body(model, h):
        with torch.no_grad():
            scale = h.abs().mean()
        model.seen = h.detach().std()
        return h.detach().sin() + h * scale + h.argmax(-1, keepdim=True)

    graph = debug(Odd(body), torch.randn(4, 5, 8), train=True).exported
    assert {graph.node(name).op: why for name, why in graph.training.stops.items()} == {
        "abs": "it runs under no_grad",
        "detach": "it detaches its input",
        "argmax": "its result is not a floating-point number",
    }


def test_a_model_in_eval_mode_trains_and_a_frozen_batch_norm_stays_frozen(debug):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4)
    ops = {n.op for n in debug(model.eval(), x, train=True, loss=torch.sum).exported.nodes}
    assert {"bernoulli_", "copy_"} <= ops
    assert not model.training
    model.train()[1].eval()
    ops = {n.op for n in debug(model, x, train=True, loss=torch.sum).exported.nodes}
    assert "bernoulli_" in ops
    assert "copy_" not in ops


def test_mixed_precision_is_autocasts(debug, torch_device):
    model, inputs = small_language_model(1)
    model, inputs = model.to(torch_device), tuple(tensor.to(torch_device) for tensor in inputs)
    session = debug(model, inputs, train=True, precision="bf16", device=torch_device)
    session.recompute.level = 1
    assert "Cast+" in session.recompute
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.autocast(torch_device, torch.bfloat16):
        loss = plain(*inputs)
    loss.backward()
    assert_same(stepped(session), gradients_of(plain), atol=1e-3)
    torch.manual_seed(1)
    session.recompute.apply()(*inputs).backward()
    assert_same(gradients_of(model), gradients_of(plain), atol=1e-3)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (None, r"needs a loss.*\[3, 2\].*loss="),
        (lambda out: out * 2, r"must be a scalar.*\[3, 2\]"),
        (lambda out: 1.0, "is float"),
        (lambda out: out.detach().sum(), "No gradient reaches"),
        (lambda out: out.logits, "has no attribute 'logits'"),
    ],
)
def test_a_bad_loss_is_named(loss, message):
    with pytest.raises(gdebug.GdebugError, match=message):
        gdebug.debug(nn.Linear(2, 2), torch.randn(3, 2), train=True, loss=loss)


def test_training_results_need_train(debug):
    session = debug(nn.Linear(2, 2), torch.randn(3, 2), target="torch")
    for ask in (lambda: list(session.recompute), lambda: session.run().gradients):
        with pytest.raises(gdebug.UsageError, match="train=True"):
            ask()


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
@pytest.mark.slow
def test_a_model_without_data_gets_the_same_peak(debug, mode):
    def build():
        return LanguageModel(2, 0.1), (torch.zeros(4, 8, dtype=torch.long),) * 2

    with mode():
        weightless = debug(*build(), train=True)
    assert weightless.memory().peak_bytes == debug(*build(), train=True).memory().peak_bytes


@pytest.mark.slow
def test_a_model_of_seven_billion_parameters_is_planned_without_its_weights():
    code = """
import resource, torch, transformers, gdebug, pytest
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
tokens = torch.zeros(4, 2048, dtype=torch.long)
s = gdebug.debug(model, {"input_ids": tokens, "labels": tokens}, train=True)
count = sum(p.numel() for p in model.parameters())
assert count > 6.7e9 and s.recompute.footprint().gradient_bytes == 2 * count
assert s.recompute.footprint().total_bytes > 80 << 30
s.recompute.fit(total="64 GiB", optimizer="adam")
assert s.memory().peak_bytes + 6 * count <= 64 << 30 and "Peak" in repr(s.memory())
with pytest.raises(gdebug.SetupError, match="without data"):
    s.run()
assert all(p.is_meta for p in model.parameters())
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 4e9
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_paused_run_refuses_newer_weights_and_restarts_with_them(debug):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    run = debug(model, x := torch.ones(3, 4), train=True, loss=torch.sum).run()
    run.break_on(op="loss").resume()
    model[1].weight.data.mul_(2)
    with pytest.raises(gdebug.UsageError, match=r"1.weight. was written to"):
        run.resume()
    model(x).sum().backward()
    found = run.restart().resume().resume().gradients["0.bias"]
    torch.testing.assert_close(torch.tensor(found), model[0].bias.grad)
