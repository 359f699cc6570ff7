import copy
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import gdebug
from benchmarks.training_models import Task, gpt2, measured_peak
from gdebug.examples.training import small_language_model
from tests.training.oracles import assert_same, gradients_of


def planned(session):
    session.recompute.plan = session.recompute.frontier()[-1]
    return session.recompute.apply()


def test_twenty_optimizer_steps_give_the_same_losses(debug, task, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its batch norm rounds otherwise
    plain = copy.deepcopy(task.model)
    with gdebug.debug(
        task.model, task.inputs, train=True, loss=task.loss, device=task.device
    ) as session:
        applied = planned(session)
    losses = []
    for module in (applied, plain):
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        for step in range(20):
            optimizer.zero_grad()
            losses.append(task.step(module, step))
            optimizer.step()
    torch.testing.assert_close(losses[:20], losses[20:])
    assert losses[19] < losses[0]
    torch.testing.assert_close(applied.state_dict(), plain.state_dict())  # batch norms too


def test_the_predicted_peak_is_within_five_percent_of_the_profilers(debug, task, torch_device):
    session = debug(task.model, task.inputs, train=True, loss=task.loss, device=torch_device)
    points, measured = session.recompute.frontier(), []
    for point in (points[0], points[len(points) // 2], points[-1]):
        session.recompute.plan = point
        applied = session.recompute.apply()
        task.step(applied)
        task.model.zero_grad()
        measured.append(measured_peak(lambda applied=applied: task.step(applied), torch_device))
        assert measured[-1] == pytest.approx(session.memory().peak_bytes, rel=0.05)
        task.model.zero_grad()
    assert measured[-1] < 0.7 * measured[0]


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, _: output.square().mean(),
        nn.functional.mse_loss,
        nn.functional.smooth_l1_loss,
        nn.functional.l1_loss,
        nn.functional.soft_margin_loss,
        lambda output, target: nn.functional.binary_cross_entropy(output.sigmoid(), target),
    ],
)
def test_a_peak_inside_the_loss_is_predicted_too(debug, loss, torch_device):
    target = torch.rand(2048, 32, device=torch_device)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.GELU())))
    task = Task(model, {"input": torch.randn(2048, 32)}, lambda output: loss(output, target))
    task = task.to(torch_device)
    session = debug(model, task.inputs, train=True, loss=task.loss, device=torch_device)
    applied = planned(session)
    task.step(applied)  # cuBLAS takes its workspace
    model.zero_grad()
    assert measured_peak(lambda: task.step(applied), torch_device) == pytest.approx(
        session.memory().peak_bytes, rel=0.05
    )


def test_a_kernels_scratch_space_is_still_known_after_a_pass_removes_a_view(debug):
    model = nn.Sequential(
        *(m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, 1, 1), nn.AlphaDropout()))
    )
    x = torch.randn(8, 8, 32, 32)
    session = debug(model, x, train=True, loss=lambda output: output.sum(), precision="bf16")
    exported = {node.name: node.scratch_bytes for node in session.exported.nodes}
    found = {n.name: n.scratch_bytes for n in session.optimized.nodes if "convolution" in n.op}
    assert found.items() <= exported.items()
    memory = session.memory()
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.05)


def test_gradients_accumulate_and_the_generator_moves_as_in_plain_pytorch(debug, torch_device):
    model, inputs = small_language_model(2)
    model, tokens, labels = (item.to(torch_device) for item in (model, *inputs))
    plain, ends = copy.deepcopy(model), []
    for module in (planned(debug(model, (tokens, labels), train=True, device=torch_device)), plain):
        torch.manual_seed(3)
        first, second = module(tokens, labels), module(labels, tokens)
        second /= 2
        (first + second).backward()
        module(tokens[:3, :7], labels=labels[:3, :7]).backward()  # another shape, another call
        ends.append(torch.rand(8, device=torch_device))
    assert_same(gradients_of(model), gradients_of(plain))
    assert torch.equal(*ends)


def test_another_shape_keeps_the_plan(debug):
    model, (tokens, labels) = small_language_model(4)
    applied, other = (
        planned(debug(model, (tokens, labels), train=True)),
        (tokens[:12, :50], labels[:12, :50]),
    )
    applied(*other).backward()
    peaks = [measured_peak(lambda m=m: m(*other).backward()) for m in (applied, model)]
    assert peaks[0] < 0.5 * peaks[1]


def test_the_output_has_the_models_own_classes(debug):
    task = gpt2(1, 32, 2, 8)
    applied = planned(debug(task.model, task.inputs, train=True))
    outputs = []
    for module in (applied, task.model):
        torch.manual_seed(0)
        outputs.append(module(**task.inputs))
    assert type(outputs[0]) is type(outputs[1])
    assert list(outputs[0]) == list(outputs[1])
    torch.testing.assert_close(*(output.logits for output in outputs))
    torch.testing.assert_close(*(output.past_key_values.layers[0].keys for output in outputs))
    assert applied.config is task.model.config
    with pytest.raises(gdebug.UsageError, match=r"output\['logits'\].*loss="):
        outputs[0].logits.sum().backward()


@dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 3))

    def forward(self, x, scale=1.0):
        scores = self.body(x) * scale
        return Result(scores, {"best": scores.argmax(-1), "name": "net", "input": x})


def test_the_loop_may_use_other_labels_weight_decay_and_gradients_of_inputs(debug):
    model, x = Net(), torch.randn(5, 6)
    plain = copy.deepcopy(model)

    def loss(output, of=model, labels=(0, 1, 2, 0, 1)):
        decay = sum(parameter.square().sum() for parameter in of.parameters())
        return functional.cross_entropy(output.scores, torch.tensor(labels)) + decay

    session = debug(model, x, train=True, loss=loss)
    assert session.compare().export.ok
    applied, given = planned(session), []
    for module in (applied, plain):
        torch.manual_seed(0)
        loss(module(x), module, (2, 2, 2, 0, 0)).backward()
        given.append(x[:2].clone().requires_grad_())
        output = module(given[-1], scale=2.0)
        assert (output.extras["name"], output.extras["best"].requires_grad) == ("net", False)
        loss(output, module, (1, 0)).backward()
    assert_same(gradients_of(model), gradients_of(plain))
    torch.testing.assert_close(given[0].grad, given[1].grad)


def test_eval_mode_and_no_grad_call_the_model(debug):
    model, x = Net(), torch.randn(5, 6)
    applied = planned(debug(model, x, train=True, loss=lambda output: output.scores.sum()))
    with torch.no_grad():
        assert applied(x[:1]).scores.shape == (1, 3)
    applied.eval()
    assert not model.training
    assert torch.equal(applied(x).scores, model(x).scores)
    applied.train()
    assert not torch.equal(applied(x).scores, applied(x).scores)


def test_misuse_is_an_error_and_never_a_wrong_gradient(debug):
    model, inputs = small_language_model(1)
    applied = planned(debug(model, inputs, train=True))
    loss = applied(*inputs)
    loss.backward(retain_graph=True)
    with pytest.raises(gdebug.UsageError, match="one backward pass"):
        loss.backward()
    loss = applied(*inputs)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(gdebug.RunError, match="was written to between"):
        loss.backward()
    with pytest.raises(gdebug.UsageError, match="state_dict"):
        copy.deepcopy(applied)


class Wrapped(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.linear, self.then = nn.Linear(3, 3), then

    def forward(self, x):
        return self.then(self, x, self.linear(x).sin()).sum()


def test_a_generator_of_the_models_own_is_never_drawn_from_twice(debug):
    generator = torch.Generator()
    model = Wrapped(lambda _, x, h: (h * torch.rand(2, 3, generator=generator)).exp())
    session, found = debug(model, torch.ones(2, 3), train=True), []
    session.recompute.plan = session.optimized.values
    for module in (session.recompute.apply(), model):
        generator.manual_seed(0)
        found.append(torch.autograd.grad(module(torch.ones(2, 3)), model.linear.weight))
    torch.testing.assert_close(*found)


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.embed = nn.Parameter(torch.ones(())), nn.Embedding(9, 3, sparse=True)

    def forward(self, x):
        return self.scale, self.embed(x).sin()


@pytest.mark.filterwarnings("ignore:This is a trace")
def test_a_parameter_as_an_output_and_a_sparse_gradient(debug):
    def loss(outputs):
        return (outputs[0] * outputs[1]).square().sum()

    model, x = Contrastive(), torch.tensor([1, 2, 2])
    modules = planned(debug(model, x, train=True, loss=loss)), model
    found = [torch.autograd.grad(loss(m(x)), list(model.parameters())) for m in modules]
    torch.testing.assert_close(*found)


def test_python_attributes_are_followed_or_warned_of(debug):
    def then(model, _, h):
        model.calls += 1
        return h / model.temperature

    model, x = Wrapped(then), torch.ones(2, 3)
    model.calls, model.temperature = 0, 1.0
    with pytest.warns(UserWarning, match="forward sets calls"):
        applied = planned(debug(model, x, train=True))
    model.temperature = 0.5
    torch.testing.assert_close(applied(x), model(x))


def test_a_branch_on_data_is_checked_in_every_step(debug):
    model, x = Wrapped(lambda _, x, h: h.exp() if x.sum() > 0 else h), torch.ones(2, 3)
    with pytest.warns(UserWarning, match="trace of one step"):
        applied = planned(debug(model, x, train=True))
    torch.testing.assert_close(applied(2 * x), model(2 * x))
    with pytest.raises(gdebug.RunError, match=r"x.sum\(\) > 0.*depends on data"):
        applied(-x)


@pytest.mark.filterwarnings("ignore:This is a trace")
@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda _, x, h: h * random.random(), "Python's random"),
        (lambda _, x, h: h * x.numpy().sum().item(), "numpy"),
        (lambda _, x, h: h * x.tolist()[0][0], "tolist"),
        (lambda model, x, h: (setattr(model, "extra", h.exp().sum()), h)[1], "does not return"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(debug, then, reason):
    model = Wrapped(then)
    session = debug(
        model, torch.ones(2, 3), train=True, loss=lambda out: out + getattr(model, "extra", 0)
    )
    with pytest.raises(gdebug.UsageError, match=reason):
        session.recompute.apply()


def test_the_checkpoint_code_runs_and_costs_what_it_says(debug):
    model, inputs = small_language_model(4, dropout=0.0)
    recompute = debug(model, inputs, train=True).recompute
    code = recompute.fit(recompute.peak_bytes // 2).checkpoint_code()
    stated = float(code.split("peak ")[1].split(" MiB")[0]) * 2**20
    before = measured_peak(lambda: model(*inputs).backward())
    model.zero_grad()
    exec(code, {"model": model})
    after = measured_peak(lambda: model(*inputs).backward())
    assert after == pytest.approx(stated, rel=0.1)
    assert after < 0.55 * before
