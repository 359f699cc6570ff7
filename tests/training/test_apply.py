"""`install()`, `apply()` and `code()`: one plan, inside the model's own forward pass."""

import copy
import inspect
import io
import random
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gdebug
from benchmarks.training_models import Task, gpt2, llama, measured_peak
from gdebug.examples.training import small_language_model
from tests.training.oracles import assert_equal_training, lowest


def pasted(recompute, model):
    scope = {"model": model}
    exec(recompute.code(), scope)
    return scope["handle"]


WAYS = {
    "install": lambda recompute, model: recompute.install() and model,
    "apply": lambda recompute, model: recompute.apply(),
    "code": lambda recompute, model: pasted(recompute, model) and model,
}


def peak(module, inputs):
    found = measured_peak(lambda: module(*inputs).backward())
    module.zero_grad()
    return found


@pytest.mark.filterwarnings("ignore:The recompute plan")
@pytest.mark.slow
def test_twenty_steps_of_changing_length_give_the_same_weights(debug, task, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain = copy.deepcopy(task.model)
    with gdebug.debug(
        task.model, task.inputs, train=True, loss=task.loss, device=task.device
    ) as session:
        lowest(session).install()
    for module in (task.model, plain):
        optimizer = torch.optim.AdamW(module.parameters(), 0.001)
        for step in range(20):
            cut = {n: t[..., : 48 - 2 * step] if t.ndim > 1 else t for n, t in task.inputs.items()}
            optimizer.zero_grad()
            Task(module, cut, task.loss).step(seed=step)
            optimizer.step()
    assert_equal_training(task.model, plain)


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.slow
def test_the_measured_peak_is_within_three_percent_of_the_predicted_one(debug, task, precision):
    device = task.device
    session = debug(
        task.model, task.inputs, train=True, loss=task.loss, device=device, precision=precision
    )

    def step():
        with torch.autocast(device, torch.bfloat16, precision is not None):
            loss = (task.loss or (lambda output: output.loss))(task.model(**task.inputs))
        loss.backward()
        task.model.zero_grad()

    points, measured = session.recompute.frontier(), []
    step()
    for point in (points[0], points[len(points) // 2], points[-1]):
        session.recompute.plan = point
        with session.recompute.install(), warnings.catch_warnings():
            warnings.filterwarnings("error", "The recompute plan")
            measured.append(measured_peak(step, device))
        assert measured[-1] == pytest.approx(session.memory().peak_bytes, rel=0.03)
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
    applied = lowest(session).apply()
    task.step(applied)  # cuBLAS takes its workspace
    model.zero_grad()
    assert measured_peak(lambda: task.step(applied), torch_device) == pytest.approx(
        session.memory().peak_bytes, rel=0.03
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


def mamba():
    import transformers

    config = transformers.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1)
    tokens = torch.randint(0, 50, (2, 6))
    return Task(transformers.MambaForCausalLM(config), {"input_ids": tokens, "labels": tokens})


def masked(padding):
    task = llama(1, 32, 2, 8)
    task.inputs["attention_mask"] = (torch.arange(8) >= torch.tensor([[0], [padding]])).long()
    return task


@pytest.mark.parametrize(
    "make", [lambda: llama(1, 32, 2, 8), lambda: masked(0), lambda: masked(3), mamba]
)
def test_the_step_has_the_ops_that_eager_runs(debug, make):
    task, ran = make(), []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.append(op.overloadpacket.__name__.replace("lift_fresh", "lift_fresh_copy"))
            return op(*args, **(kwargs or {}))

    with Ops():
        task.model(**task.inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This ")
        nodes = debug(task.model, task.inputs, train=True).exported.nodes
    recorded = [n.op for n in nodes if n.phase == "forward" and n.domain == "aten"]
    assert [op for op in recorded if op != "detach"] == [op for op in ran if op != "detach"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_another_shape_keeps_the_plan_and_the_gradients(debug, way):
    model, (tokens, labels) = small_language_model(4)
    plain, other = copy.deepcopy(model), (tokens[:12, :50], labels[:12, :50])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        planned = WAYS[way](lowest(debug(model, (tokens, labels), train=True)), model)
        assert peak(planned, other) < 0.5 * peak(plain, other)
    ends = []
    for module in (planned, plain):
        torch.manual_seed(3)
        first, second = module(tokens, labels), module(labels, tokens)
        second /= 2
        (first + second).backward()
        module(tokens[:3, :7], labels=labels[:3, :7]).backward()
        ends.append(torch.get_rng_state())
    assert_equal_training(planned, plain)
    assert torch.equal(*ends)


class Scheduled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.config, self.weights, self.calls = SimpleNamespace(heat=1.0), {"fit": 1.0}, 0

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        h = self.body(x) / self.config.heat * random.random()
        h = h.sin().cos() if x.sum() > 0 else h.exp()
        return (h * x.tolist()[0][0]).square().mean() * self.weights["fit"] * scale


@pytest.mark.filterwarnings("ignore:This is a trace")
@pytest.mark.parametrize("way", WAYS)
def test_the_models_python_runs_once_a_step_and_a_miss_is_told_once(debug, way):
    model, x, hooked = Scheduled(), torch.rand(64, 16), []
    plain, session = copy.deepcopy(model), debug(model, x, train=True)
    session.recompute.plan = session.optimized.values
    planned = WAYS[way](session.recompute, model)
    model.body[1].register_forward_hook(lambda *_: hooked.append(True))
    with pytest.warns(UserWarning, match="forward ran sin 0 times, and not 1") as told:
        for module in (planned, plain):
            random.seed(0)
            for step in range(4):
                module.config.heat, module.weights["fit"] = 1 + step, 2.0**step
                module(x * (-1) ** step, scale=0.5).backward()
    assert (len(told), model.calls, len(hooked)) == (1, 4, 4)
    assert_equal_training(model, plain)


@pytest.fixture(scope="module")
def small():
    model, inputs = small_language_model(3)
    with gdebug.debug(model, inputs, train=True) as session:
        yield model, inputs, lowest(session), peak(model, inputs)


def traces(model):
    return [
        {k: copy.copy(v) if "hooks" in k else v for k, v in vars(m).items()}
        for m in model.modules()
    ]


@pytest.mark.slow
def test_the_model_stays_itself_and_remove_leaves_no_trace(small):
    model, inputs, recompute, plain_peak = small
    before, signature, keys = traces(model), inspect.signature(model.forward), [*model.state_dict()]
    kind, handle = type(model), recompute.install()
    assert (type(model), inspect.signature(model.forward)) == (kind, signature)
    assert list(model.state_dict()) == keys
    assert peak(model, inputs) < 0.5 * plain_peak
    handle.remove()
    handle.remove()
    assert traces(model) == before
    assert peak(recompute.apply(), inputs) < 0.5 * plain_peak
    assert traces(model) == before
    assert peak(model, inputs) == plain_peak


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_trains_itself_with_the_plan(small, duplicate):
    model, inputs, recompute, plain_peak = small
    with recompute.install():
        copies = [duplicate(model)]
    for twin in (*copies, duplicate(recompute.apply())):
        assert peak(twin, inputs) < 0.5 * plain_peak
        twin(*inputs).backward()
        assert all(parameter.grad is not None for parameter in twin.parameters())
        assert all(parameter.grad is None for parameter in model.parameters())


def test_a_second_plan_replaces_the_first(small):
    model, inputs, recompute, plain_peak = small
    before, plan, first = traces(model), recompute.plan, recompute.install()
    second = pasted(recompute.reset(), model)
    recompute.plan = plan
    assert peak(model, inputs) == plain_peak
    third = recompute.install()
    first.remove()
    second.remove()
    assert peak(model, inputs) < 0.5 * plain_peak
    third.remove()
    assert traces(model) == before


@pytest.mark.slow
def test_a_session_on_a_model_with_a_plan_sees_the_plain_model(small, debug):
    model, inputs, recompute, plain_peak = small
    with recompute.install():
        session = debug(model, inputs, train=True)
        assert session.recompute.peak_bytes == pytest.approx(plain_peak, rel=0.01)
        assert session.compare().export.ok
        assert peak(model, inputs) < 0.5 * plain_peak


def test_a_forward_that_another_library_wrapped_stays_wrapped(debug):
    model, inputs = small_language_model(2)
    plain_peak, calls = peak(model, inputs), []

    def wrap(name):
        inner = model.forward
        model.forward = lambda *args: calls.append(name) or inner(*args)

    wrap("before")
    handle = lowest(debug(model, inputs, train=True)).install()
    wrap("after")
    calls.clear()
    assert peak(model, inputs) < 0.7 * plain_peak
    handle.remove()
    assert peak(model, inputs) == plain_peak
    assert calls == ["after", "before"] * 2


def test_other_saved_tensor_hooks_and_autocast_are_told_of(small):
    model, inputs, recompute, _ = small
    for context, told in (
        (torch.autograd.graph.save_on_cpu(), "other saved-tensor hooks"),
        (torch.autocast("cpu"), "does not fully hold"),
    ):
        with recompute.install(), context, pytest.warns(UserWarning, match=told):
            model(*inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_the_models_own_checkpointing_goes_on_and_is_told_of(debug, reentrant):
    task = llama(2, 32, 2, 16)
    recompute = lowest(debug(task.model, task.inputs, train=True))
    task.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    plain = copy.deepcopy(task.model)
    recompute.install()
    with pytest.warns(UserWarning, match="checkpoint themselves"):
        task.step()
    task.step(plain)
    assert_equal_training(task.model, plain)


def test_the_applied_module_is_the_model_in_all_but_its_calls(debug):
    task = gpt2(1, 32, 2, 8)
    applied = lowest(debug(task.model, task.inputs, train=True)).apply()
    assert isinstance(applied, type(task.model))
    assert inspect.signature(applied.forward) == inspect.signature(task.model.forward)
    assert type(applied(**task.inputs)) is type(task.model(**task.inputs))
    applied.eval().note = "shared"
    assert (task.model.training, task.model.note) == (False, "shared")
    with torch.no_grad():
        assert torch.equal(applied(**task.inputs).logits, task.model(**task.inputs).logits)


@pytest.mark.slow
def test_a_function_is_applied_and_not_installed(debug):
    model, inputs = small_language_model(2)
    recompute = lowest(debug(lambda *batch: 2 * model(*batch), inputs, train=True))
    assert peak(recompute.apply(), inputs) < 0.7 * peak(model, inputs)
    with pytest.raises(gdebug.UsageError, match=r"function.*apply\(\)"):
        recompute.install()


@dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 3))
        self.scale, self.embed = nn.Parameter(torch.ones(())), nn.Embedding(9, 3, sparse=True)

    def forward(self, x):
        scores = self.body(x) + self.embed(x.argmax(-1)).sin()
        self.penalty = scores.exp().mean()
        return Result(scores, {"best": scores.argmax(-1), "scale": self.scale, "input": x})


@pytest.mark.filterwarnings("ignore:This is a trace")
def test_the_loop_may_use_other_labels_weight_decay_and_gradients_of_inputs(debug):
    model, x = Net(), torch.randn(5, 6)
    plain = copy.deepcopy(model)

    def loss(output, of=model, labels=(0, 1, 2, 0, 1)):
        decay = sum(parameter.square().sum() for parameter in of.body.parameters())
        scores = output.scores * output.extras["scale"]
        return functional.cross_entropy(scores, torch.tensor(labels)) + decay + of.penalty

    session = debug(model, x, train=True, loss=loss)
    applied, given = lowest(session).apply(), []
    for module in (applied, plain):
        torch.manual_seed(0)
        loss(module(x), module, (2, 2, 2, 0, 0)).backward()
        given.append(x[:2].clone().requires_grad_())
        loss(module(given[-1]), module, (1, 0)).backward()
    assert_equal_training(model, plain)
    assert torch.equal(given[0].grad, given[1].grad)


@pytest.mark.slow
def test_the_code_needs_no_gdebug(small, tmp_path):
    model, inputs, recompute, _ = small
    source = inspect.getsource(sys.modules["gdebug.examples.transformer"])
    source += inspect.getsource(sys.modules["gdebug.examples.training"])
    (script := tmp_path / "train.py").write_text(
        "import sys\nsys.modules['gdebug'] = None\n"
        + re.sub("from gdebug.*", "", source)
        + f"model, inputs = small_language_model(3)\n{recompute.code()}\n"
        + "torch.manual_seed(0)\nmodel(*inputs).backward()\n"
        + "torch.save([p.grad for p in model.parameters()], sys.argv[1])\n"
    )
    subprocess.run([sys.executable, "-Werror::UserWarning", script, tmp_path / "out"], check=True)
    torch.manual_seed(0)
    expected = torch.autograd.grad(model(*inputs), list(model.parameters()))
    torch.testing.assert_close(torch.load(tmp_path / "out"), list(expected), rtol=0, atol=0)


@pytest.mark.slow
def test_a_saved_session_gives_the_same_code(small, tmp_path):
    model, inputs, *_ = small
    with gdebug.debug(model, inputs, train=True) as session:
        code = lowest(session).code()
        session.save(tmp_path / "step.gdebug")
    with gdebug.load(tmp_path / "step.gdebug") as loaded:
        assert loaded.recompute.code() == code
        assert "Not checked" in loaded.recompute.checkpoint_code()


def test_the_code_has_only_the_parts_that_its_plan_needs(debug):
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 1))
    recompute = debug(model, torch.randn(32, 8), train=True, loss=torch.sum).recompute
    assert not re.search("rng_state|CheckpointPolicy|_SavedShard|_Any", recompute.code())
    assert "CheckpointPolicy" in recompute.code(compiled=True)
    assert "rng_state" in recompute.enable("Dropout+").code()
    assert "_Any" not in recompute.code(compiled=True)
    scope = {"model": model}
    exec(recompute.reset().code(), scope)
    with scope["InstalledPlan"](model, {"2": "bernoulli_"}), pytest.warns(match="draws random"):
        model(torch.randn(32, 8))
