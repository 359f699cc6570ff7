import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gdebug
from gdebug.graph.model import Trait
from tests.models import ops

aten = torch.ops.aten
X = torch.linspace(-1, 1, 24).reshape(4, 6)


@pytest.fixture
def debug(debug):
    return lambda *arguments, **options: debug(*arguments, target="torch", **options)


def output(session, graph="optimized"):
    (data,) = session.run(graph).resume().outputs.values()
    return data


def small_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 5), nn.LayerNorm(5), nn.GELU())
    model[1].running_mean.normal_()
    return model.eval(), torch.randn(2, 3, 8, 8)


def test_nodes_keep_scopes_sources_strides_and_overloads(debug):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, x):
            return self.layer(x).t().sin()

    graph = debug(Net(), X).exported
    linear, t, sin = graph.nodes
    assert (linear.scope, linear.source.code) == (("layer",), "return self.layer(x).t().sin()")
    assert linear.inputs == ("x", "layer.weight", "layer.bias")
    assert (graph.values["t"].alias_of, graph.values["t"].strides) == ("linear", (1, 3))
    assert [node.attributes["runs as"] for node in (t, sin)] == ["view", "out variant"]
    assert sin.attributes["overload"] == "aten.sin.default"


def test_fused_nodes_know_their_origins_and_their_pass(debug):
    s = debug(*small_net())
    conv = s.optimized.nodes[0]
    assert (conv.op, conv.origins) == ("conv2d_relu", ("conv2d", "batch_norm", "relu_"))
    assert conv.created_by == "FuseLinearActivation"
    assert (s.optimized.nodes[-1].op, s.optimized.nodes[-1].created_by) == ("gelu_", "Reinplace")
    assert s.passes["FoldBatchNorm"].effect.removed == {"batch_norm": 1}
    s.passes.disable("torch")
    assert ops(s.optimized) == ops(s.exported)


torch.manual_seed(0)
WEIGHT = nn.Linear(6, 6)


def no_grad_region(x):
    with torch.no_grad():
        y = x.sin()
    return y @ WEIGHT.weight


@pytest.mark.parametrize(
    ("name", "function", "expected"),
    [
        ("Inline", no_grad_region, ["sin", "matmul"]),
        ("RemoveMutation", lambda x: x.sin().add_(1), ["sin", "add"]),
        ("RemoveNoOps", lambda x: x.view(4, 6).contiguous().to(torch.float32).sin(), ["sin"]),
        ("ConstantPropagation", lambda x: x + torch.arange(6) * 2, ["add"]),
        ("Freeze", lambda x: x @ WEIGHT.weight.t().sin(), ["matmul"]),
        ("CommonSubexpressions", lambda x: x.sin() @ x.sin().t(), ["sin", "t", "matmul"]),
        ("DeadCode", lambda x: (x.cos(), x.sin())[1], ["sin"]),
        ("FusePointwise", lambda x: (x * 2 + 1).tanh(), ["mul_add_tanh"]),
        ("Reinplace", lambda x: x.sin().cos() + x.exp(), ["sin", "cos_", "exp", "add_"]),
    ],
)
def test_each_pass_does_its_own_job(debug, name, function, expected):
    s = debug(function, X)
    s.passes.disable("torch")
    s.passes.enable(name)
    assert ops(s.optimized) == expected
    np.testing.assert_allclose(output(s), function(X).detach(), 1e-5, 1e-6)


def _write_through_view(a, b):
    y = a * 2
    y[1:3].add_(b[:2])
    return y


MOVES = [
    lambda a, b: a + b,
    lambda a, b: torch.relu(WEIGHT(a)),
    lambda a, b: a.sin() * a.sin(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.view(4, 6),
    lambda a, b: a.t().contiguous().t(),
    lambda a, b: a.t().tanh().t(),
    lambda a, b: a - torch.ones(6).cumsum(0),
    lambda a, b: torch.cat(a.split(3, 1)[::-1], 1),
    lambda a, b: nn.functional.dropout(a, 0.5, False),
    _write_through_view,
]


@settings(max_examples=40)
@given(data=st.data())
@pytest.mark.slow
def test_random_modules_under_random_passes_equal_eager(data):
    plan = data.draw(
        st.lists(
            st.tuples(st.sampled_from(MOVES), st.integers(0, 9), st.integers(0, 9)),
            min_size=2,
            max_size=9,
        )
    )

    def function(x):
        made = [x.clone()]
        for move, a, b in plan:
            made.append(move(made[-1 - a % len(made)], made[b % len(made)]))
        return made[-1] + made[len(made) // 2]

    with gdebug.debug(function, X, target="torch") as s:
        names = [p.name for p in s.passes]
        for off in ((), data.draw(st.sets(st.sampled_from(names)))):
            s.passes.disable(*off)
            np.testing.assert_allclose(output(s), function(X).detach(), 1e-5, 1e-5)
            assert s.compare().ok
            assert s.memory().check().ok


def test_folded_weights_follow_training(debug):
    model, x = small_net()
    s = debug(model, x)
    before = output(s)
    with torch.no_grad():
        model[0].weight.neg_()
    np.testing.assert_allclose(output(s), model(x).detach(), 1e-4, 1e-5)
    assert not np.allclose(output(s), before)
    assert s.compare().ok


def test_writes_through_views_do_not_spoil_stepping_back(debug):
    x = X.clone()
    run = debug(lambda x: _write_through_view(x.add_(1), x), x).run("exported")
    final = run.resume().outputs
    np.testing.assert_array_equal(*final.values(), _write_through_view(X + 1, X + 1))
    np.testing.assert_array_equal(run.goto("mul").value("mul"), (X + 1) * 2)
    np.testing.assert_array_equal(run.back(9).value("x"), X)
    assert torch.equal(x, X)


def test_a_branch_is_stepped_into(debug):
    run = debug(lambda x: torch.cond(x.max() > 0, torch.sin, torch.cos, (x,)), X).run()
    assert len(run.break_on(op="sin").resume().stack) == 1
    np.testing.assert_array_equal(*run.resume().outputs.values(), X.sin())


def test_an_ops_error_carries_its_inputs_and_the_users_stack(debug):
    def pick(x, rows):
        return x.index_select(0, rows * 2)

    run = debug(pick, (X, torch.tensor([1]))).run("exported").step().replace("mul", 9)
    with pytest.raises(gdebug.RunError, match=r"(?s)index_select.*x float32\[4, 6\].*rows \* 2"):
        run.step()


@pytest.mark.slow
def test_a_users_wrong_pass_is_blamed_and_reproduced(debug, tmp_path):
    s = debug(lambda x: (x.exp() + 1).sin().sum(0), X)

    @s.passes.register
    def sin_to_cos(module):
        """Takes a cosine for a sine."""
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(aten.cos.default, node.args))

    assert s.passes["sin_to_cos"].description == "Takes a cosine for a sine."
    blame = s.blame()
    assert (blame.symptom, blame.passes, blame.value) == ("values", ["sin_to_cos"], "sin")
    assert ops(blame.save_repro(tmp_path)) == ["sin"]
    done = subprocess.run(
        [sys.executable, tmp_path / "repro.py"], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The optimized model is wrong.")
    s.passes.register(lambda module: 1 / 0, "sin_to_cos")
    assert (s.blame().symptom, s.blame().passes) == ("load", ["sin_to_cos"])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_o1_gives_the_dtypes_that_autocast_gives(debug, precision, dtype):
    def function(x):
        hidden = WEIGHT(x)
        mixed = torch.cat([hidden, x])
        return (
            hidden.softmax(0),
            hidden + x,
            mixed @ mixed.t(),
            (hidden[0] + 3).prod(),
            torch.einsum("ab,cb->ac", x, x),
        )

    with torch.autocast("cpu", dtype):
        expected = function(X)
    s = debug(function, X, precision=precision)
    found = list(s.run().resume().outputs.values())
    assert [data.dtype.name for data in found] == [
        str(t.dtype).removeprefix("torch.") for t in expected
    ]
    for data, tensor in zip(found, expected, strict=True):
        np.testing.assert_allclose(data.astype("f"), tensor.detach().float(), 2e-2, 1e-3)
    assert {node.created_by for node in s.optimized.nodes if node.op == "to"} == {
        "MixedPrecisionO1"
    }
    assert s.blame().symptom == "none"


def test_the_lists_can_be_edited_and_o2_lowers_the_rest(debug):
    s = debug(lambda x: (WEIGHT(x), x.sin(), x.prod()), X, precision="bf16")

    def dtypes():
        return [s.optimized.values[name].dtype[0] for name in s.optimized.outputs]

    assert dtypes() == ["b", "f", "f"]
    s.configure(allow=["sin"], block=["linear"])
    assert dtypes() == ["f", "b", "f"]
    s.configure(allow=[], block=[])
    s.passes.enable("MixedPrecisionO2")
    assert dtypes() == ["b", "b", "f"]
    with pytest.raises(gdebug.UsageError, match="Did you mean linear"):
        s.configure(block=["lineer"])


def test_the_callers_autocast_is_a_specialization_and_a_modules_own_is_kept(debug):
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = WEIGHT(x)
        return exact, WEIGHT(x.sin())

    s = debug(function, X)
    plain = s.optimized
    with torch.autocast("cpu", torch.bfloat16):
        assert s.optimized is not plain
        assert [data.dtype.name for data in s.run().resume().outputs.values()] == [
            "float32",
            "bfloat16",
        ]
    assert s.optimized is plain


def test_compare_and_the_breakpoint_find_the_first_overflow(debug):
    s = debug(lambda x: ((x * 300) @ (x * 301).t()).mean(1), X, precision="fp16")
    assert s.run().break_on(nonfinite=True).resume().node.op == "matmul"
    assert s.compare().first_bad == "matmul"
    assert (s.blame().symptom, s.blame().passes) == ("nonfinite", ["MixedPrecisionO1"])


def test_channels_last_shows_its_conversions_and_the_faster_layout_is_kept(debug):
    model, x = small_net()
    s = debug(lambda x: model[:3](x).view(2, -1), x)
    s.passes.enable("ChannelsLast")
    assert ops(s.optimized) == ["contiguous", "conv2d_relu", "contiguous", "view"]
    assert s.optimized.values[s.optimized.nodes[1].outputs[0]].strides[1] == 1
    np.testing.assert_allclose(output(s), model[:3](x).view(2, -1).detach(), 1e-4, 1e-5)
    seconds = s.choose_faster("ChannelsLast", repeats=2)
    assert s.passes["ChannelsLast"].enabled == (seconds[True] < seconds[False])


def test_a_checked_run_reports_a_plan_that_overlaps(debug):
    memory = debug(lambda x: x.sin() @ x.cos().t(), X).memory()
    assert (memory.check().ok, memory.check().placed) == (True, ("sin", "cos", "matmul"))
    wrong = memory.check({"sin": 0, "cos": 0})
    assert (wrong.overlap, wrong.differing, wrong.still_held) == (("sin", "cos"), ("matmul",), ())


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@torch.library.custom_op("tests::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x


negate.register_fake(torch.empty_like)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scripted = nn.BatchNorm1d(6), torch.jit.script(nn.Linear(6, 6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = halve(Twice.apply(self.scripted(self.norm(x))))
        return y.t().sin() if y.abs().sum() > 0 else y + torch.rand(())


def test_what_cannot_be_exported_is_traced_and_the_module_is_untouched(debug):
    model = Branching()
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with pytest.warns(UserWarning, match="trace of one run.*export failed"):
        s = debug(model, X)
    assert ops(s.exported)[-2:] == ["t", "sin"]
    assert s.exported.nodes[-1].source.code.startswith("return y.t().sin()")
    assert s.exported.node("halve").attributes["requires_grad"]
    assert s.exported.values[s.exported.nodes[-2].outputs[0]].alias_of == "halve"
    assert ("norm",) in {node.scope for node in s.exported.nodes}
    assert (s.compare().ok, s.blame().symptom, s.memory().check().ok) == (True, "none", True)
    s.profile(repeats=1)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(part.training for part in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_allclose(output(s), before.eval()(X).detach(), 1e-5)


@pytest.mark.slow
def test_a_failed_onnx_export_lists_the_ops_and_points_to_torch():
    def function(x):
        return negate(x.sin())

    with pytest.raises(
        gdebug.ModelError, match=r'(?s)tests\.negate.*return negate.*target="torch"'
    ) as caught:
        gdebug.debug(function, X)
    assert len(str(caught.value)) < 900


@pytest.mark.slow
def test_the_target_can_be_switched_and_the_result_saved(debug, tmp_path):
    model, x = small_net()
    s = debug(model, x, dims={"batch": 3})
    assert output(s).shape == (3, 5)
    s.configure(dims={"batch": 2})
    s.save_model(tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x)[0], model(x))
    s.configure(target="onnx")
    assert "Conv" in ops(s.exported)
    with pytest.raises(gdebug.UsageError, match='needs target="torch"'):
        s.configure(precision="bf16")


class Namesakes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(3))
        self.register_buffer("calls", torch.zeros(()))
        self.x = torch.nn.Parameter(torch.full((3,), 2.0))

    def forward(self, x):
        self.calls.add_(1)
        return x.mean(0) * self.x - self.mean


def test_a_weight_may_be_named_like_an_op_or_an_input(debug):
    x = torch.arange(6.0).reshape(2, 3)
    (output,) = debug(Namesakes(), x).run().resume().outputs.values()
    assert output.tolist() == [2.0, 4.0, 6.0]


def test_saving_leaves_a_buffer_that_the_model_writes_to_alone(debug, tmp_path):
    model, x = Namesakes(), torch.ones(2, 3)
    debug(model, x).save_model(tmp_path / "model.pt2")
    assert model.calls == 0
    assert torch.export.load(tmp_path / "model.pt2").module()(x)[0].tolist() == [1.0] * 3


def test_the_peak_counts_what_cross_entropy_holds(debug):
    layer, labels = torch.nn.Linear(8, 512), torch.zeros(64, dtype=torch.long)
    session = debug(
        lambda x: torch.nn.functional.cross_entropy(layer(x), labels), torch.randn(64, 8)
    )
    memory = session.memory()
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.05)


def test_rounded_factors_are_allowed_only_where_the_device_uses_tf32(debug, monkeypatch):
    torch.manual_seed(0)
    session = debug(nn.Conv2d(8, 8, 3), torch.randn(2, 8, 16, 16))

    @session.passes.register
    def ten_bits(module):
        for node in module.graph.find_nodes(op="get_attr"):
            setattr(module, node.target, getattr(module, node.target).half().float())

    assert session.blame().passes == ["ten_bits"]
    monkeypatch.setattr("gdebug.backends.aten.base.tf32_on", lambda _: Trait.MULTIPLIES)
    assert not session.compare().ok
    monkeypatch.setattr("gdebug.backends.aten.base.tf32_on", lambda _: Trait.CONVOLVES)
    assert session.compare().ok
    assert session.blame().symptom == "none"


@pytest.mark.slow
def test_the_branches_of_a_cond_may_call_modules(debug):
    class Choosing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda a: self.linear(a), lambda a: a * 2, (x,))  # noqa: PLW0108

    assert debug(Choosing(), torch.ones(4, 4)).compare().ok
