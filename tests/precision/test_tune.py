"""What `tune` hands over is judged by plain ONNX Runtime and onnx.reference."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import gdebug
from gdebug.backend.tuner import Candidate
from gdebug.cli import main
from gdebug.engine.tuning import set_blocked
from gdebug.session import engine_of
from tests.models import normal, parse, plain_run
from tests.precision.models import (
    fragile,
    overflowing,
    plain_error,
    relative,
    samples,
    true_float16_error,
)

pytestmark = pytest.mark.slow
SAMPLES = samples(10)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    onnx.save(fragile(), path := tmp_path_factory.mktemp("tune") / "it's.onnx")
    return path


@pytest.fixture(scope="module")
def shared(file):
    with gdebug.debug(file, SAMPLES[0]) as session:
        yield session, session.settings


@pytest.fixture
def session(shared):
    session, settings = shared
    session.configure(**settings | {"dims": None, "precision": "int8"})
    return session


def made_by(code, folder):
    guard = "import sys; sys.modules['gdebug'] = None\n"
    subprocess.run([sys.executable, "-c", guard + code], cwd=folder, check=True)
    return next(folder.glob("*.*.onnx"))


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.05), ("int8-static", 0.06)])
def test_it_keeps_the_fragile_node_and_its_code_does_too(session, tmp_path, precision, limit):
    session.configure(precision=precision, calibration=SAMPLES if "static" in precision else None)
    found = session.tune(iter(SAMPLES), limit=limit)
    assert found.ok and "/c/MatMul" in found.block and found.layers[0].name == "/c/MatMul"
    assert "too few" not in found.headline
    session.save_model(tmp_path / "saved.onnx", graph="precision")
    assert plain_error(fragile(), tmp_path / "saved.onnx", SAMPLES) == pytest.approx(
        found.error, 1e-3
    )
    assert found.error <= limit < found.untuned_error
    theirs = plain_run(made_by(found.code, tmp_path), SAMPLES[0])["y"]
    np.testing.assert_array_equal(theirs, plain_run(tmp_path / "saved.onnx", SAMPLES[0])["y"])
    assert relative(plain_run(fragile(), SAMPLES[0])["y"], theirs) > 1e-3


def test_float16_is_cured_in_true_float16(debug, tmp_path):
    session = debug(overflowing(), SAMPLES[0], precision="fp16")
    found = session.tune(SAMPLES[:3], limit=0.003)
    kept = {f"/n{at}/{op}" for at in (0, 1) for op in ("Pow", "Mean", "Sqrt")}
    assert set(found.block) == kept | {"/n1/Div"}  # the second root is still over a thousand
    assert {each.value for each in found.overflows} == {"p0", "m0", "p1", "m1"}
    assert "3 samples are too few" in str(found)
    session.save_model(tmp_path / "model.onnx", graph="exported")
    assert true_float16_error(overflowing(), made_by(found.code, tmp_path), SAMPLES) < 0.003


def test_float16_leaves_index_arithmetic_and_an_output_out_of_range_alone(debug):
    model = parse(
        """g (float[4,8] x, int64[4] place) => (float[4,8] y) {
            [wide] f = Cast<to=1>(place)  [scale] s = Mul(f, third)  [whole] i = Cast<to=7>(s)
            e = Gather(table, i)  h = MatMul(x, w)  a = Add(h, e)  low = Less(a, zero)
            [fill] y = Where(low, least, a)
        }""",
        third=np.float32(1 / 3),
        zero=np.float32(-99),
        least=np.float32(-1e9),
        table=normal(9, 8),
        w=normal(8, 8),
    )
    inputs = {"x": normal(4, 8), "place": np.array([1, 2, 4, 5])}
    session = debug(model, inputs, precision="fp16")
    far = inputs | {"x": 99 * inputs["x"]}
    assert 'The output "y" (-1e+09) does not fit' in session.check([far]).headline
    assert session.tune([inputs, far], limit=0.01).block == ["wide", "scale", "whole", "fill"]


def test_a_limit_out_of_reach_changes_nothing(session):
    before = session.settings
    with pytest.warns(UserWarning, match="The nearest has"):
        found = session.tune(SAMPLES[:2], limit=1e-6)
    assert (found.ok, found.code, session.settings) == (False, "", before)
    session.configure(**found.settings)
    assert session.check(SAMPLES[:2]).worst.error == pytest.approx(found.error, 1e-3)


@pytest.mark.filterwarnings("ignore:Results of")
def test_your_own_block_stays_and_that_of_an_earlier_search_does_not(session, tmp_path):
    session.configure(block=["a"])
    assert {"/a/MatMul", "/c/MatMul"} <= set(session.tune(SAMPLES[:2], limit=0.05).block)
    found = session.tune(SAMPLES[:2], metric=lambda expected, actual: 0.0, limit=1)
    assert (found.block, session.settings["block"]) == (["/a/MatMul", "/a/Relu"], ["a"])
    session.save(tmp_path / "s.gdebug")
    assert str(gdebug.load(tmp_path / "s.gdebug").tune()) == str(found)
    set_blocked(engine_of(session), ["/a/Relu"], on=False)
    assert session.settings["block"] == ["/a/MatMul"]


def test_an_interrupt_gives_the_best_plan_so_far(session):
    def interrupt(text):
        if "tracing" in text:
            raise KeyboardInterrupt

    found = session.tune(SAMPLES, progress=interrupt)
    assert found.cancelled and found.ok and "so far" in found.headline
    assert session.check(SAMPLES).ok


def test_it_needs_a_precision_and_samples(session):
    with pytest.raises(gdebug.InputError, match="no samples"):
        session.tune([])
    session.configure(precision=None)
    with pytest.raises(gdebug.UsageError, match="needs a precision"):
        session.tune(SAMPLES)


@pytest.mark.parametrize("precision", ["int8", "int8-static", "int4", "fp16"])
def test_a_spliced_trial_gives_what_the_real_quantizer_gives(debug, precision):
    model = parse(
        """g (float[1,2,6,6] x, int64[3] ids) => (float[3,32] y, float[1,32] z) {
            [conv] c = Conv(x, kernel, bias)  r = Relu(c)  f = Reshape(r, flat)
            [gemm] z = Gemm<transB=1>(f, w1)  [lookup] e = Gather(table, ids)  [add] s = Add(e, z)
            [product] y = MatMul(s, w2)
        }""",
        kernel=normal(2, 2, 3, 3),
        bias=normal(2),
        flat=np.array([1, 32]),
        w1=normal(32, 32, seed=1),
        table=normal(9, 32, seed=2),
        w2=normal(32, 32, seed=3),
    )
    inputs = {"x": normal(1, 2, 6, 6), "ids": np.array([1, 5, 7])}
    samples = [inputs] if "static" in precision else None
    session = debug(model, inputs, precision=precision, calibration=samples, level="disable")
    now = engine_of(session).snapshot()
    tuner = now.can.tune.tuner(now.config, [now.exported.inputs])
    names = [node.name for node in tuner.lowered(0)]
    assert {"gemm", "product"} <= set(names)
    if "static" in precision:  # a trial leaves its result on the table's scale, and is only near
        names.remove("lookup")
    for kept in (names[:1], names[1:], names[::2]):
        with tuner.runners(Candidate(0, frozenset(kept)))[-1] as run:
            trial = run(now.exported.inputs)
        session.configure(block=kept)
        stepped = session.run("precision").resume().outputs
        for name in "yz":
            np.testing.assert_allclose(trial[name], stepped[name], rtol=1e-4, atol=1e-4)


def test_the_command_writes_the_model_and_tells_by_its_exit_code(
    file, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for at, inputs in enumerate(SAMPLES[:3]):
        np.savez(f"{at}.npz", **inputs)

    def run(*more):
        with pytest.raises(SystemExit) as end:
            main(["tune", str(file), "--inputs", ".", "--json", *more])
        return end.value.code, json.loads(capsys.readouterr().out)

    assert run("-o", str(file))[0] == run("-o", "a", "--code", "./a")[0] == 2
    assert (run("--limit", "1e-7")[0], list(tmp_path.glob("*.onnx"))) == (1, [])
    code, found = run("--per-channel", "--block", "a,Relu", "--code", "make.py")
    assert (code, found["written"]) == (0, ["it's.int8.onnx", "make.py"])
    assert (tmp_path / "make.py").read_text() == found["code"]
    assert plain_error(fragile(), "it's.int8.onnx", SAMPLES[:3]) == pytest.approx(
        found["error"], 1e-3
    )


def test_an_empty_sample_bounds_no_plan(debug):
    model = parse("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    found = debug(model, precision="int8").tune([normal(0, 64), normal(4, 64)])
    assert found.ok and 0 < found.error < 0.05 and "no number" in found.headline
