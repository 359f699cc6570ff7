"""The stage gives what ONNX Runtime's own tools give, and verdicts on it are true."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import gdebug
from gdebug.session import engine_of
from tests.models import normal, parse, plain_run
from tests.precision.models import fragile, overflowing, plain_error, samples, true_float16_error

SAMPLES = samples(4)


@pytest.fixture(scope="module")
def shared():
    with gdebug.debug(fragile(), SAMPLES[0]) as session:
        yield session, session.settings


@pytest.fixture
def session(shared):
    session, settings = shared
    session.configure(**settings | {"dims": None}, inputs=SAMPLES[0])
    return session


def saved(session, folder):
    session.save_model(folder / "ours.onnx", graph="precision")
    onnx.checker.check_model(folder / "ours.onnx", full_check=True)
    return folder / "ours.onnx"


def assert_same(ours, theirs):
    for inputs in SAMPLES:
        np.testing.assert_array_equal(plain_run(ours, inputs)["y"], plain_run(theirs, inputs)["y"])


def test_int8_is_the_quantizers_model_and_every_node_has_its_origin(session, tmp_path):
    session.configure(precision="int8", per_channel=True, block=["b"])
    quantization.quantize_dynamic(
        fragile(), tmp_path / "q.onnx", per_channel=True, nodes_to_exclude=["/b/Gemm_MatMul"]
    )
    assert_same(saved(session, tmp_path), tmp_path / "q.onnx")
    assert list(session.graphs) == ["exported", "precision", "onnxruntime", "optimized"]
    graph = session.graphs["precision"]
    assert all(node.origins for node in (*graph.nodes, *session.optimized.nodes))
    products = [node.origins for node in graph.nodes if node.op == "MatMulInteger"]
    assert products == [("/a/MatMul",), ("/c/MatMul",), ("MatMul_y",)]
    error = plain_error(fragile(), tmp_path / "q.onnx", SAMPLES)
    assert session.check(SAMPLES).worst.error == pytest.approx(error, rel=1e-3)


def test_static_is_quantize_static_on_the_same_samples(session, tmp_path):
    session.configure(precision="int8-static", calibration=iter(SAMPLES), block=["/c/MatMul"])
    reader = SimpleNamespace(get_next=partial(next, iter(SAMPLES), None))
    quantization.quantize_static(
        fragile(), tmp_path / "q.onnx", reader, nodes_to_exclude=["/c/MatMul"]
    )
    assert_same(saved(session, tmp_path), tmp_path / "q.onnx")
    assert all(node.origins for node in session.graphs["precision"].nodes)
    session.configure(**session.settings)
    assert_same(saved(session, tmp_path), tmp_path / "q.onnx")


def test_int4_is_the_quantizers_model_and_takes_a_gemm_too(session, tmp_path):
    session.configure(precision="int4", block_size=16, block=["Gemm"])
    quantizer = MatMulNBitsQuantizer(fragile(), block_size=16)
    quantizer.process()
    for inputs in SAMPLES:
        ours, theirs = (
            plain_run(m, inputs) for m in (saved(session, tmp_path), quantizer.model.model)
        )
        np.testing.assert_allclose(ours["y"], theirs["y"], atol=1e-4)
    session.configure(block=[])
    assert sum(node.op == "MatMulNBits" for node in session.graphs["precision"].nodes) == 4
    assert "changed no node" not in session.check().headline


def test_a_blocked_product_between_quantized_ones_is_not_quantized_by_the_session(debug):
    model = parse(
        "g (float[1,4,6,6] x) => (float[1,4,6,6] y) "
        "{ a = Conv(x, w0) [middle] b = Conv(a, w1) y = Conv(b, w2) }",
        **{f"w{at}": normal(4, 4, 1, 1, seed=at) for at in range(3)},
    )
    x = normal(1, 4, 6, 6)
    settings = {"calibration": [x], "block": ["middle"], "activation_type": "uint8"}
    session = debug(model, x, precision="int8-static", level="extended", **settings)
    convs = [node.op for node in session.optimized.nodes if "Conv" in node.op]
    assert convs == ["QLinearConv", "Conv", "QLinearConv"]


def test_only_the_listed_op_types_are_quantized_and_a_verdict_says_if_none_is(session):
    session.configure(precision="int8", quantize_ops=["Gemm"])
    nodes = session.graphs["precision"].nodes
    assert [node.origins for node in nodes if node.op == "MatMulInteger"] == [("/b/Gemm",)]
    session.configure(quantize_ops=["Tanh"])
    report = session.check(SAMPLES)
    assert report.headline.count("changed no node") == 1
    assert report.skipped == ["The lower precision was not checked, since no node runs in it."]


def test_blame_names_the_stage_and_the_node_and_blocking_it_cures(session):
    session.configure(precision="int8")
    found = session.blame()
    assert (found.stage, found.node.name) == ("precision", "/c/MatMul")
    session.configure(block=[found.node.name])
    assert session.compare().ok


def test_static_without_samples_says_so_and_keeps_its_ranges_for_other_inputs(session):
    with pytest.warns(UserWarning, match="no calibration samples"):
        session.configure(precision="int8-static", block=["c"])
    report = session.check([{"x": 9 * SAMPLES[1]["x"]}])
    assert "no calibration samples" in report.headline
    session.configure(inputs=report.worst.inputs)
    assert session.compare().error == pytest.approx(report.worst.error)
    assert "no calibration samples" in session.compare().headline


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precision": "int7"}, "Did you mean int"),
        ({"precision": "bf16"}, 'needs target="torch"'),
        ({"precision": "int8", "block": ["/c/MatMal"]}, "Did you mean /c/MatMul"),
        ({"precision": "int8-static", "calibration": []}, "has no samples"),
        ({"calibration": [SAMPLES[0], {"x": normal(2, 3)}]}, "sample 1 cannot be used"),
        ({"calibration": "no/such/folder"}, "no file or folder"),
        ({"precision": "int8", "quantize_ops": ["Matmul"]}, "Did you mean MatMul"),
        ({"weight_type": "int3"}, "one of int8, uint8"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(session, changes, message):
    before = session.settings
    with pytest.raises(gdebug.GdebugError, match=message):
        session.configure(**changes)
    assert session.settings == before


def test_a_setting_without_effect_is_announced(session):
    with pytest.warns(UserWarning, match="no effect until precision"):
        session.configure(block=["MatMul"])
    with pytest.warns(UserWarning, match="does not use per_channel="):
        session.configure(precision="fp16", per_channel=True)


@pytest.mark.slow
def test_float16_lists_every_overflow_and_blocked_nodes_have_no_casts_between(debug, tmp_path):
    session = debug(overflowing(), SAMPLES[0], precision="fp16")
    path = saved(session, tmp_path)
    assert plain_error(overflowing(), path, SAMPLES) < 0.01  # what the CPU provider shows
    report = session.check(SAMPLES)
    assert not report.ok
    assert not np.isfinite(
        [report.worst.error, true_float16_error(overflowing(), path, SAMPLES)]
    ).any()
    for found in (report, session.compare()):
        assert {each.value for each in found.overflows} == {"p0", "m0", "p1", "m1"}
        assert all(f'"{name}"' in str(found) for name in ("p0", "m0", "p1", "m1"))
    assert session.blame().node.name == "/n0/Pow"

    session.configure(block=["Pow", "ReduceMean", "Sqrt", "/n0/Mul", "/out/Mul"])
    nodes = onnx.load(path := saved(session, tmp_path)).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    assert not [n for n in nodes if n.op_type == "Cast" and makers.get(n.input[0]) == "Cast"][1:]
    assert makers[next(n for n in nodes if n.name == "/n0/Pow").input[0]] == "Mul"
    error = true_float16_error(overflowing(), path, SAMPLES)
    assert error < 0.002 and session.check(SAMPLES).ok
    assert not session.check(SAMPLES, limit=error / 2).ok
    hidden, true = (f(overflowing(), path, SAMPLES[:1]) for f in (plain_error, true_float16_error))
    assert session.compare().error == pytest.approx(true, rel=0.2) and true > 1.1 * hidden
    assert session.blame(limit=1.05 * hidden).stage == "precision"


@pytest.mark.slow
def test_float16_goes_into_branches_and_past_contributed_ops_and_functions(debug, tmp_path):
    model = parse(
        """g (float[4] x, bool c) => (float[4] y) {
            soft = com.microsoft.Gelu(x)  twice = local.Twice(soft)  big = Mul(twice, gain)
            y = If(c) <
                then_branch = t () => (float[4] a) { [square] p = Mul(big, big)
                    [root] a = Sqrt(p) },
                else_branch = e () => (float[4] b) { b = Max(big, x) }>
        }
        <domain: "local", opset_import: ["" : 18]>
        Twice (u) => (v) { two = Constant<value_float=2.0>()  v = Mul(u, two) }""",
        gain=np.float32(300),
    )
    inputs = [{"x": np.float32([1, 2, 3, 4]), "c": np.array(c)} for c in (True, False)]
    with pytest.warns(UserWarning, match="1 call of local functions"):
        session = debug(model, inputs[0], precision="fp16")
    assert [row.ok for row in session.check(inputs).rows] == [False, True]
    session.configure(block=["square", "root"])
    assert session.check(inputs, limit=0.002).ok
    assert plain_error(model, saved(session, tmp_path), inputs) < 0.002


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not use calibration")
def test_the_users_folder_is_left_alone_and_a_failure_is_an_error(tmp_path, monkeypatch):
    (folder := tmp_path / "mine").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.chdir(folder)
    model = fragile()
    model.opset_import[0].version = 12
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    before = {path: path.read_bytes() for path in folder.iterdir()}, folder.stat().st_mtime_ns
    with gdebug.debug("m.onnx", SAMPLES[0], calibration=SAMPLES) as session:
        for precision in ("int8-static", "int8", "fp16"):
            session.configure(precision=precision)
            assert session.graphs["precision"].nodes
        session.configure(precision="int8-static", per_channel=True)
        with pytest.raises(gdebug.OptimizerError, match="opset 13"):
            session.compare()
    after = {path: path.read_bytes() for path in folder.iterdir()}, folder.stat().st_mtime_ns
    assert (after, os.listdir(scratch)) == (before, [])


@pytest.mark.slow
def test_a_fault_of_the_stage_is_reproduced_without_gdebug(session, tmp_path):
    session.configure(precision="int8", block=["/a/MatMul"])
    repro = session.blame().save_repro(tmp_path / "repro")
    assert "/c/MatMul" in [node.name for node in repro.nodes]
    done = subprocess.run(
        [sys.executable, repro.folder / "repro.py"], capture_output=True, check=False
    )
    assert (done.returncode, b"is wrong" in done.stdout) == (1, True)


@pytest.mark.slow
def test_a_blocked_node_of_a_module_stays_blocked_in_another_export(debug):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).eval()
    session = debug(model, torch.randn(2, 5, 32), precision="int8")

    def quantized():
        nodes = session.graphs["precision"].nodes
        return [node.scope for node in nodes if node.op == "MatMulInteger"]

    assert quantized() == [("0",), ("2",)]
    found = session.blame(limit=1e-4)  # folding the weights' transposes only lets int8 reach them
    assert (found.stage, found.passes) == ("precision", [])
    last = [node.name for node in session.exported.nodes if node.op == "MatMul"][-1]
    session.configure(block=[last])
    assert quantized() == [("0",)]
    with pytest.raises(gdebug.InputError, match="Open the axes"):
        session.tune([torch.randn(2, 7, 32)])
    session.configure(dims={"batch": 3})
    assert quantized() == [("0",)]
    tuned = session.tune([torch.randn(at + 2, 5, 32) for at in range(3)])
    assert tuned.ok and tuned.report.compared.count("eager PyTorch")


def test_a_workaround_starts_from_the_lowered_file_unless_an_earlier_pass_is_at_fault(debug):
    session = debug(fragile(), precision="int8")
    session.passes.enable("onnxscript")
    session.passes.disable("add_0_rule")
    now = engine_of(session).snapshot()
    late, early = (now.can.workaround(now.config, [n]) for n in ("DivMulFusion", "sub_0_rule"))
    assert 'InferenceSession("lowered.onnx"' in late and "onnxscript" not in late
    for text in ("import add_0_rule", "import sub_0_rule", "lower its precision here"):
        assert text in early
