"""Models that are valid but unusual. Each is drawn, optimized, stepped and compared."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

import gdebug
from benchmarks.generated import transformer
from gdebug.examples import small_cnn
from tests.models import (
    bound_inputs,
    conv_bn_relu,
    inputs_of,
    loop,
    normal,
    ops,
    parse,
    plain_run,
    plain_saved,
    wiring,
)


def check(session, original, rtol=1e-4, atol=1e-5):
    """Stepping gives what a plain session gives for the original, and every analysis works."""
    expected = plain_run(original, inputs_of(session))
    for graph in ("exported", "optimized"):
        for name, data in session.run(graph).resume().outputs.items():
            np.testing.assert_allclose(data, expected[name], rtol, atol)
    assert session.compare().ok
    assert not session.memory().unknown
    assert json.loads(session.widget.left)["count"] == len(session.exported.nodes)


def perceptron():
    return parse(
        "g (float[n,32] x) => (float[n,32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }",
        w=normal(32, 32),
        v=normal(32, 32, seed=1),
    )


def newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 17, -1):
        try:
            plain_run(parse("g (float x) => (float y) { y = Neg(x) }", opset), {"x": normal()})
        except Exception:
            continue
        return opset
    return 17


@pytest.mark.parametrize("opset", [7, 11, "newest"])
def test_old_and_new_opsets_open(debug, opset):
    model = conv_bn_relu()
    model.opset_import[0].version = newest_opset() if opset == "newest" else opset
    if opset == 7:  # such files list every initializer as an input too
        model.ir_version = 3
        model.graph.input.extend(
            helper.make_tensor_value_info(t.name, t.data_type, t.dims)
            for t in model.graph.initializer
        )
    s = debug(model)
    assert s.exported.inputs == ("x",)
    check(s, model)


def test_an_initializer_that_is_an_input_can_be_overridden(debug):
    model = parse("g (float[2] x, float[2] k) => (float[2] y) { y = Add(x, k) }", k=normal(2))
    s = debug(model, {"x": [1, 2], "k": [10, 20]})
    assert s.run().resume().outputs["y"].tolist() == [11, 22]
    assert s.blame().symptom == "none"
    pair = debug(model, {"x": [1, 2], "k": [10, 20]}, against=model).compare()
    assert pair.ok and not pair.skipped
    s.configure(precision="fp16")
    with pytest.raises(gdebug.UsageError, match='initializer "k" as a weight'):
        s.run().resume()
    model.ir_version = 3
    with pytest.raises(gdebug.InputError, match="before IR version 4"):
        debug(model, {"x": [1, 2], "k": [10, 20]})


def test_a_reproduction_keeps_the_default_that_a_pass_wrongly_folds(debug, tmp_path):
    text = "g (float[4,6] x, int64[2] to) => (int64[2] y) { a = Reshape(x, to) y = Shape(a) }"
    s = debug(parse(text, to=[2, 12]), {"x": normal(4, 6), "to": [8, 3]})
    s.passes.enable("onnxscript")
    assert not s.blame().save_repro(tmp_path / "repro").caveat
    ran = subprocess.run(
        [sys.executable, tmp_path / "repro" / "repro.py"], capture_output=True, check=False
    )
    assert b"The optimized model is wrong" in ran.stdout


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("m.textproto", "textproto"),
        ("m.JSON", "json"),
        ("m.onnxtxt", "onnxtxt"),
        ("text.onnx", "textproto"),
        ("m.txt", "onnxtxt"),
        ("binary.json", "protobuf"),
        ("Mon modèle d'été.ONNX", "protobuf"),
    ],
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_file_is_read_by_its_content(debug, tmp_path, name, form):
    onnx.save(perceptron(), tmp_path / name, form)
    x = normal(3, 32)
    found = debug(tmp_path / name, x).run("exported").resume().outputs["y"]
    np.testing.assert_allclose(found, plain_run(perceptron(), {"x": x})["y"], 1e-4, 1e-3)


def test_many_data_files_linked_as_in_a_hugging_face_cache(debug, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(small_cnn(), snapshot / "model.onnx", save_as_external_data=True, **options)
    for at, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(at))
        file.symlink_to(f"../../../blobs/{at}")
    check(debug(snapshot / "model.onnx"), small_cnn())


def test_a_link_to_a_model_finds_the_data_beside_its_target(debug, tmp_path):
    (tmp_path / "real").mkdir()
    onnx.save(perceptron(), tmp_path / "real" / "m.onnx", save_as_external_data=True)
    (tmp_path / "latest.onnx").symlink_to("real/m.onnx")
    check(debug(tmp_path / "latest.onnx"), perceptron())


def test_a_session_outlives_its_file(debug, tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    s = debug(tmp_path / "m.onnx")
    shutil.rmtree(tmp_path)
    check(s, perceptron())


@pytest.mark.slow
def test_local_functions_and_nested_control_flow(debug):
    model = parse(
        """g (float[2] x) => (float[2] y) { a = local.Outer<k = 2.0>(x) y = local.Inner(a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <k> (p) => (q) { c = Constant<value_float: float = @k>() m = Mul(p, c)
            q = local.Inner(m) }
        <domain: "local", opset_import: ["" : 18]>
        Inner (p) => (q) { s = Sin(p) q = Add(s, p) }"""
    )
    check(debug(model), model)
    check(debug(loop()), loop())


def test_half_precision_and_contributed_ops(debug):
    model = parse(
        """g (float16[n,32] x) => (float16[n,32] y) {
            a = com.microsoft.FusedMatMul<alpha = 0.5>(x, w) y = com.microsoft.Gelu(a)
        }""",
        w=normal(32, 32, dtype=np.float16),
    )
    check(debug(model), model, 1e-2, 1e-2)


@pytest.mark.parametrize("how", ["qdq", "dynamic", "4-bit", "int4"])
def test_quantized_models(debug, tmp_path, how):
    class Samples(CalibrationDataReader):
        left = iter([{"x": normal(8, 32)}])

        def get_next(self):
            return next(self.left, None)

    path, packed = tmp_path / "m.onnx", np.random.default_rng(0).bytes(2048)
    if how == "qdq":
        quantize_static(perceptron(), path, Samples())
    elif how == "dynamic":
        quantize_dynamic(perceptron(), path)
    elif how == "4-bit":
        node = "com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32>(x, w, s)"
        w = np.frombuffer(packed, np.uint8).reshape(64, 2, 16)
        text = f"g (float[n,64] x) => (float[n,64] y) {{ y = {node} }}"
        onnx.save(parse(text, w=w, s=normal(128) / 50), path)
    else:
        text = """g (float[n,64] x) => (float[n,64] y) {
            d = DequantizeLinear<axis = 0, block_size = 32>(w, s) y = MatMul(x, d) }"""
        model = parse(text, 21, s=normal(2, 64) / 50)
        model.graph.initializer.append(
            helper.make_tensor("w", TensorProto.INT4, [64, 64], packed, raw=True)
        )
        onnx.save(model, path)
    check(debug(path), path, 0.05, 0.6 if how == "qdq" else 0.05)


def test_a_classical_pipeline_from_a_map_to_maps(debug):
    def floats():
        return helper.make_tensor_type_proto(TensorProto.FLOAT, [])

    def node(op, inputs, outputs, **settings):
        return helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", **settings)

    classes = {"classlabels_strings": ["no", "yes"]}
    nodes = [
        node("DictVectorizer", ["x"], ["v"], string_vocabulary=["age", "size"]),
        node("LinearClassifier", ["v"], ["label", "p"], coefficients=[1.0, 2, 3, -4],
             intercepts=[0.0, 1], **classes),
        node("ZipMap", ["p"], ["y"], **classes),
    ]  # fmt: skip
    row = helper.make_map_type_proto(TensorProto.STRING, floats())
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.STRING, [1]),
        helper.make_value_info("y", helper.make_sequence_type_proto(row)),
    ]
    graph = helper.make_graph(nodes, "g", [helper.make_value_info("x", row)], outputs)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    s = debug(model)
    inputs = inputs_of(s)
    assert set(inputs["x"]) == {"age", "size"}
    assert s.run().resume().outputs["y"] == plain_run(model, inputs)["y"]
    assert s.compare().ok
    assert s.memory().peak_bytes


def test_a_very_deep_scope_draws(debug):
    model = perceptron()
    model.graph.node[0].name = "/a" * 3000
    assert json.loads(debug(model).widget.left)["count"] == 3


@pytest.mark.parametrize("field", ["opset", "ir_version"])
def test_a_model_from_the_future_shows_and_says_what_it_needs(debug, field):
    model = perceptron()
    if field == "opset":
        model.opset_import[0].version = 99
    else:
        model.ir_version = 99
    s = debug(model)
    assert ops(s.exported) == ["MatMul", "Relu", "MatMul"]
    for call in (s.diff, s.run("exported").resume):
        with pytest.raises(gdebug.GdebugError, match=r"99.*newer than ONNX Runtime"):
            call()


def test_a_type_from_the_future_shows(debug):
    model = perceptron()
    model.graph.input[0].type.tensor_type.elem_type = model.graph.initializer[0].data_type = 99
    s = debug(model)
    assert json.loads(s.widget.left)["count"] == 3
    for call in (s.diff, lambda: s.run("exported").resume()):
        with pytest.raises(gdebug.GdebugError, match="99"):
            call()


def test_a_proto_that_was_loaded_without_its_weights_shows(debug, tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx", save_as_external_data=True)
    s = debug(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    assert ops(s.exported) == ["MatMul", "Relu", "MatMul"]
    for call in (s.diff, lambda: s.run("exported")):
        with pytest.raises(gdebug.ModelError, match="Pass the model's path"):
            call()


def negpos():
    """`NegPos` is an op of onnxruntime-extensions."""
    model = parse(
        """g (float[4] x) => (float[4] y) {
            i = Identity(x) n, p = ai.onnx.contrib.NegPos(i) y = Sub(p, n) }"""
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


@pytest.mark.slow
def test_a_custom_op_runs_once_its_library_is_named(debug):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    x = normal(4)
    options = ort.SessionOptions()
    options.register_custom_ops_library(library)
    (expected,) = ort.InferenceSession(negpos().SerializeToString(), options).run(None, {"x": x})
    s = debug(negpos(), x, custom_ops=library)
    assert ops(s.optimized) == ["NegPos", "Sub"]
    np.testing.assert_array_equal(s.run().resume().outputs["y"], expected)
    assert s.blame().symptom == "none"
    assert {row.name for row in s.profile(repeats=1).ops} == {"NegPos", "Sub"}


def test_a_missing_or_wrong_library_is_named(debug, tmp_path):
    s = debug(negpos())
    for call in (s.diff, s.run("exported").resume):
        with pytest.raises(gdebug.GdebugError, match=r"NegPos.*custom_ops="):
            call()
    with pytest.raises(gdebug.SetupError, match="no custom-op library"):
        debug(negpos(), custom_ops=tmp_path / "ops.so")
    (tmp_path / "ops.so").write_text("not a library")
    with pytest.raises(gdebug.SetupError, match=r"ops\.so does not load"):
        debug(negpos(), custom_ops=[tmp_path / "ops.so"])


@pytest.mark.slow
def test_thousands_of_small_weights_give_the_graph_of_a_plain_session(debug, tmp_path):
    model = transformer(3_000, scopes=True)
    s = debug(model)
    assert len(model.graph.initializer) > 2_000
    assert wiring(s.optimized) == wiring(plain_saved(model, tmp_path))
    expected = plain_run(model, bound_inputs(s))
    for name, data in s.run().resume().outputs.items():
        np.testing.assert_allclose(data, expected[name], 1e-3, 1e-4)


def test_what_runs_in_a_nodes_place_is_timed_with_it(debug):
    session = debug(parse("g (float[4] x) => (float[4] y) { [mish] a = Mish(x) [sin] y = Sin(a) }"))
    samples = session.profile("exported", warmup=0, repeats=1).samples
    assert [(s.node, s.op) for s in samples] == [
        *(("mish", op) for op in ("Softplus", "Tanh", "Mul")),
        ("sin", "Sin"),
    ]


def test_the_code_for_a_blocked_function_call_runs(debug, tmp_path, monkeypatch):
    text = """g (float[2,8] x) => (float[2,8] y) { a = MatMul(x, w) [call] y = local.F(a, w) }
        <domain: "local", opset_import: ["" : 18]> F (p, k) => (q) { q = MatMul(p, k) }"""
    session = debug(parse(text, w=normal(8, 8)), normal(2, 8), precision="int8", block=["call"])
    monkeypatch.chdir(tmp_path)
    code = session.tune([normal(2, 8)], limit=0.5).code
    session.save_model("model.onnx", graph="exported")
    exec(code, {})
    assert (tmp_path / "model.int8.onnx").exists()
