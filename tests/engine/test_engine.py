"""The state under a session: settings, inputs, graphs, results and the selection."""

import ast
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import gdebug
from gdebug.examples import small_cnn
from gdebug.magic import debug_arguments
from gdebug.session import engine_of
from tests.models import chain, conv_bn_relu, inputs_of, normal, ops, parse, plain_run, wiring

PACKAGE = Path(gdebug.__file__).parent


def scaled():
    return parse("g (float[batch,3] x) => (float[batch,3] y) { a = Identity(x) y = Mul(a, a) }")


def test_a_declared_option_is_checked_listed_saved_and_a_flag(fake, tmp_path):
    assert (fake.settings["target"], fake.settings["copies"]) == ("fake", 1)
    fake.configure(copies="2")
    assert (fake.settings["copies"], len(fake.exported.nodes)) == (2, 8)
    with pytest.raises(gdebug.UsageError, match="copies is one of 1, 2, 3, not 4"):
        fake.configure(copies=4)
    with pytest.raises(gdebug.UsageError, match=r"no setting copys=.*Did you mean copies"):
        fake.configure(copys=2)
    with pytest.raises(gdebug.UsageError, match='level= needs target="onnx"'):
        fake.configure(level="basic")
    assert debug_arguments("m --copies 3", {"m": 0})["copies"] == "3"
    fake.save(tmp_path / "a.gdebug")
    assert gdebug.load(tmp_path / "a.gdebug").settings == fake.settings


def test_a_missing_capability_gives_its_reason(fake):
    with pytest.raises(gdebug.UsageError, match="The fake backend has no clock"):
        fake.profile()
    assert fake.memory().measured() is None


def test_blame_works_on_a_backend_that_it_has_never_seen(fake):
    fake.passes.enable("SinToCos")
    assert fake.blame().passes == ["SinToCos"]


@pytest.mark.slow
def test_settings_can_be_given_back_and_list_allow_and_block(debug):
    session = debug(nn.Linear(4, 4), torch.ones(2, 4), target="torch", precision="bf16")
    session.configure(allow=["add"], block="linear")
    settings = session.settings
    assert (settings["allow"], settings["block"], settings["level"]) == (["add"], ["linear"], "all")
    session.configure(**settings)
    assert session.settings == settings


@pytest.mark.slow
def test_each_target_and_mode_keeps_its_settings_and_plan(debug):
    model = nn.Sequential(
        nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )
    session = debug(model, torch.ones(16, 8), loss=torch.sum, level="basic")
    session.configure(target="torch", train=True)
    plan = session.recompute.enable(session.recompute[0].id).plan
    session.configure(target="onnx", train=False)
    assert session.settings["level"] == "basic"
    session.configure(target="torch", train=True)
    assert plan and session.recompute.plan == plan


def test_blame_leaves_the_stored_comparison_alone(fake, tmp_path):
    session = fake
    session.passes.enable("SinToCos")
    loose, strict = session.compare(atol=1e9), session.compare()
    session.blame(atol=1e8)
    session.save(tmp_path / "a.gdebug")
    loaded = gdebug.load(tmp_path / "a.gdebug")
    assert (loose.ok, strict.ok) == (True, False)
    assert (loaded.compare(atol=1e9).ok, loaded.compare().ok) == (True, False)
    with pytest.raises(gdebug.SetupError, match=r"no such result of compare\(\)"):
        loaded.compare(atol=1e8)


@pytest.mark.slow
def test_asking_for_memory_again_keeps_what_was_measured(debug):
    session = debug(small_cnn())
    peak = session.memory().measured().peak_bytes
    assert session.memory().to_dict()["measured"]["reuse_off"]["peak_bytes"] == peak


@pytest.mark.slow
def test_a_file_holds_every_result_however_many_there_are(debug, tmp_path, monkeypatch):
    monkeypatch.setattr("gdebug.saved.settings._MOST_NODES", 0)
    session = debug(chain(3))
    names = [p.name for p in session.passes if p.enabled and not p.required][:2]
    for atol in range(1, 30):
        session.compare(atol=atol)
    session.passes.disable(*names)
    session.compare()
    session.save(tmp_path / "a.gdebug")
    loaded = gdebug.load(tmp_path / "a.gdebug")
    loaded.passes.reset()
    assert all(loaded.compare(atol=atol).ok for atol in range(1, 30))


@pytest.mark.slow
def test_a_result_that_a_file_cannot_hold_is_named(debug, tmp_path):
    session = debug(chain(3))
    session.compare()
    session.configure(level="basic")
    for save in (session.save, session.to_html):
        with pytest.warns(UserWarning, match=r"compare\(\).*other settings"):
            save(tmp_path / "a")


def test_the_selection_follows_the_latest_run_with_no_widget(fake):
    earlier, run = fake.run(), fake.run("exported").step(2)
    assert fake.selection is run.node
    fake.selection = "exp3"
    run.break_on(op="exp")
    earlier.step()
    assert fake.selection is fake.optimized.node("exp3")


@pytest.mark.slow
def test_a_selected_node_that_a_switch_removes_gives_way_to_its_origin(debug):
    session = debug(conv_bn_relu())
    fused = next(node for node in session.optimized.nodes if len(node.origins) > 1)
    session.selection = fused
    session.configure(level="disable")
    assert session.selection.name in (fused.name, fused.origins[-1])
    session.configure(level="all")
    assert session.selection is fused


@pytest.mark.slow
def test_new_inputs_of_the_same_shape_keep_the_graphs(debug):
    session, x = debug(scaled(), normal(2, 3)), normal(2, 3, seed=1)
    before, old = session.graphs, session.run()
    session.configure(inputs=x)
    assert all(session.graphs[name] is graph for name, graph in before.items())
    np.testing.assert_array_equal(session.run().resume().value("y"), x * x)
    np.testing.assert_array_equal(old.resume().value("y"), normal(2, 3) ** 2)


@pytest.mark.slow
def test_new_inputs_bring_their_own_sizes_and_bad_ones_change_nothing(debug):
    session, x = debug(scaled(), dims={"batch": 2}), normal(5, 3)
    session.configure(inputs=x)
    with pytest.raises(gdebug.InputError, match=r"\[5, 4\]"):
        session.configure(inputs=normal(5, 4))
    assert (session.settings["dims"], session.memory().input_bytes) == ({"batch": 5}, x.nbytes)
    np.testing.assert_array_equal(inputs_of(session)["x"], x)


@pytest.mark.slow
def test_a_result_belongs_to_its_inputs(debug, tmp_path):
    session = debug(scaled(), normal(2, 3))
    session.compare()
    session.configure(inputs=normal(2, 3, seed=1))
    with pytest.warns(UserWarning, match="inputs"):
        session.save(tmp_path / "a.gdebug")
    with pytest.raises(gdebug.SetupError, match="no such result"):
        gdebug.load(tmp_path / "a.gdebug").compare()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, double=False):
        return self.linear(x) * (2 if double else 1)


@pytest.mark.parametrize(
    ("options", "exports"),
    [
        pytest.param({"target": "torch"}, 3),
        pytest.param({}, 3, marks=pytest.mark.slow),
        pytest.param({"dims": {"batch": 2}}, 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_module_is_exported_again_only_when_it_must_be(debug, monkeypatch, options, exports):
    home, name = (torch.export, "export") if "target" in options else (torch.onnx, "export")
    calls, real, model = [], getattr(home, name), Gated()
    monkeypatch.setattr(home, name, lambda *a, **k: calls.append(a) or real(*a, **k))
    session = debug(model, torch.ones(2, 4), **options)
    for inputs in ((torch.randn(2, 4),), (torch.randn(5, 4),), (torch.randn(5, 4), True)):
        session.configure(inputs=inputs)
        (actual,) = session.run().resume().outputs.values()
        np.testing.assert_allclose(actual, model(*inputs).detach(), atol=1e-5)
        assert session.compare().export.ok
    assert len(calls) == exports


@pytest.mark.slow
def test_new_inputs_get_the_modules_present_weights_whatever_their_shape(debug):
    session = debug(model := Gated(), torch.ones(2, 4))
    with torch.no_grad():
        model.linear.weight += 1
    session.configure(inputs=(x := torch.randn(2, 4)))
    np.testing.assert_allclose(*session.run().resume().outputs.values(), model(x).detach(), 1e-5)


def test_a_mode_keeps_its_precision_and_a_file_names_the_plan_that_it_lacks(debug, tmp_path):
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    session = debug(model, torch.ones(16, 8), train=True, loss=torch.sum, precision="bf16")
    session.recompute.enable(session.recompute[0].id)
    session.configure(train=False, dims={"batch": 3})
    assert (session.settings["precision"], session.settings["dims"]) == ("bf16", {"batch": 3})
    session.configure(precision=None)
    with pytest.warns(UserWarning, match="recompute plan.*left out"):
        session.save(tmp_path / "a.gdebug")
    session.configure(train=True)
    assert session.settings["precision"] == "bf16"


def test_a_trace_is_taken_again_for_other_data(debug):
    with pytest.warns(UserWarning, match="trace of one run"):
        session = debug(lambda x: x + 1 if x.sum() > 0 else x * 3, torch.ones(2), target="torch")
    session.configure(inputs=-torch.ones(2))
    assert list(*session.run().resume().outputs.values()) == [-3, -3]


def test_a_training_step_takes_other_data_without_a_new_recording(debug):
    model, x = nn.Linear(4, 1), torch.randn(2, 4)
    session = debug(model, torch.ones(2, 4), train=True, loss=torch.sum)
    graph = session.optimized
    session.configure(inputs=x)
    assert session.optimized is graph
    np.testing.assert_allclose(session.run().resume().gradients["weight"][0], x.sum(0), atol=1e-6)


@pytest.mark.slow
def test_each_stage_has_a_graph_that_can_be_run_measured_and_saved(debug, tmp_path):
    model = conv_bn_relu()
    session = debug(model)
    assert list(session.graphs) == ["exported", "onnxruntime", "optimized"]
    with pytest.raises(gdebug.UsageError, match=r'"exported", "onnxruntime".*stage is off'):
        session.run("onnxscript")
    session.passes.enable("onnxscript")
    graphs, expected = session.graphs, plain_run(model, inputs_of(session))["y"]
    assert list(graphs) == ["exported", "onnxscript", "onnxruntime", "optimized"]
    assert (ops(graphs["onnxscript"]), graphs["onnxruntime"]) == (
        ["Conv", "Relu"],
        session.optimized,
    )
    for name, graph in graphs.items():
        np.testing.assert_allclose(session.run(name).resume().value("y"), expected, atol=1e-4)
        assert session.memory(name).graph.nodes == graph.nodes
        assert {t.name for t in session.profile(name, repeats=1).nodes} == set(graph.by_name)
        session.save_model(tmp_path / "a.onnx", graph=name)
        assert wiring(onnx.load(tmp_path / "a.onnx")) == wiring(graph)
    session.save(tmp_path / "a.gdebug")
    loaded = gdebug.load(tmp_path / "a.gdebug")
    assert {n: ops(g) for n, g in loaded.graphs.items()} == {n: ops(g) for n, g in graphs.items()}
    assert loaded.profile("onnxscript").graph is loaded.graphs["onnxscript"]


@pytest.mark.slow
def test_a_second_model_is_a_stage_that_a_level_optimizes(debug):
    session = debug(conv_bn_relu(), against=conv_bn_relu())
    assert list(session.graphs) == ["exported", "against", "optimized"]
    assert ops(session.optimized) == ops(session.exported)
    session.configure(level="extended")
    assert (ops(session.graphs["against"]), ops(session.optimized)) == (
        ops(session.exported),
        ["FusedConv"],
    )
    assert len(session.optimized.nodes[0].origins) == 3


def test_a_snapshot_outlasts_a_change(fake):
    before = engine_of(fake).snapshot()
    fake.passes.disable("CancelNegations")
    fake.configure(copies=2)
    assert (len(before.graph("optimized").nodes), len(fake.optimized.nodes)) == (2, 8)


def test_no_two_classes_share_a_name_and_no_folder_is_crowded():
    files = list(PACKAGE.rglob("*.py"))
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in files)
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    folders = Counter(file.parent for file in files if file.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []
    assert [folder for folder, count in folders.items() if count > 17] == []
