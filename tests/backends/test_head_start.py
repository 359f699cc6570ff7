"""For a page, ONNX Runtime begins on a large file before the file has been described."""

from collections import Counter

import onnx
import pytest

import gdebug
from gdebug.backends.onnx import head_start
from gdebug.examples import small_cnn
from gdebug.magic import _debug_for_a_page
from gdebug.workers.process import Worker
from tests.models import conv_bn_relu, ops, parse, plain_saved, wiring


@pytest.fixture
def sent(monkeypatch):
    """The methods that were sent to a worker. Every model counts as large."""
    methods, send = [], Worker._send

    def noting(worker, calls):
        methods.extend(method for method, _ in calls)
        send(worker, calls)

    monkeypatch.setattr(Worker, "_send", noting)
    monkeypatch.setattr(head_start, "_LEAST_NODES", 0)
    return methods


def test_the_graph_is_asked_for_once_and_is_the_runtimes_own(sent, tmp_path):
    with _debug_for_a_page({"model": conv_bn_relu()}) as s:
        assert sent == ["about", "list_passes", "optimize"]
        expected = plain_saved(conv_bn_relu(), tmp_path)
        assert Counter(ops(s.optimized)) == Counter(node.op_type for node in expected.graph.node)
        assert sent == ["about", "list_passes", "optimize"]


def test_another_setting_does_not_get_the_graph_that_was_begun(sent):
    with _debug_for_a_page({"model": conv_bn_relu()}) as s:
        s.configure(level="disable")
        assert ops(s.optimized) == ops(s.exported)
        s.configure(level="all")
        assert "BatchNormalization" not in ops(s.optimized)


def test_a_plain_session_begins_nothing(sent):
    with gdebug.debug(conv_bn_relu()):
        assert "optimize" not in sent


@pytest.mark.parametrize(
    "made",
    [
        "big = ConstantOfShape(size)",
        "two = Constant<value_ints = [1000000, 1000000]>() big = ConstantOfShape(two)",
        "twice = Concat<axis = 0>(half, half) big = ConstantOfShape(twice)",
    ],
)
def test_a_value_over_the_limit_is_not_folded(sent, made):
    text = f"g (float x) => (float y) {{ {made} m = ReduceMax<keepdims = 0>(big) y = Add(x, m) }}"
    with _debug_for_a_page({"model": parse(text, size=[10**6] * 2, half=[10**6])}) as s:
        with pytest.raises(gdebug.OptimizerError, match="value_bytes="):
            s.diff()
        assert "optimize" not in sent


def test_the_first_picture_does_not_wait_for_weights(sent, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(conv_bn_relu(), path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").unlink()
    with _debug_for_a_page({"model": path}) as s:
        assert s.exported.nodes and "optimize" not in sent


@pytest.mark.slow
def test_a_small_file_is_begun_on_whole_and_gives_the_same_session(sent, tmp_path):
    model = small_cnn()
    for node in model.graph.node[::2]:
        node.name = ""
    onnx.save(model, path := tmp_path / "model.onnx")
    with _debug_for_a_page({"model": path}) as s, gdebug.debug(model) as other:
        path.unlink()
        assert s.exported.program.file.whole is not None
        assert wiring(s.optimized) == wiring(plain_saved(model, tmp_path))
        assert sent.count("optimize") == 1
        assert s.optimized.to_dict() | {"name": ""} == other.optimized.to_dict() | {"name": ""}
        assert s.compare().ok
        s.save(tmp_path / "s.gdebug")
    gdebug.load(tmp_path / "s.gdebug", model).close()
