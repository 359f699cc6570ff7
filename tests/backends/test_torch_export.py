import copy

import numpy as np
import pytest
import torch
from torch import nn

import gdebug
from tests.models import ops


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, shift, scale=2):
        hidden = torch.relu(self.linear(x))
        return self.drop(self.norm(hidden)) * scale + shift


X, SHIFT = torch.linspace(-1, 1, 12).reshape(3, 4), torch.arange(4.0)


def only_output(session):
    (output,) = session.run().resume().outputs.values()
    return output


@pytest.mark.parametrize(
    "inputs",
    [(X, SHIFT, 3), {"shift": SHIFT, "scale": 3, "x": X.numpy()}],
    ids=["positional", "keyword"],
)
@pytest.mark.slow
def test_a_module_is_exported_in_eval_mode_and_equals_eager(debug, inputs):
    model = Net()
    s = debug(model, inputs)
    np.testing.assert_allclose(only_output(s), model.eval()(X, SHIFT, 3).detach(), 1e-5)
    assert all(p.enabled == (p.stage not in ("ort_fusions", "transformers")) for p in s.passes)
    fused = s.optimized.nodes[0]
    assert (fused.op, fused.scope, fused.source.file) == ("FusedGemm", ("linear",), __file__)
    assert fused.source.code == "hidden = torch.relu(self.linear(x))"
    assert s.compare().export.ok


def test_a_function_exports_with_its_source_lines_and_the_modules_that_it_uses(debug):
    model = Net()

    def scaled(x):
        return model(x, SHIFT).sin()

    s = debug(scaled, X)
    assert model.training
    assert s.optimized.nodes[-1].source.code == "return model(x, SHIFT).sin()"
    np.testing.assert_allclose(only_output(s), model.eval()(X, SHIFT).sin().detach(), 1e-5, 1e-6)


@pytest.mark.slow
def test_exported_programs_bring_their_own_inputs(debug):
    model = Net().eval()
    program = torch.export.export(model, (X, SHIFT))
    onnx_program = torch.onnx.export(program, optimize=False, verbose=False)
    before = onnx_program.model_proto.SerializeToString()
    for given in (program, onnx_program):
        np.testing.assert_allclose(only_output(debug(given)), model(X, SHIFT).detach(), 1e-5)
    assert onnx_program.model_proto.SerializeToString() == before


@pytest.mark.slow
def test_dims_makes_axes_dynamic_even_from_an_example_of_one(debug):
    model = nn.Sequential(nn.Linear(4, 6), nn.Flatten(0, 1))
    s = debug(model, torch.ones(1, 5, 4), dims={"batch": 8, "seq": 5})
    assert s.exported.values[s.exported.inputs[0]].shape == ("batch", "seq", 4)
    assert only_output(s).shape == (40, 6)
    s.configure(dims={"seq": 3})
    assert s.optimized.values[s.optimized.outputs[0]].nbytes == only_output(s).nbytes == 24 * 6 * 4


class Meddling(Net):
    fails = False

    def forward(self, x):
        self.calls += 1
        self.last = x.mul_(2) + torch.rand(())
        return self.linear(x) if not self.fails or x.sum() > 0 else x


@pytest.mark.parametrize("fails", [False, True])
def test_the_users_module_inputs_and_random_state_are_untouched(debug, fails):
    model, x = Meddling(), X.clone()
    model.fails = fails
    model.norm.eval()
    model.linear.weight.grad = torch.ones(4, 4)
    before, state, hooks = copy.deepcopy(model), torch.get_rng_state(), model.linear._forward_hooks
    if fails:
        with pytest.raises(gdebug.ModelError, match=r"(?s)cannot export.*x\.sum\(\) > 0") as caught:
            debug(model, x)
        assert len(str(caught.value)) < 800
    else:
        assert "Gemm" in ops(debug(model, x).exported)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(x, X)
    assert model.linear.weight.grad.all()
    assert not hasattr(model, "last")
    assert model.linear._forward_hooks is hooks
    assert not any(part._forward_hooks for part in model.modules())


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Net(), None, "needs example inputs"),
        (Net(), {"x": X, "shif": SHIFT}, "Did you mean shift"),
        (Net(), (X[:, :3], SHIFT), "fails on these inputs in PyTorch"),
        (Net, X, "the class Net"),
        (42, X, "Cannot debug"),
    ],
)
def test_a_wrong_call_is_refused_in_the_users_words(model, inputs, message):
    with pytest.raises(gdebug.GdebugError, match=message):
        gdebug.debug(model, inputs)


@pytest.mark.slow
def test_a_wrong_export_names_the_first_module_that_differs(debug):
    class Sly(nn.Module):
        def forward(self, x):
            return x * (3 if torch.compiler.is_exporting() else 2)

    s = debug(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), Sly()), nn.Linear(4, 4)), X)
    comparison, blame = s.compare(), s.blame()
    assert (comparison.ok, comparison.first_bad, comparison.export.module) == (False, None, "1.1")
    assert (blame.symptom, blame.passes, blame.unoptimized, blame.node.op) == (
        "values",
        [],
        True,
        "Mul",
    )


def test_a_model_that_reads_data_is_exported_and_the_process_lives(debug):
    class Normed(torch.nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h * h.data / self.weight.data.norm()

    assert debug(Normed(2, 2), torch.ones(1, 2)).compare().export.ok


def test_a_model_that_returns_its_input_runs(debug):
    s = debug(nn.Identity(), X)
    np.testing.assert_array_equal(only_output(s), X)
    assert (s.compare().ok, s.blame().symptom) == (True, "none")


def test_a_torchscript_module_is_pointed_to_the_torch_target():
    with pytest.raises(gdebug.ModelError, match='target="torch"'):
        gdebug.debug(torch.jit.script(nn.Linear(4, 4)), X)


@pytest.mark.parametrize("target", ["onnx", "torch"])
@pytest.mark.slow
def test_a_module_that_a_function_reaches_indirectly_is_untouched_too(debug, target):
    zoo = {"net": Net()}

    @torch.no_grad()
    def predict(x):
        return zoo["net"](x, SHIFT)

    s = debug(predict, X, target=target)
    assert zoo["net"].training
    assert zoo["net"].norm.num_batches_tracked == 0
    np.testing.assert_allclose(only_output(s), zoo["net"].eval()(X, SHIFT).detach(), 1e-5, 1e-6)
