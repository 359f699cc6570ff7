"""Training graphs from onnxruntime-training."""

import json
import pickle
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import gdebug
from benchmarks.training_models import Task, bert, gpt2, resnet
from gdebug.backends.onnx.model import torch_export
from gdebug.examples.training import small_language_model
from gdebug.session import engine_of
from tests.training.oracles import assert_same, autograd

pytestmark = [
    pytest.mark.slow,  # the runtime is a download
    pytest.mark.usefixtures("training_runtime"),
    pytest.mark.filterwarnings("ignore:A CPU session"),
]
STEP = {"train": True, "target": "onnx"}


def mlp():
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    return Task(model, {"input": torch.randn(6, 8)}, lambda output: output.square().mean())


TASKS = {
    "mlp": mlp,
    "bert": lambda: bert(1, 32, 2, 8, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "gpt2": lambda: gpt2(1, 32, 2, 8, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "resnet": lambda: resnet(1, 16, 4, 32),
}


@pytest.fixture(scope="module")
def shared(training_runtime):
    with gdebug.debug(*small_language_model(2, dropout=0.0), **STEP) as session:
        yield session


@pytest.fixture
def session(shared):
    yield shared
    shared.configure(
        precision=None, level="all", order="memory_efficient", allow=(), trainable=None
    )
    shared.configure(cast_strategy="FLOOD_FILL", cast_level=1, layer_norm_fp32=True)
    shared.passes.reset()
    shared.recompute.reset()


@pytest.fixture
def exports(monkeypatch):
    calls, export = [], torch_export._export
    monkeypatch.setattr(torch_export, "_export", lambda *given: calls.append(1) or export(*given))
    return calls


def directly(session, folder, tmp_path, *calls):
    """Calls in direct.py, on the model that the session gives its builder."""
    built = (now := engine_of(session).snapshot()).backend._build(now.config)
    model, weights = built.prepared.model, list(built.prepared.weights)
    run = session.run()
    feeds = {value.name: run.value(value.name) for value in model.graph.input}
    job = {"model": model.SerializeToString(), "weights": weights, "feeds": feeds, "calls": calls}
    file = tmp_path / "job"
    file.write_bytes(pickle.dumps(job | {"trained": list(built.training.gradients)}))
    subprocess.run(
        [sys.executable, Path(__file__).with_name("direct.py"), folder, file], check=True
    )
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize("name", TASKS)
def test_every_gradient_is_autograds_with_and_without_recompute(debug, name):
    task = TASKS[name]()
    session = debug(task.model, task.inputs, loss=task.loss, **STEP)
    expected = autograd(task.model, task.inputs, task.loss or (lambda output: output.loss))
    for level in (0, 2):
        session.recompute.level = level
        assert_same(session.run().resume().gradients, expected, atol=1e-5)
        comparison = session.compare()
        assert comparison.ok
        assert "gradients agree" in str(comparison.export)
    assert any(node.phase == "recompute" for node in session.optimized.nodes) or name == "resnet"
    assert not session.memory().unknown


def test_backward_nodes_know_their_forward_node_and_source(session):
    graph = session.optimized
    backward = [node for node in graph.nodes if node.op == "GeluGrad"]
    assert [node.scope[0] for node in backward] == ["layer.1", "layer.0"]
    for node in backward:
        assert "Gelu" in graph.node(node.forward).op
        assert (node.phase, node.created_by) == ("backward", "the gradient builder")
        assert "functional.gelu" in node.source.code
    assert {row.name for row in session.profile(warmup=0, repeats=2).ops} >= {"GeluGrad"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heap is read with mallinfo2")
def test_the_predicted_saving_is_within_five_percent_of_the_heaps(
    session, training_runtime, tmp_path
):
    options = [option for option in session.recompute if abs(option.saved_bytes) > 200_000]
    calls = [("held_after_forward", plan) for plan in ([], *([f"{o.id}:1:-1"] for o in options))]
    plain, *planned = directly(session, training_runtime, tmp_path, *calls)
    assert len(options) > 1
    assert [plain - held for held in planned] == pytest.approx(
        [o.saved_bytes for o in options], rel=0.05
    )
    gelu = session.recompute["Gelu+"]
    assert (gelu.count, gelu.stated_bytes) == (2, 2 * 16 * 64 * 256 * 4)


def wiring(nodes):
    """The builder numbers the parts of a gradient differently in each process."""
    return sorted(
        (
            op,
            *(
                sorted(re.sub(r"(_grad|_token)_\d+", r"\1", name) for name in names)
                for names in ends
            ),
        )
        for op, *ends in nodes
    )


def test_each_cast_strategy_gives_the_builders_own_graph(session, training_runtime, tmp_path):
    cases = [("NONE", 1), ("INSERT_AND_REDUCE", 1), ("FLOOD_FILL", 1), ("FLOOD_FILL", 2)]
    session.configure(precision="fp16", level="builder")
    models = directly(session, training_runtime, tmp_path, *(("gradient_graph", *c) for c in cases))
    casts = []
    for (strategy, level), data in zip(cases, models, strict=True):
        session.configure(cast_strategy=strategy, cast_level=level, layer_norm_fp32=True)
        expected = onnx.load_from_string(data).graph.node
        assert wiring((n.op, n.inputs, n.outputs) for n in session.optimized.nodes) == wiring(
            (n.op_type, n.input, n.output) for n in expected
        )
        casts.append(
            sum(session.exported.node(name).op == "Cast" for name in session.diff().removed)
        )
    assert casts[0] < casts[2]


def test_mixed_precision_runs_and_layer_norm_can_be_lowered(session):
    def norms():
        graph = session.exported
        return {
            graph.values[n.inputs[0]].dtype for n in graph.nodes if n.op == "LayerNormalization"
        }

    session.configure(precision="fp16", cast_strategy="INSERT_AND_REDUCE")
    assert norms() == {"float32"}
    assert_same(
        session.run().resume().gradients, autograd(*small_language_model(2, 0.0)), atol=2e-3
    )
    session.configure(layer_norm_fp32=False)
    assert norms() == {"float16"}


def test_what_the_build_cannot_honour_is_said(session):
    with pytest.warns(UserWarning, match="only at cast level 0"):
        session.configure(allow=["Relu"])
    with pytest.warns(UserWarning, match="Layer norm cannot be kept"):
        session.configure(precision="fp16", cast_level=2)
    for name in ("GeluFusion (builder)", "MemoryOptimizer"):
        with pytest.warns(UserWarning, match="even when it is off"):
            session.passes.disable(name)
    for setting, message in (
        ({"device": "cuda"}, 'CPU only.*target="torch"'),
        ({"precision": "bf16"}, "no bf16"),
        ({"cast_strategy": "FLOOD"}, "FLOOD_FILL"),
        ({"allow": ["Rleu"]}, "Relu"),
        ({"trainable": ["head.wieght"]}, "head.weight"),
    ):
        with pytest.raises(gdebug.UsageError, match=message):
            session.configure(**setting)


def test_transformers_are_switchable_passes(session):
    def ops():
        return {node.op for node in session.optimized.nodes}

    assert session.passes["MatmulTransposeFusion"].stage == "training"
    assert session.passes["MatmulTransposeFusion"].fired
    before = len(session.optimized.nodes)
    session.passes.disable("MatmulTransposeFusion")
    assert len(session.optimized.nodes) > before
    assert "FastGeluGrad" not in ops()
    session.passes.enable("GeluApproximation")
    assert "FastGeluGrad" in ops()


def test_liveness_follows_the_order_that_runs(session):
    session.recompute.level = 1
    orders = {}
    for order in ("default", "priority", "memory_efficient"):
        session.configure(order=order)
        names = [node.name for node in session.optimized.nodes if node.op != "YieldOp"]
        ran = session.profile(warmup=0, repeats=1).samples
        assert [sample.node for sample in ran] == names
        orders[order] = session.memory().peak_bytes
        assert session.recompute.peak_bytes == orders[order]
    assert orders["memory_efficient"] < orders["default"]


@pytest.mark.filterwarnings("ignore:ORTModule has")
def test_the_plan_is_checked_fitted_and_copied_out(session, tmp_path):
    recompute, full = session.recompute, session.memory().peak_bytes
    for text, message in (
        ("Nope+:1:-1", "Nope"),
        ("Gelu+:2:-1", "strategy 2"),
        ("Gelu+:1:1", "every occurrence"),
    ):
        with pytest.raises(gdebug.UsageError, match=message):
            recompute.configure(text)
    recompute.configure("Gelu+:1:-1").save_config(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == ["Gelu+:1:-1"]
    assert recompute.environment("plan.json") == {
        "ORTMODULE_MEMORY_OPT_LEVEL": "0",
        "ORTMODULE_MEMORY_OPT_CONFIG": "plan.json",
    }
    assert recompute.configure(level=2).environment() == {"ORTMODULE_MEMORY_OPT_LEVEL": "2"}
    recompute.fit(int(0.9 * full))
    assert session.memory().peak_bytes <= 0.9 * full
    with pytest.raises(gdebug.UsageError, match='target="torch"'):
        recompute.apply()


def test_a_saved_session_keeps_the_options_and_the_plan(session, tmp_path):
    expected = session.recompute.enable("Gelu+").to_dict()
    session.save(tmp_path / "a.gdebug")
    loaded = gdebug.load(tmp_path / "a.gdebug")
    assert loaded.recompute.to_dict() == expected
    loaded.to_html(tmp_path / "a.html")
    assert "ORTMODULE_MEMORY_OPT_CONFIG" in (tmp_path / "a.html").read_text()


def scalar_loss_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 22]>
        step (float[batch, 4] x) => (float[batch, 4] y, float loss)
        <float[4] w = {1, -2, 3, 0.5}, float[4] b = {0, 1, 0, 1}> {
            scaled = Mul(x, w)
            shifted = Add(scaled, b)
            y = Gelu(shifted)
            squares = Mul(y, y)
            loss = ReduceSum<keepdims = 0>(squares)
        }""")
    return model, np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def test_an_onnx_model_with_a_scalar_loss(debug, training_runtime):
    model, x = scalar_loss_model()
    session = debug(model, x, train=True, runtime=training_runtime)
    w, b = (torch.tensor(v, requires_grad=True) for v in ([1, -2, 3, 0.5], [0.0, 1, 0, 1]))
    nn.functional.gelu(torch.tensor(x) * w + b).square().sum().backward()
    for shapes in ("static", "dynamic"):
        session.configure(shapes=shapes)
        assert_same(
            session.run().resume().gradients, {"w": w.grad.numpy(), "b": b.grad.numpy()}, 1e-5
        )
    assert "batch" in session.recompute["Gelu+"].formula
    session.configure(trainable=["b"])
    assert list(session.run().resume().gradients) == ["b"]
    with pytest.raises(gdebug.UsageError, match="scalar loss"):
        debug(model, x, train=True, loss="y")


def ortmodule_defaults(folder):
    """The literal values in its own source, which no longer imports."""
    source = (folder / "onnxruntime/training/ortmodule/options.py").read_text()
    found = re.findall(r"^ {8}self\.(\w+) = (?:C\.\w+\.)?(\w+)$", source, re.MULTILINE)
    return dict(reversed(found))


def test_the_environment_says_where_ortmodule_would_differ(debug, training_runtime, recwarn):
    theirs = ortmodule_defaults(training_runtime)
    assert (theirs["use_static_shape"], theirs["enable_compute_optimizer"]) == ("False", "True")
    session = debug(*scalar_loss_model(), train=True)
    assert not session.recompute.environment().caveats
    with pytest.warns(UserWarning, match="shapes='dynamic'.*ComputeOptimizer.*skips"):
        found = session.recompute.enable("Gelu+").environment()
    assert "# ORTModule has shapes='dynamic'" in repr(found)
    session.configure(
        shapes="dynamic",
        precision="fp16",
        cast_strategy=theirs["propagate_cast_ops_strategy"],
        cast_level=int(theirs["propagate_cast_ops_level"]),
    )
    session.passes.enable("ComputeOptimizer")
    recwarn.clear()
    assert not session.recompute.configure("Gelu+:1:-1").environment().caveats
    assert not recwarn
    session.configure(cast_level=2)
    with pytest.warns(UserWarning, match="ORTModule has cast_level=1"):
        session.recompute.configure("Gelu+:1:-1").environment()


@pytest.mark.filterwarnings("ignore:ORTModule has")
def test_an_edited_level_cannot_be_handed_over_as_it_is(session):
    recompute = session.recompute.configure(level=1)
    assert not any("bounds of each layer" in c for c in recompute.environment().caveats)
    found = recompute.disable("Gelu+").environment()
    assert found["ORTMODULE_MEMORY_OPT_LEVEL"] == "0"
    assert any("bounds of each layer" in caveat for caveat in found.caveats)


def test_the_environment_gives_the_first_plan(debug, monkeypatch, tmp_path):
    (tmp_path / "plan.json").write_text('["Gelu+:1:-1"]')
    for config in (str(tmp_path / "plan.json"), "Gelu+:1:-1"):
        monkeypatch.setenv("ORTMODULE_MEMORY_OPT_CONFIG", config)
        assert debug(*scalar_loss_model(), train=True).recompute.config == "Gelu+:1:-1"
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_CONFIG", "Nope+:1:-1")
    with pytest.raises(gdebug.UsageError, match=r"ORTMODULE_MEMORY_OPT_CONFIG.*Nope"):
        debug(*scalar_loss_model(), train=True)
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", "1")
    assert debug(*scalar_loss_model(), train=True).recompute.level == 1


class Mixed(nn.Module):
    def __init__(self, then=lambda h: h):
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(4, 4) for _ in range(3))
        self.norm, self.then = nn.BatchNorm1d(4), then
        self.second.weight = self.first.weight

    def forward(self, x, unused=None, scale=None):
        h = self.then(self.norm(self.first(x)))
        with torch.no_grad():
            size = h.abs().mean()
        return (self.second(h * size + h.detach().tanh()) * scale).square().mean()


def test_keyword_unused_frozen_and_tied_with_no_needless_export(debug, exports):
    model = Mixed()
    model.norm.eval().running_mean.fill_(0.3)
    inputs = {"scale": torch.rand(5, 4), "unused": torch.ones(5, 1), "x": torch.randn(5, 4)}
    session = debug(model, inputs, dims={"batch": 5}, **STEP)
    assert_same(session.run().resume().gradients, autograd(model, inputs), 1e-5)
    assert len(session.optimized.training.stops) >= 2
    model.first.bias.requires_grad_(False)
    session.configure(dims={"batch": 3}, shapes="dynamic")
    fewer = {name: tensor[:3] for name, tensor in inputs.items()}
    assert_same(session.run().resume().gradients, autograd(model, fewer), 1e-5)
    assert len(exports) == 1
    for train in (False, True, False, True):
        session.configure(train=train)
    assert len(exports) == 2
    assert (model.training, model.norm.training) == (True, False)


class Biased(nn.Module):
    """What the exporter or the builder would get wrong, or fail on."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(6, 8, padding_idx=1), nn.LayerNorm(8, bias=False)
        self.bias = nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, tokens):
        h = self.norm(self.embed(tokens) + tokens[..., None].sin() * torch.arange(8))
        h = h.unflatten(-1, (2, 4)).transpose(1, 2)
        bias = torch.where(tokens[:, None, None] > 0, self.bias[None], -5.0)
        h = nn.functional.scaled_dot_product_attention(h, h, h, bias)
        return h.transpose(1, 2).contiguous().view(3, 4, 8).sin().mean()


def test_padding_a_norm_without_bias_and_a_learned_attention_bias(debug):
    model, tokens = Biased(), torch.arange(12).reshape(3, 4) % 6
    session = debug(model, tokens, **STEP)
    assert_same(session.run().resume().gradients, autograd(model, (tokens,)), 1e-5)
    session.configure(train=False)
    assert session.compare().export.ok


@pytest.mark.parametrize(("weight", "ok"), [(5e-5, False), (1e-7, True)])
def test_a_small_gradient_with_the_wrong_sign_is_wrong_or_said_to_be_unjudged(debug, weight, ok):
    class Reversing(torch.nn.Linear):
        def forward(self, x):
            h = self.bias.clone()
            h.register_hook(torch.neg) if h.requires_grad else None
            return (x @ self.weight).sum() + weight * h.sum()

    found = debug(Reversing(8, 8), torch.ones(1, 8), train=True, target="onnx").compare()
    assert found.ok == ok and any('"bias"' in line for line in found.skipped) == ok


def test_dropout_is_on_and_a_repeat_draws_the_same_mask(debug):
    task = bert(1, 32, 2, 8)
    session = debug(task.model, task.inputs, **STEP)
    session.recompute.enable("Dropout+")
    repeats = [n for n in session.optimized.nodes if n.phase == "recompute" and n.op == "Dropout"]
    assert len(repeats) == 5  # embeddings, attention, two in the layer, classifier
    run = session.run().goto(repeats[0].forward).restart().resume()
    for node in repeats:
        mask = run.value(node.outputs[1])
        assert not mask.all()
        assert np.array_equal(mask, run.value(node.outputs[1].removesuffix("_recompute")))
    assert "agree" in session.compare().headline


class Round(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda h: Round.apply(h), r'custom autograd function: the node "round"[\s\S]*Round.apply'),  # noqa: PLW0108
        (lambda h: h.asinh(), r'no gradient for the Asinh node "\w+"[\s\S]*self.then\('),
        (lambda h: h.abs() ** h, r'exponent\) at the Pow node "\w+"[\s\S]*self.then\('),
        (
            lambda h: nn.functional.interpolate(h[None, None], scale_factor=2)[0, 0, :5, :4],
            r'no CPU kernel for the gradient of the Resize node "\w+"[\s\S]*self.then\(',
        ),
    ],
)
def test_no_gradient_names_the_node_and_its_line(debug, then, message):
    with pytest.raises(gdebug.GdebugError, match=message):
        debug(Mixed(then), {"x": torch.randn(5, 4), "scale": torch.ones(1)}, **STEP).diff()


def test_without_the_build_the_error_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setenv("GDEBUG_HOME", str(tmp_path))
    with pytest.raises(gdebug.SetupError, match=r'runtimes add training.*target="torch"'):
        gdebug.debug(*scalar_loss_model(), train=True)
    monkeypatch.setattr(
        sys, "version_info", type("Version", (tuple,), {"major": 3, "minor": 13})((3, 13))
    )
    with pytest.raises(gdebug.SetupError, match=r'wheels only for.*target="torch"'):
        gdebug.debug(*scalar_loss_model(), train=True)


def test_a_rule_that_breaks_the_step_is_blamed_with_the_code_that_avoids_it(debug, plant):
    plant(lambda op, x: op.Tanh(x), lambda op, x: op.Sigmoid(x))
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    blame = debug(model, torch.randn(2, 4), loss=torch.sum, **STEP).blame()
    assert blame.passes == ["Planted"]
    assert "rule.name not in ['Planted']" in blame.workaround


def test_what_the_export_drops_from_a_step_is_named_and_wrong_gradients_have_a_figure(debug):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].register_full_backward_hook(lambda _module, given, _made: (-given[0],))
    comparison = debug(model, torch.randn(6, 4), loss=lambda y: y.sin().sum(), **STEP).compare()
    writes, hooks = comparison.skipped[:2]
    assert 'writes to "1.running_mean"' in writes and 'hook of "2"' in hooks
    assert not comparison.ok and comparison.error == pytest.approx(2, abs=0.01)


def test_a_pass_that_moves_only_the_gradients_is_blamed(debug, plant):
    plant(lambda op, x: op.Tanh(x), lambda op, x: op.Sigmoid(x))
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
    nn.init.zeros_(model[0].weight)  # each function then gives one number, which the loss drops
    blame = debug(model, torch.ones(2, 4), loss=lambda y: y[0, 0] - y[0, 1], **STEP).blame()
    assert blame.passes == ["Planted"] and "Planted causes wrong gradients" in blame.headline
    assert "rule.name not in ['Planted']" in blame.workaround
