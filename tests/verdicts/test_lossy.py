"""Verdicts behind quantization and float16."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import gdebug
from gdebug.backends.onnx.ort.executor import OnnxExecutor
from tests.models import normal, parse, plain_run, transposed_matvec
from tests.verdicts.copies import in_float16, in_int8, named, plain_error

X = {"x": normal(16, 32)}


def dense():
    text = "g (float[16,32] x) => (float[16,32] y) { h = MatMul(x, w) y = Tanh(h) }"
    return named(parse(text, w=normal(32, 32, seed=1) / 5))


def test_the_limit_decides_and_the_headline_states_it(debug):
    small = in_int8(dense())
    s, error = debug(dense(), X, against=small), plain_error(dense(), small, X)
    assert s.compare().ok
    for words in (f"{error:.3g}", "limit of 0.05", "the first model", "given inputs (x [16, 32])"):
        assert words in s.compare().headline
        assert words in s.blame().headline
    assert not s.compare(limit=error / 2).ok
    assert s.blame(limit=error / 2).node.name == "h_node"
    assert not s.compare(atol=1e-4).ok


def test_int8_weights_behind_a_cast_are_held_to_the_limit(debug):
    weight = normal(32, 32, seed=1) / 5
    scale = np.abs(weight).max() / 127
    text = """g (float[16,32] x) => (float[16,32] y) {
        wide = Cast<to = 1>(q) w = Mul(wide, scale) h = MatMul(x, w) y = Tanh(h)
    }"""
    for factor, ok in ((1, True), (2, False)):
        small = parse(text, q=np.round(weight / scale).astype("i1"), scale=factor * scale)
        found = debug(dense(), X, against=small).compare()
        assert found.ok == ok and "limit of 0.05" in found.headline


def test_metrics_equal_their_definitions_and_a_result_of_any_is_saved(debug, tmp_path):
    small = in_int8(dense())
    a, b = (plain_run(model, X)["y"].astype("f8") for model in (dense(), small))
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    s = debug(dense(), X, against=small)
    assert s.compare(metric="cosine").error == pytest.approx(1 - cosines.mean())
    assert s.compare(metric="top1").error == np.mean(a.argmax(-1) != b.argmax(-1))
    own = s.compare(metric=lambda e, a: abs(e["y"] - a["y"]).max(), limit=1e-3)
    assert (own.ok, own.error) == (False, pytest.approx(abs(a - b).max()))
    s.save(tmp_path / "s.gdebug")
    with gdebug.load(tmp_path / "s.gdebug") as loaded:
        assert loaded.compare().to_dict() == own.to_dict()
    for bad in ({"metric": "cosin"}, {"limit": -1}, {"metric": lambda e: 0}):
        with pytest.raises(gdebug.UsageError, match=next(iter(bad))):
            s.compare(**bad)


@pytest.mark.parametrize(("low", "own_error"), [(-3e3, 0), (-1e4, 1)])
def test_the_cause_is_the_value_whose_error_reaches_the_output(debug, low, own_error):
    """At -3e3 the value's own error hides the loss. At -1e4 the masked elements are left out."""
    text = """g (float[8,16] x, float[1,8] mask) => (float[8,8] y) {
        scores = MatMul(x, w) masked = Add(scores, mask) y = Softmax(masked)
    }"""
    model = named(parse(text, w=normal(16, 8, seed=1) / 2))
    feed = {"x": normal(8, 16), "mask": np.array([[0] * 6 + [low] * 2], "f4")}
    small = in_int8(model, feed, ["MatMul", "Add"])
    assert plain_error(model, in_int8(model, feed, ["MatMul"]), feed) < 0.05
    s = debug(model, feed, against=small)
    worst = s.compare().layers[0]
    assert (worst.name, s.blame().node.name, s.blame().value) == (*["masked_node"] * 2, "masked")
    assert worst.added == pytest.approx(own_error, abs=0.01)
    assert worst.effect == pytest.approx(plain_error(model, small, feed), rel=0.1)


@pytest.mark.parametrize("loudest", [3, 300])
@pytest.mark.slow
def test_a_fusion_that_rounds_activations_is_held_to_the_limit(debug, loudest):
    codes = np.random.default_rng(0).integers(-7, 8, (64, 16))
    codes[3] = 0
    text = """g (float[4,64] x) => (float[4,16] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(q, s) y = MatMul(x, w)
    }"""
    model = parse(text, 21, q=codes.astype(ml_dtypes.int4), s=np.full((2, 16), 0.07, "f4"))
    feed = {"x": normal(4, 64)}
    feed["x"][:, 3] = loudest
    error, s = plain_error(model, model, feed, "ORT_ENABLE_ALL"), debug(model, feed)
    assert (error > 0.05) == (loudest == 300)
    assert (s.compare().ok, s.compare().error) == (error < 0.05, pytest.approx(error, 1e-4))
    assert s.blame().passes == ["QDQSelectorActionTransformer"] * int(error > 0.05)
    stepped = s.run("optimized").resume().outputs["y"]
    np.testing.assert_allclose(stepped, plain_run(model, feed, "ORT_ENABLE_ALL")["y"], 1e-5, 1e-5)


def spelled_out_norm(dtype, loudest):
    """A harmless overflow, in a sigmoid, comes first."""
    kind = {"f2": "float16", "f4": "float"}[dtype]
    text = f"""g ({kind}[4,32] x) => ({kind}[4,32] y) {{
        e = Exp(x) more = Add(e, one) gate = Reciprocal(more)
        mean = ReduceMean<axes = [-1]>(x) centred = Sub(x, mean) square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square) padded = Add(variance, eps)
        spread = Sqrt(padded) unit = Div(centred, spread) scaled = Mul(unit, gain)
        shifted = Add(scaled, gain) y = Add(shifted, gate)
    }}"""
    numbers = {"one": 1, "two": 2, "eps": 1e-5, "gain": np.ones(32)}
    feed = {"x": normal(4, 32, dtype=dtype)}
    feed["x"][1, 5] = loudest
    return named(parse(text, 14, **{k: np.array(v, dtype) for k, v in numbers.items()})), feed


@pytest.mark.parametrize("level", ["disable", "all"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_hidden_overflow_of_a_float16_copy_is_red_and_no_pass_is_charged(debug, level):
    model, feed = spelled_out_norm("f4", 800)
    half = in_float16(model)
    real = ReferenceEvaluator(spelled_out_norm("f2", 800)[0]).run(
        None, {"x": feed["x"].astype("f2")}
    )
    expected = plain_run(model, feed)["y"]
    assert plain_error(model, half, feed) < 0.01
    s = debug(model, feed, against=half, level=level)
    comparison, blame = s.compare(), s.blame()
    assert (comparison.ok, comparison.first_bad) == (False, "square")
    assert (blame.node.name, blame.passes, blame.stage) == ("square_node", [], "against")
    assert comparison.judgement.overflow.error == pytest.approx(
        np.linalg.norm(real[0] - expected) / np.linalg.norm(expected), 0.01
    )
    assert all("real float16 device" in result.headline for result in (comparison, blame))
    s.configure(inputs=spelled_out_norm("f4", 20)[1])
    assert (s.compare().ok, s.compare().judgement.warnings) == (True, ())


def test_an_underflow_that_the_cpu_hides_is_red_too(debug):
    text = """g (float[32] x) => (float[32] y) {
        square = Mul(x, x) mean = ReduceMean(square) spread = Sqrt(mean) y = Div(x, spread)
    }"""
    model, feed = named(parse(text)), {"x": normal(32) * 2e-5}
    assert plain_error(model, in_float16(model), feed) < 0.01
    assert not (feed["x"].astype("f2") ** 2).any()
    s = debug(model, feed, against=in_float16(model))
    assert (s.compare().ok, s.blame().stage, s.blame().value) == (False, "against", "square")


def test_an_overflow_of_the_model_itself_is_named_and_charged_to_no_one(debug):
    s = debug(*spelled_out_norm("f2", 800))
    comparison, blame = s.compare(), s.blame()
    assert (comparison.ok, blame.symptom) == (True, "none")
    assert all(row.ok for row in comparison.rows)
    assert all('"square" (Pow) overflows' in result.headline for result in (comparison, blame))


def test_blame_tells_a_second_models_own_error_from_a_passs(debug):
    s = debug(transposed_matvec(), against=transposed_matvec())
    assert s.compare().ok
    s.configure(level="all")
    assert "FusedMatMul" in [node.op for node in s.optimized.nodes]
    assert (s.blame().passes, s.blame().stage) == (["MatmulTransposeFusion"], "onnxruntime")

    s = debug(dense(), X, against=in_int8(dense()), level="all")
    assert "DynamicQuantizeMatMul" in [node.op for node in s.optimized.nodes]
    blame = s.blame(limit=1e-3)
    assert (blame.passes, blame.stage, blame.node.name) == ([], "against", "h_node")
    assert blame.trials <= 3


def test_a_pair_is_lossy_whichever_model_comes_first(debug):
    s = debug(in_int8(dense()), X, against=dense())
    assert (s.compare().ok, s.compare().judgement.limit) == (True, 0.05)
    assert s.blame(limit=1e-3).stage == "against"


@pytest.mark.parametrize("factor", [1, 1.02])
@pytest.mark.parametrize(
    "coarse",
    [
        "q = QuantizeLinear(x, step, zero) low = DequantizeLinear(q, step, zero)",
        "c = Div(x, step) r = Round(c) q = Cast<to = 3>(r) low = DequantizeLinear(q, step)",
        "w = Cast<to = 1>(codes) e = Mul(w, step) low = MatMul(x, e)",
        "h = Cast<to = 10>(x) low = Cast<to = 1>(h)",
    ],
)
def test_an_output_that_no_narrow_type_feeds_does_not_get_the_limit(debug, coarse, factor):
    head = "g (float[4,8] x) => (float[4,8] low, float[4,8] y)"
    given = {"step": np.float32(0.03), "zero": np.int8(0), "codes": 33 * np.eye(8, dtype="i1")}
    first = parse(head + "{ low = Identity(x) y = Mul(x, k) }", k=np.float32(1))
    second = parse(head + f"{{ {coarse} y = Mul(x, k) }}", k=np.float32(factor), **given)
    comparison = debug(first, {"x": normal(4, 8)}, against=second).compare()
    outputs = comparison.judgement.outputs
    assert comparison.first_bad == (None if factor == 1 else "y")
    assert ('rounding for "y"' in comparison.headline) == (factor != 1)
    assert outputs["low"].verdict == "none" and outputs["low"].relative > 1e-4
    assert outputs["y"].verdict == ("none" if factor == 1 else "values")


def test_check_gives_the_same_verdicts(debug):
    model, loud = spelled_out_norm("f4", 800)
    rows = debug(model, loud, against=in_float16(model)).check(
        [loud, spelled_out_norm("f4", 20)[1]]
    )
    assert [row.ok for row in rows.rows] == [False, True]
    assert '"square" (Pow) overflows' in str(rows)


def test_a_float16_model_that_cannot_be_stepped_is_not_called_wrong(debug, monkeypatch):
    def refuse(*_):
        raise gdebug.RunError("no kernel")

    monkeypatch.setattr(OnnxExecutor, "run_node", refuse)
    blame = debug(dense(), X, against=in_float16(dense())).blame()
    assert blame.symptom == "none"
    assert "float16 overflow was not checked" in blame.skipped[0]


@pytest.mark.parametrize(("threshold", "ok"), [(1959, True), (5000, False)])
@pytest.mark.parametrize("metric", [None, "top1", "cosine"])
def test_a_sparse_mask_cannot_vanish_within_the_limit(debug, threshold, ok, metric):
    head = "g (float[2000] x) => (bool[2000] mask) {"
    first = parse(head + "mask = Greater(x, k) }", k=np.float32(1960))
    second = parse(head + "h = Cast<to = 10>(x) mask = Greater(h, k) }", k=np.float16(threshold))
    s = debug(first, np.arange(2000, dtype="f4"), against=second)
    assert s.compare(metric=metric, limit=metric and 0.05).ok == ok


@pytest.mark.parametrize(
    "making", ["s = Shape(y) t = Reshape(x, s)", "m = Transpose(picture) t = Cast<to = 1>(m)"]
)
def test_neither_a_size_nor_a_raw_picture_earns_an_output_the_lossy_limit(debug, making):
    text = f"""g (float[4] x, uint8[4] picture) => (float[4] y, float[4] z) {{
        h = Cast<to = 10>(x) y = Cast<to = 1>(h) {making} z = Mul(t, k)
    }}"""
    first, second = (parse(text, k=np.float32(k)) for k in (1, 1.03))
    s = debug(first, (normal(4), np.arange(4, dtype="u1")), against=second)
    assert s.compare().first_bad == "z"


def test_integers_that_no_narrow_type_feeds_must_be_equal(debug):
    text = """g (float[4] x) => (float[4] y, int64[4096] ids) {
        h = Cast<to = 10>(x) y = Cast<to = 1>(h) ids = Identity(table)
    }"""
    first, second = (parse(text, table=np.arange(4096).clip(least)) for least in (0, 1))
    assert debug(first, normal(4), against=second).compare().first_bad == "ids"
