import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from gdebug.examples import small_cnn
from gdebug.tensors.deviation import Tolerance
from gdebug.verdicts.providers.baseline import excuse_outliers
from gdebug.verdicts.scoring import deviations
from tests.models import chain, conv_bn_relu, inputs_of, normal, parse, plain_run, transposed_matvec
from tests.verdicts.copies import named


@pytest.mark.slow
def test_a_correct_optimization_agrees_through_layout_changes(debug, device):
    comparison = debug(small_cnn(), device=device).compare()
    assert (comparison.ok, comparison.first_bad) == (True, None)
    assert {row.status for row in comparison.rows} == {"agrees"}
    assert "block.2.relu" in [row.name for row in comparison.rows]


def test_the_figures_are_those_of_two_plain_sessions(debug):
    s = debug(transposed_matvec())
    comparison, inputs = s.compare(), inputs_of(s)
    right, wrong = (
        plain_run(transposed_matvec(), inputs, level)["y"]
        for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL")
    )
    row = comparison.rows[-1]
    assert [(row.name, row.status) for row in comparison.rows] == [
        ("w", "agrees"),
        ("p", "wrong"),
        ("y", "wrong"),
    ]
    assert (comparison.ok, comparison.first_bad) == (False, "p")
    assert row.absolute == pytest.approx(np.abs(right - wrong).max())
    assert row.relative == pytest.approx(np.linalg.norm(right - wrong) / np.linalg.norm(right))
    assert row.cosine == pytest.approx(
        right @ wrong / np.linalg.norm(right) / np.linalg.norm(wrong), abs=1e-6
    )


def test_tolerances_can_be_overridden_both_ways(debug):
    assert debug(transposed_matvec()).compare(atol=10).ok
    assert not debug(conv_bn_relu()).compare(atol=0, rtol=0).ok


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_default_tolerance_follows_the_magnitude(debug, scale):
    def scaled(by):
        return parse("g (float[64] x) => (float[64] y) { y = Mul(x, k) }", k=np.float32(by))

    assert debug(scaled(scale), against=scaled(scale * (1 + 1e-6))).compare().ok
    assert not debug(scaled(scale), against=scaled(scale * 1.002)).compare().ok


def test_terms_that_cancel_raise_no_alarm(debug):
    model = parse(
        """g (float[1,3,8,8] x) => (float[1,4,6,6] y) {
            c = Conv(x, w) n = Mul(c, k) d = Conv(x, wk) e = Sub(n, d) y = Neg(e)
        }""",
        w=(w := normal(4, 3, 3, 3)),
        k=np.float32(1.7),
        wk=w * np.float32(1.7001),
    )
    s = debug(model)
    assert s.compare().rows[-1].relative > 2e-4
    assert (s.compare().ok, s.blame().symptom) == (True, "none")


def test_random_ops_are_aligned_so_a_fault_behind_them_is_still_found(debug):
    model = transposed_matvec()
    model.graph.node[0].op_type = "RandomNormalLike"
    s = debug(model)
    assert [row.status for row in s.compare().rows] == ["aligned", "wrong", "wrong"]
    assert s.blame().passes == ["MatmulTransposeFusion"]
    s.passes.disable("MatmulTransposeFusion")
    assert (s.compare().ok, s.blame().symptom) == (True, "none")


def test_a_random_op_that_only_one_side_has_is_not_comparable(debug):
    noisy = parse("g (float[8] v0) => (float[8] v1) { r = RandomNormalLike(v0) v1 = Add(r, v0) }")
    comparison = debug(chain(1), against=noisy).compare()
    assert [row.status for row in comparison.rows] == ["not comparable"]
    assert "not comparable" in comparison.headline


@pytest.mark.parametrize("kind", ["QUInt8", "QInt8", "fp16"])
@pytest.mark.slow
def test_quantized_and_half_models_raise_no_alarm(debug, tmp_path, kind):
    class Samples(quantization.CalibrationDataReader):
        batches = iter([{"x": normal(2, 3, 32, 32)}])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "m.onnx"
    onnx.save(convert_float_to_float16(small_cnn()) if kind == "fp16" else small_cnn(), path)
    if kind != "fp16":
        quantization.quantize_static(
            path, path, Samples(), activation_type=quantization.QuantType[kind], reduce_range=True
        )
    s = debug(path)
    assert (s.compare().ok, s.blame().symptom) == (True, "none")
    assert len(s.compare().rows) > 8


@pytest.mark.slow
def test_a_fault_in_a_quantized_model_is_not_taken_for_rounding(debug, plant):
    plant(lambda op, x: op.Sin(x), lambda op, x: op.Cos(x))
    model = parse(
        """g (float[64] x) => (float[64] y) {
            a = Sin(x) q = QuantizeLinear(a, s) d = DequantizeLinear(q, s) y = Exp(d)
        }""",
        s=np.float32(0.01),
    )
    s = debug(model)
    s.passes.enable("onnxscript")
    assert (s.blame().passes, s.blame().value) == (["Planted"], "a")


def anonymous(model):
    """The same model with every name changed."""
    names = {}
    for at, node in enumerate(model.graph.node):
        node.name = f"op{at}"
        for side in (node.input, node.output):
            side[:] = [names.setdefault(name, f"t{len(names)}") for name in side]
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = names[value.name]
    return model


def test_two_exports_match_by_structure_where_all_names_differ(debug):
    other = anonymous(small_cnn())
    other.graph.node[9].op_type = "LeakyRelu"
    s = debug(small_cnn(), against=other)
    assert (s.diff().added, s.diff().removed, s.diff().changed) == (
        ("op9",),
        ("/block.0/Relu",),
        (),
    )
    assert [node.origins for node in s.optimized.nodes] == [
        (node.name,) for node in s.exported.nodes
    ]
    assert s.compare().first_bad == s.blame().value == "block.0.relu"
    assert not list(s.passes)


@pytest.mark.slow
def test_the_layer_that_adds_the_error_ranks_first(debug):
    other = convert_float_to_float16(small_cnn())
    assert debug(small_cnn(), against=other).compare().ok
    weight = next(
        tensor for tensor in other.graph.initializer if tensor.name == "block.2.first.weight"
    )
    weight.CopyFrom(
        onnx.numpy_helper.from_array(
            onnx.numpy_helper.to_array(weight) * np.float16(1.3), weight.name
        )
    )
    first, second = debug(small_cnn(), against=other).compare().layers[:2]
    assert (first.name, first.added) == ("block.2.first", pytest.approx(0.3, abs=0.01))
    assert second.added < 0.01


@pytest.mark.parametrize(
    ("first", "rest", "is_excused"), [(4e-4, 0, True), (4e-3, 0, False), (4e-4, 5e-5, False)]
)
def test_a_providers_outlier_is_rounding_only_if_it_and_the_rest_are_near(first, rest, is_excused):
    expected = {"y": np.ones(100_000)}
    actual = {"y": expected["y"] + np.r_[first, np.full(99_999, rest)]}
    allowed = {"y": Tolerance(rtol=1e-4, of_range=1e-4)}
    found = deviations(expected, actual, allowed)
    assert found["y"].wrong == 1
    said = excuse_outliers(expected, actual, found, allowed)
    assert (found["y"].verdict == "none", "1 element" in said) == (is_excused, is_excused)


def test_the_layer_that_first_gives_a_nan_leads_the_list(debug):
    head = "g (float[8] x) => (float[8] y) { h = Mul(x, k) "
    first = named(parse(head + "y = Abs(h) }", k=np.float32(1)))
    second = named(parse(head + "y = Sqrt(h) }", k=np.float32(1 + 1e-6)))
    x = np.array([1] * 7 + [-1], np.float32)
    comparison = debug(first, x, against=second).compare()
    assert (comparison.layers[0].name, comparison.layers[0].added) == ("y_node", np.inf)
