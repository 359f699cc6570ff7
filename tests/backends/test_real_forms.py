"""Valid forms of ONNX that converters write, and that are easy to misread."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import gdebug
from benchmarks import conformance
from gdebug.examples import small_cnn
from tests.backends.test_odd_models import check, perceptron
from tests.models import LOOP_INPUTS, loop, normal, parse, plain_run


@pytest.mark.parametrize("imports", [[("ai.onnx", 13)], [("", 11), ("ai.onnx", 13)]])
def test_ai_onnx_is_the_default_domain(debug, imports):
    model = parse(
        "g (float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b) "
        "{ a = Softmax<axis = 1>(x) b = ai.onnx.Softmax(x) }"
    )
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in imports)
    check(debug(model), model)


@pytest.mark.parametrize("places", [[0, 7, 14], [[0, 0], [1, 3], [3, 2]]])
def test_a_sparse_constant_is_stepped(debug, places):
    model = parse("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }")
    parts = map(numpy_helper.from_array, (normal(3), np.array(places)))
    sparse = helper.make_sparse_tensor(*parts, [4, 4])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    check(debug(model), model)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(0, 10**9, 1), (1, 10**9, 2), (0, 512, 1), (2, 512, 3), (0, 3, 1), (9, 20, 1)],
)
def test_a_slice_ends_where_its_axis_does(debug, start, end, step):
    model = parse(
        "g (float[n,4] x) => (float[?,4] y) { a = Slice(x, start, end, axis, step) y = Exp(a) }",
        start=[start],
        end=[end],
        axis=[0],
        step=[step],
    )
    s = debug(model, normal(5, 4))
    assert s.exported.values["y"].sizes == normal(5, 4)[start:end:step].shape
    if end > 100:
        forecast = s.memory("exported", dims={"n": 50})
        assert forecast.peak_bytes == 2 * normal(50, 4)[start:end:step].nbytes


@pytest.mark.parametrize(
    ("build", "inputs"), [(perceptron, None), (small_cnn, None), (loop, LOOP_INPUTS)]
)
def test_an_ort_file_opens(debug, tmp_path, build, inputs):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    ort.InferenceSession(build().SerializeToString(), options)
    data = (tmp_path / "m.ort").read_bytes()
    (tmp_path / "renamed").write_bytes(data)
    check(debug(tmp_path / "renamed", inputs), build())
    if build is loop:
        (tmp_path / "m.ort").write_bytes(data[:100])
        with pytest.raises(gdebug.ModelError, match=r"cannot read the \.ort file"):
            debug(tmp_path / "m.ort")


def test_an_opset_that_is_too_old_gets_its_remedy(debug):
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, x) }", opset=6)
    s = debug(model)
    assert "version_converter" in str(s.blame())
    with pytest.raises(gdebug.RunError, match="opset 6"):
        s.run("exported").resume()


def test_a_constant_in_a_nested_body_is_stepped_over_and_saved(debug, tmp_path):
    model = parse(
        """g (bool c, float[2] x) => (float[2] y) { y = If<
            then_branch = a () => (float[2] p) { p = If<
                then_branch = b () => (float[2] q) {
                    k = Constant<value = float {3}>() q = Mul(x, k) },
                else_branch = c () => (float[2] r) { r = Abs(x) }>(c) },
            else_branch = d () => (float[2] s) { s = Neg(x) }>(c) }"""
    )
    inputs = {"c": np.array(True), "x": normal(2)}
    s = debug(model, inputs)
    check(s, model)
    s.save_model(tmp_path / "m.onnx")
    np.testing.assert_array_equal(plain_run(tmp_path / "m.onnx", inputs)["y"], normal(2) * 3)


@pytest.mark.slow
def test_published_cases_with_nested_bodies_are_stepped_both_ways():
    names = {"test_linear_attention_linear_expanded", "test_loop16_seq_none"}
    cases = [case for case in conformance.node_cases() if case.name in names]
    assert [conformance.stepping_faults(case) for case in cases] == [{}, {}]


def test_text_that_is_not_utf8_is_escaped(debug, tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { [NAME] MID = Neg(x) y = Abs(MID) }")
    data = model.SerializeToString().replace(b"NAME", b"caf\xe9").replace(b"MID", b"\xff\xfe!")
    (tmp_path / "m.onnx").write_bytes(data)
    s = debug(tmp_path / "m.onnx")
    assert s.exported.nodes[0].name == r"caf\xe9"
    check(s, model)


def test_a_stated_length_must_be_that_of_the_shape(debug, tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx", save_as_external_data=True)
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    (length,) = (e for e in model.graph.initializer[0].external_data if e.key == "length")
    length.value = "4092"
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(gdebug.ModelError, match=r'"w" has a length of 4092 .* needs 4096'):
        debug(tmp_path / "m.onnx")
    length.value = "0"
    onnx.save(model, tmp_path / "m.onnx")
    check(debug(tmp_path / "m.onnx"), perceptron())


def test_a_rule_of_two_levels_is_listed_when_the_second_applies_it(debug):
    s = debug(
        parse(
            "g (float[3,2] x, float[3,4] w) => (float[2,4] y) { t = Transpose(x) y = Gemm(t, w) }"
        )
    )
    s.passes.disable("Level1_RuleBasedTransformer")
    assert [p.name for p in s.passes if p.fired and p.inside] == ["GemmTransposeFusion"]
    assert s.optimized.nodes[0].created_by == "GemmTransposeFusion"
