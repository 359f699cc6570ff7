import math
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdebug
from gdebug.backend.optimized import PassInfo
from gdebug.backends.onnx.ort import installs
from gdebug.examples import faulty_fusion, hidden_nan
from gdebug.progress import Task
from gdebug.verdicts.culprits import CulpritSearch
from gdebug.verdicts.trials import Outcome
from tests.models import conv_bn_relu, inputs_of, normal, ops, parse, plain_run, transposed_matvec

WAVES = "g (float[2,3] x) => (float[?,?] y) { a = Neg(x) [wave] b = Sin(a) y = Abs(b) }"


def run_script(folder, **environment):
    return subprocess.run(
        [sys.executable, "repro.py"],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.slow
def test_a_real_fault_is_blamed_on_the_later_pass_with_a_cure_that_works(
    debug, tmp_path, monkeypatch
):
    s = debug(transposed_matvec())
    blame, inputs = s.blame(), inputs_of(s)
    assert (blame.symptom, blame.passes, blame.enablers) == (
        "values",
        ["MatmulTransposeFusion"],
        ["EliminateDropout"],
    )
    assert (blame.value, blame.node.op, blame.stage) == ("p", "FusedMatMul", "onnxruntime")
    assert all(p.enabled for p in s.passes if p.stage == "onnxruntime")
    monkeypatch.chdir(tmp_path)
    onnx.save(transposed_matvec(), "model.onnx")
    exec(blame.workaround, names := {})
    np.testing.assert_allclose(
        names["session"].run(None, inputs)[0], plain_run(transposed_matvec(), inputs)["y"], 1e-5
    )


def _raise(op, x):
    raise ZeroDivisionError("the rule's own bug")


@pytest.mark.parametrize(
    ("symptom", "replacement", "value"),
    [
        ("values", lambda op, x: op.Cos(x), "b"),
        ("nonfinite", lambda op, x: op.Log(op.Sub(x, x)), "b"),
        (
            "shape",
            lambda op, x: op.Compress(
                x, op.Constant(value=onnx.numpy_helper.from_array(np.array([True]))), axis=0
            ),
            "b",
        ),
        ("load", lambda op, x: op.Add(x, op.Shape(x)), None),
        ("load", _raise, None),
        (
            "run",
            lambda op, x: op.GatherElements(
                x, op.Cast(op.Exp(op.Add(op.Abs(x), op.Constant(value_float=3.0))), to=7)
            ),
            None,
        ),
    ],
)
def test_each_kind_of_fault_is_named(debug, plant, symptom, replacement, value):
    plant(lambda op, x: op.Sin(x), replacement, at=20)
    s = debug(parse(WAVES))
    s.passes.enable("onnxscript")
    blame = s.blame()
    assert (blame.symptom, blame.passes, blame.value) == (symptom, ["Planted"], value)
    if symptom == "run":
        assert blame.node.origins == ("wave",)


def test_a_wrong_dtype_is_named(debug):
    other = parse("g (float[2,3] x) => (int32[2,3] y) { y = Cast<to = 6>(x) }")
    assert debug(parse(WAVES), against=other).blame().symptom == "dtype"


@pytest.mark.slow
def test_a_crash_is_blamed_and_reproduced_on_the_build_that_has_it(debug, old_runtime, tmp_path):
    model = parse(
        """g (double[n,m,2,5,5] x) => (float[?,?,?,?] y) {
            t = Neg(x) s = Squeeze(t) p = Pad(s, pads) c = Cast<to = 1>(p)
            m = AveragePool<kernel_shape = [2, 2], pads = [0, 0, 0, 0], count_include_pad = 1>(c)
            y = Exp(m)
        }""",
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    )
    s = debug(model, normal(1, 2, 2, 5, 5), runtime=old_runtime)
    with pytest.raises(gdebug.CrashError):
        s.diff()
    blame = s.blame()
    assert (blame.symptom, blame.passes) == ("crash", ["Pad_Fusion"])
    assert "Exp" not in ops(blame.save_repro(tmp_path))
    assert run_script(tmp_path, PYTHONPATH=str(installs.choose(old_runtime).folder)).returncode < 0


@settings(max_examples=12)
@given(data=st.data())
@pytest.mark.slow
def test_a_wrong_rewrite_planted_in_a_random_graph_is_found(plant, data):
    size = data.draw(st.integers(3, 14))
    spot, lines = data.draw(st.integers(1, size)), []
    for at in range(1, size + 1):
        op = (
            "Atan"
            if at == spot
            else data.draw(st.sampled_from(["Sin", "Neg", "Identity", "Tanh", "Add", "Transpose"]))
        )
        other = f", v{data.draw(st.integers(0, at - 1))}" if op == "Add" else ""
        lines.append(f"v{at} = {op}(v{at - 1}{other})")
    lines.append(f"y = Concat<axis = 0>(v{size}, v{spot})")
    plant(lambda op, x: op.Atan(x), lambda op, x: op.Exp(x), at=data.draw(st.integers(0, 46)))
    with gdebug.debug(parse(f"g (float[3,3] v0) => (float[6,3] y) {{ {' '.join(lines)} }}")) as s:
        s.passes.enable("onnxscript")
        blame = s.blame()
    assert (blame.symptom, blame.passes, blame.value) == ("values", ["Planted"], f"v{spot}")


def search(count, fails):
    tried = set()

    def without(off, last=()):
        tried.add((frozenset(off), frozenset(last)))
        return Outcome(
            "values" if fails({str(at) for at in range(count)} - set(off), set(last)) else "none"
        )

    return CulpritSearch(
        [PassInfo(str(at), "", "") for at in range(count)], without, None
    ).culprits(), len(tried)


@given(count=st.integers(1, 1000), share=st.floats(0, 0.999))
def test_one_culprit_takes_a_logarithmic_number_of_trials(count, share):
    culprit = str(int(share * count))
    found, trials = search(count, lambda on, _: culprit in on)
    assert found == ([culprit], [])
    assert trials <= math.log2(count) + 5


def test_passes_that_repeat_a_fault_are_all_guilty():
    (guilty, enablers), _ = search(50, lambda on, _: "3" in on and bool({"10", "40"} & on))
    assert (guilty, enablers) == (["10", "40"], ["3"])


def test_a_pass_listed_later_can_be_the_one_that_only_sets_the_fault_up():
    assert search(9, lambda on, last: {"2", "7"} <= on and "7" not in last)[0] == (["2"], ["7"])


def test_a_model_that_is_already_broken_blames_no_pass(debug):
    blame = debug(
        parse("g (float[3] x, int64 k) => (float y) { [pick] y = Gather(x, k) }"), (normal(3), 9)
    ).blame()
    assert (blame.symptom, blame.passes, blame.unoptimized, blame.node.name) == (
        "run",
        [],
        True,
        "pick",
    )
    assert (blame.stage, blame.error) == ("model", None)
    nan = debug(hidden_nan()).blame()
    assert (nan.symptom, nan.passes) == ("none", [])
    assert "already has NaN or Inf unoptimized" in str(nan)
    with pytest.raises(gdebug.UsageError, match="no optimizer or runtime fault"):
        nan.save_repro("unused")


def test_blame_reports_progress_and_can_be_cancelled(debug):
    s, lines = debug(transposed_matvec()), []
    s.blame(progress=lines.append)
    assert "Searching the passes: trial 3" in lines
    task = Task(lambda line: "trial 3" in line and task.cancel())
    with task.active(), pytest.raises(gdebug.Cancelled):
        s.blame()
    assert s.blame().passes == ["MatmulTransposeFusion"]


@pytest.mark.slow
def test_the_reproduction_is_small_and_fails_without_gdebug(debug, tmp_path):
    repro = debug(transposed_matvec()).blame().save_repro(tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == [
        "Transpose",
        "Dropout",
        "MatMul",
    ]
    done, report = run_script(tmp_path), (tmp_path / "report.md").read_text()
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The optimized model is wrong.")
    assert "gdebug" not in (tmp_path / "repro.py").read_text()
    assert repro.weights == ()
    for text in ("MatmulTransposeFusion", "holds no weights", f"onnx: {onnx.__version__}"):
        assert text in report


@pytest.mark.slow
def test_an_onnxscript_fault_comes_with_code_that_avoids_it(debug, tmp_path):
    s = debug(faulty_fusion())
    s.passes.enable("onnxscript")
    blame = s.blame()
    assert (blame.symptom, blame.passes, blame.value) == ("nonfinite", ["add_0_rule"], "gate.div")
    assert ops(blame.save_repro(tmp_path)) == ["Add", "Div"]
    assert run_script(tmp_path).returncode == 1
    (tmp_path / "repro.py").write_text(
        f"{blame.workaround}\nprint([n.op_type for n in model.graph.node])"
    )
    assert run_script(tmp_path).stdout.strip() == "['Add', 'Div']"


def test_the_workaround_for_a_rule_keeps_the_runtimes_passes_off(debug):
    s = debug(faulty_fusion())
    s.passes.enable("onnxscript")
    s.passes.disable("DivMulFusion")
    assert s.blame().workaround.endswith("disabled_optimizers=['DivMulFusion'])")


def test_a_reproduction_says_when_it_holds_weights_and_overwrites_no_model(debug, plant, tmp_path):
    plant(lambda op, x, w: op.MatMul(x, w), lambda op, x, w: op.Neg(x))
    s = debug(
        parse(
            "g (float[2,20] x) => (float[2,20] y) { y = MatMul(x, secret) }", secret=normal(20, 20)
        )
    )
    s.passes.enable("onnxscript")
    assert "holds 1 weight of the original model: secret" in str(
        s.blame().save_repro(tmp_path / "new")
    )
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(gdebug.StorageError, match="would be overwritten"):
        s.blame().save_repro(tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_a_stage_that_fails_with_all_its_passes_off_is_blamed_in_a_few_trials(debug):
    """onnxscript drops a sparse initializer as it reads the model."""
    model = parse("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }")
    values = onnx.numpy_helper.from_array(np.array([1, 2, 3], "f4"), "w")
    places = onnx.numpy_helper.from_array(np.array([0, 7, 14]), "places")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4, 4]))
    s = debug(model)
    s.passes.enable("onnxscript")
    blame = s.blame()
    assert (blame.stage, blame.passes) == ("onnxscript", [])
    assert blame.trials <= 3


def test_the_workaround_keeps_the_level_and_the_passes_that_were_off(debug, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(conv_bn_relu(), "model.onnx")
    session = debug("model.onnx", level="basic")
    session.passes.disable("ConstantSharing")
    workaround = session.blame(atol=0, rtol=0).workaround
    exec(workaround, names := {})
    assert "'ConstantSharing', 'ConvBNFusion'" in workaround
    inputs = inputs_of(session)
    np.testing.assert_equal(
        names["session"].run(None, inputs), [*plain_run("model.onnx", inputs).values()]
    )
