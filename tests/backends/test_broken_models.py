"""Files that are not what they should be, and models that are past the limits."""

import contextlib
import gzip
import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import gdebug
from gdebug.backends.onnx.model import protobuf_scan
from gdebug.graph.outline import outline
from gdebug.ui.documents.graph import graph_document
from tests.models import chain, conv_bn_relu, loop, normal, ops, parse

WEIGHTED = "g (float[1,32] x) => (float[1,32] y) { a = MatMul(x, w) y = Add(a, b) }"


def weighted():
    return parse(WEIGHTED, w=normal(32, 32), b=normal(32))


def serialized(text):
    return parse(f"g (float x) => (float y) {text}").SerializeToString()


def changed(change):
    model = weighted()
    change(model)
    return model.SerializeToString()


def nested(depth):
    model = parse("g (bool c) => (bool y) { }")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for key in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
            graph.name = key
            graph.output.append(helper.make_tensor_value_info(f"{key}{level}", 9, []))
            if key == "else_branch" or level == depth - 1:
                graph.node.add(op_type="Not", input=["c"], output=[f"{key}{level}"])
    return model


def functions(*bodies):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    text = "".join(f"{header} F{at} (p) => (q) {{ {body} }}" for at, body in enumerate(bodies))
    return parse("g (float x) => (float y) { y = local.F0(x) }" + text)


FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0",
    "web page": b"\xef\xbb\xbf<?xml version='1.0'?><Error>",
    "is a pickle": pickle.dumps({"weight": [1.0]}),
    "safetensors": (24).to_bytes(8, "little") + b'{"w":{"dtype":"F32"}}   ',
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "archive": gzip.compress(b"model"),
    "only zeros": bytes(4096),
    'text, not an ONNX model. It begins "Entry not found"': b"Entry not found",
    "in the json form": b'{"error": "Invalid username or password."}',
    "cut short: it has 3,000 of": weighted().SerializeToString()[:3000],
    "names no opset": changed(lambda m: m.ClearField("opset_import")),
    "not an ONNX model": numpy_helper.from_array(normal(3)).SerializeToString(),
    '"w" holds 4,096 bytes': changed(lambda m: m.graph.initializer[0].dims.append(2)),
    r"shape \[32, -1\]": changed(lambda m: m.graph.initializer[1].dims.append(-1)),
    '"p" and "q" both make "y"': serialized("{ [p] y = Neg(x) [q] y = Abs(x) }"),
    "cycle: F0 → F1 → F0": functions("q = local.F1(p)", "q = local.F0(p)").SerializeToString(),
    "deeper than protobuf": nested(40).SerializeToString(),
    "nests its graphs": b"<ir_version: 8> g () => () {" + b"y = If<b = g () => () {" * 50_000,
}


@pytest.mark.parametrize("message", FILES)
def test_the_error_says_what_the_file_is(tmp_path, message):
    (tmp_path / "m.onnx").write_bytes(FILES[message])
    with pytest.raises(gdebug.ModelError, match=message):
        gdebug.debug(tmp_path / "m.onnx")


def test_a_path_that_is_no_file_says_what_it_is(tmp_path):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "link").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "": r"folder.*holds model\.onnx",
        "link": "link to gone",
        "pipe": "not a regular file",
        "modle.onnx": r"Did you mean model\.onnx",
        "a\0b": "Cannot read|no file",
        "a" * 5000: "Cannot read",
    }.items():
        with pytest.raises(gdebug.ModelError, match=message):
            gdebug.debug(tmp_path / name)


def pointing_at(location):
    tensor = TensorProto(name="w", data_type=1, dims=[32, 32], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


@pytest.mark.parametrize("how", ["absolute", "link", "constant", "sparse", "through a blob"])
def test_no_tensor_reaches_outside_the_folder(tmp_path, how):
    (tmp_path / "in").mkdir()
    (tmp_path / "private").write_bytes(bytes(4096))
    (tmp_path / "in" / "link").symlink_to("../private")
    model, path = parse(WEIGHTED, b=normal(32)), tmp_path / "in" / "m.onnx"
    tensor = pointing_at({"absolute": f"{tmp_path}/private", "link": "link"}.get(how, "../private"))
    if how == "constant":
        model.graph.node.append(helper.make_node("Constant", [], ["w"], value=tensor))
    elif how == "sparse":
        model.graph.sparse_initializer.add(values=tensor, dims=[32, 32])
    else:
        model.graph.initializer.append(tensor)
    if how == "through a blob":
        path.symlink_to("../blob")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(gdebug.ModelError, match="outside the model's folder"):
        gdebug.debug(path)


@pytest.mark.slow
def test_weights_that_are_a_pointer_are_named_and_can_be_fetched_later(debug, tmp_path):
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    model = parse(WEIGHTED, b=normal(32), w=normal(32, 32))
    onnx.save(model, tmp_path / "m.onnx", **options)
    real = (tmp_path / "w.bin").read_bytes()
    (tmp_path / "w.bin").write_bytes(FILES["Git LFS pointer"] + b"0" * 100)
    s = debug(tmp_path / "m.onnx", np.zeros((1, 32)))
    assert ops(s.exported) == ["MatMul", "Add"]
    with pytest.raises(gdebug.ModelError, match=r"w\.bin is a Git LFS pointer"):
        s.diff()
    (tmp_path / "w.bin").write_bytes(real)
    np.testing.assert_array_equal(s.run().resume().outputs["y"][0], normal(32))


@given(st.lists(st.sampled_from([0, 3, 255, 256, 5000]), max_size=4), st.booleans())
def test_weights_are_found_where_protobuf_finds_them(sizes, has_graph_twice):
    model = parse(WEIGHTED, **{f"w{at}": normal(size) for at, size in enumerate(sizes)})
    data = model.SerializeToString() * (1 + has_graph_twice)
    light, places = protobuf_scan.split(data, gdebug.Limits())
    found = onnx.load_from_string(light)
    assert len(places) == sum(size >= 256 for size in sizes) * (1 + has_graph_twice)
    for at, place in places.items():
        found.graph.initializer[at].raw_data = data[place.start : place.stop]
    assert found == onnx.load_from_string(data)


@settings(max_examples=80)
@given(
    st.sampled_from([loop().SerializeToString(), conv_bn_relu().SerializeToString()]),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=2),
)
@pytest.mark.slow
def test_a_damaged_file_draws_or_gets_a_clear_error(tmp_path_factory, data, damage):
    data, path = bytearray(data), tmp_path_factory.getbasetemp() / "damaged.onnx"
    for at, byte in damage:
        data[at % len(data)] = byte
    path.write_bytes(data)
    with contextlib.suppress(gdebug.ModelError, gdebug.InputError), gdebug.debug(path) as s:
        assert graph_document("exported", s.exported, outline(s.exported))["count"] == len(
            s.exported.nodes
        )


def test_limits_refuse_and_can_be_raised(debug, tmp_path):
    onnx.save(chain(10, width=1000), tmp_path / "m.onnx")
    for model, name, needed in (
        (tmp_path / "m.onnx", "nodes", 10),
        (loop(), "nodes", 9),
        (nested(3), "depth", 3),
        (functions("q = local.F1(p)", "q = Neg(p)"), "depth", 2),
        (chain(1, width=1000), "input_bytes", 4000),
    ):
        with pytest.raises(gdebug.GdebugError, match=rf"limit of.*Limits\({name}="):
            debug(model, limits={name: needed - 1})
        assert debug(model, limits=gdebug.Limits(**{name: needed})).exported.nodes
    for wrong in ({"node": 1}, {"nodes": -1}, {"depth": 1.5}, 3):
        with pytest.raises(gdebug.UsageError, match="limit"):
            debug(loop(), limits=wrong)


def test_the_deepest_model_that_is_allowed_runs(debug, tmp_path):
    onnx.save(nested(gdebug.Limits().depth), tmp_path / "m.onnx")
    s = debug(tmp_path / "m.onnx", True)
    assert not s.run("exported").resume().outputs["y"]


@pytest.mark.parametrize("model", ["calls", "input", "inputs"])
def test_a_small_file_that_stands_for_a_huge_model_costs_no_memory(model):
    doubling = (f"h = local.F{at + 1}(p) q = local.F{at + 1}(h)" for at in range(28))
    many = ", ".join(f"float[1000000000] x{at}" for at in range(9))
    model = {
        "calls": functions(*doubling, "q = Neg(p)"),
        "input": chain(1, width=10**15),
        "inputs": parse(f"g ({many}) => (float[?] y) {{ y = Neg(x0) }}"),
    }[model]
    gdebug.debug(chain(1)).close()  # imports are not counted
    tracemalloc.start()
    with pytest.raises(gdebug.GdebugError, match="limit of"):
        gdebug.debug(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
