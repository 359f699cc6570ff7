import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxscript.optimizer
import pytest

import gdebug
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.cache import Cache
from gdebug.examples import small_cnn
from tests.models import conv_bn_relu, inputs_of, normal, ops, parse, plain_run, plain_saved, wiring

LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}


def test_disabling_conv_bn_fusion_keeps_batch_norm(debug):
    s = debug(conv_bn_relu())
    s.configure(level="basic")
    assert ops(s.optimized) == ["Conv", "Relu"]
    s.passes.disable("ConvBNFusion")
    assert ops(s.optimized) == ["Conv", "BatchNormalization", "Relu"]
    assert not s.passes["ConvBNFusion"].enabled
    s.passes.reset()
    assert ops(s.optimized) == ["Conv", "Relu"]


@pytest.mark.parametrize("heavy", [False, True], ids=["saved", "compiled"])
@pytest.mark.slow
def test_every_setting_equals_what_a_plain_session_saves(debug, tmp_path, monkeypatch, heavy):
    if heavy:
        monkeypatch.setattr("gdebug.backends.onnx.ort.running._HEAVY_BYTES", 0)
    model, chance = small_cnn(), random.Random(0)
    s = debug(model)
    fired = [p.name for p in s.passes if p.fired and not p.required]
    for level in [*LEVELS, *["all"] * 6]:
        off = chance.sample(fired, chance.randint(0, 3))
        s.passes.reset()
        s.passes.disable(*off)
        s.configure(level=level)
        assert wiring(s.optimized) == wiring(plain_saved(model, tmp_path, LEVELS[level], off))


@pytest.mark.parametrize("heavy", [False, True], ids=["saved", "compiled"])
@pytest.mark.slow
def test_the_saved_model_stands_alone_and_gives_the_same_outputs(
    debug, tmp_path, monkeypatch, heavy
):
    if heavy:
        monkeypatch.setattr("gdebug.backends.onnx.ort.running._HEAVY_BYTES", 0)
    s = debug(small_cnn())
    s.save_model(tmp_path / "out.onnx")
    inputs, graph = inputs_of(s), s.optimized
    s.close()
    assert wiring(onnx.load(tmp_path / "out.onnx")) == wiring(graph)
    np.testing.assert_allclose(
        plain_run(tmp_path / "out.onnx", inputs)["head.add"],
        plain_run(small_cnn(), inputs)["head.add"],
        1e-4,
    )


@pytest.mark.slow
def test_a_model_above_the_single_file_limit_is_saved_with_its_weights_beside_it(
    debug, tmp_path, monkeypatch
):
    monkeypatch.setattr("gdebug.backends.onnx.model.save._LARGEST_SINGLE_FILE", 100)
    s = debug(small_cnn())
    s.save_model(tmp_path / "big.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.onnx", "big.onnx.data"]
    found = plain_run(tmp_path / "big.onnx", inputs_of(s))["head.add"]
    np.testing.assert_allclose(found, plain_run(small_cnn(), inputs_of(s))["head.add"], 1e-4)


def test_saving_never_overwrites_the_model_being_debugged(debug, tmp_path):
    onnx.save(conv_bn_relu(), path := tmp_path / "m.onnx")
    with pytest.raises(gdebug.UsageError, match="being debugged"):
        debug(path).save_model(path)
    with pytest.raises(gdebug.StorageError, match="nowhere"):
        debug(path).save_model(tmp_path / "nowhere" / "out.onnx")
    assert onnx.load(path) == conv_bn_relu()


def test_the_onnxscript_stage_equals_onnxscripts_own_optimizer(debug, tmp_path):
    s = debug(small_cnn())
    assert not any(p.enabled for p in s.passes if p.stage == "onnxscript")
    s.passes.enable("onnxscript")
    assert wiring(s.optimized) == wiring(
        plain_saved(onnxscript.optimizer.optimize(small_cnn()), tmp_path)
    )
    assert s.passes["FuseBatchNormIntoConv"].effect.removed == {"BatchNormalization": 9}


def test_a_rule_with_no_name_covers_its_commuted_copy(debug):
    s = debug(
        parse(
            "g (float[2] x) => (float[2] y) { a = Add(z, x) b = Add(a, z) y = Sin(b) }",
            z=np.float32(0),
        )
    )
    s.passes.enable("onnxscript")
    s.passes.disable("onnxruntime")
    assert ops(s.optimized) == ["Sin"]
    assert s.passes["add_0_rule"].fired
    s.passes.disable("add_0_rule")
    assert ops(s.optimized) == ["Add", "Add", "Sin"]


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("EliminateIdentity", "b = Identity(a)"),
        ("EliminateDropout", "b = Dropout(a)"),
        ("CastElimination", "b = Cast<to = 1>(a)"),
        ("NoopElimination", "b = Mul(a, one)"),
        ("DivMulFusion", "r = Div(one, a) b = Mul(r, x)"),
        ("FuseReluClip", "r = Relu(a) b = Clip(r, , one)"),
        ("NotWhereFusion", "m = Less(a, one) n = Not(m) b = Where(n, a, x)"),
    ],
)
@pytest.mark.slow
def test_a_hidden_rule_shows_that_it_fired(debug, rule, body):
    s = debug(
        parse(
            f"g (float[2] x) => (float[2] y) {{ a = Sin(x) {body} y = Cos(b) }}", one=np.float32(1)
        )
    )
    assert [p.name for p in s.passes if p.inside and p.fired] == [rule]
    assert s.passes[rule].effect.nodes == -1


def test_an_unknown_name_suggests_near_ones_and_changes_nothing(debug):
    s = debug(conv_bn_relu())
    with pytest.raises(gdebug.UsageError, match="Did you mean Pad_Fusion"):
        s.passes.disable("ConvBNFusion", "PadFusion")
    assert s.passes["ConvBNFusion"].enabled


def test_a_pass_that_runs_regardless_says_so(debug):
    with pytest.warns(UserWarning, match="runs CastFloat16Transformer even"):
        debug(conv_bn_relu()).passes.disable("CastFloat16Transformer")


def test_every_pass_has_a_name_and_a_description_of_its_own(debug):
    passes = list(debug(conv_bn_relu()).passes)
    assert len({p.name for p in passes}) == len(passes) > 100
    assert not [p.name for p in passes if p.description.startswith(("A graph", "A rewrite"))]


def test_a_refused_setting_changes_no_setting(debug):
    s = debug(small_cnn())
    before = s.settings
    for change, message in [
        ({"order": "memory_efficient"}, "not in this ONNX Runtime build"),
        ({"order": "priorty"}, "Did you mean priority"),
        ({"device": "tpu"}, 'no device "tpu"'),
        ({"dims": {"bach": 2}}, "Did you mean batch"),
        ({"dims": {"batch": -1}}, "whole number"),
        ({"cast_level": 2}, "train=True"),
    ]:
        with pytest.raises(gdebug.GdebugError, match=message):
            s.configure(level="basic", **change)
    assert s.settings == before


def test_the_priority_order_is_the_one_that_really_runs(debug, tmp_path):
    from tests.models import plain_events

    model = parse(
        """g (float[4] x) => (float[4] y) {
            [a1] a = Sin(x) [b1] b = Cos(x) [a2] c = Neg(a) [b2] d = Abs(b) [sum] y = Add(c, d)
        }"""
    )
    s, orders = debug(model), []
    for order, theirs in (("default", "DEFAULT"), ("priority", "PRIORITY_BASED")):
        s.configure(order=order)
        orders.append([node.name for node in s.optimized.nodes])
        events = plain_events(model, {"x": normal(4)}, tmp_path, theirs)
        assert orders[-1] == [event["name"].removesuffix("_kernel_time") for event in events]
    assert orders[0] != orders[1]


def test_optimization_is_lazy_cached_and_done_once_for_many_threads(debug, monkeypatch):
    calls, optimize = [], OnnxBackend.optimize
    monkeypatch.setattr(OnnxBackend, "optimize", lambda *a: calls.append(a) or optimize(*a))
    s = debug(conv_bn_relu())
    assert len(s.exported.nodes) == 3
    assert not calls
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(lambda _: s.optimized, range(8)))
    s.passes.disable("ConvBNFusion")
    assert s.optimized is not first
    s.passes.enable("ConvBNFusion")
    assert s.optimized is first
    assert len(calls) == 2
    s.clear_cache()
    assert s.optimized is not first


def test_the_cache_drops_what_was_used_least_recently():
    cache = Cache(2)
    for key in "abac":
        cache.get(key, key.upper)
    assert [cache.peek(key) for key in "abc"] == ["A", None, "C"]


@pytest.mark.slow
def test_every_result_has_a_text_a_notebook_and_a_json_form(debug):
    s = debug(conv_bn_relu())
    run = s.run().step()
    results = s.exported, s.diff(), s.passes, run, run.summary("x"), s.profile(repeats=1)
    for result in (*results, s.compare(), s.blame(), s.memory()):
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
        assert str(result).splitlines()[0] == result.table().title
        assert result._repr_html_().startswith("<div><strong>")


@pytest.mark.slow
def test_nodes_that_the_runtime_numbers_at_random_disturb_nothing(debug):
    convs = " ".join(f"c{i} = Conv(a, w{i}) y{i} = Sin(c{i})" for i in range(6))
    model = parse(
        f"""g (float[1,3,8,8] x) => (float[1,16,6,6] y) {{
            n = Neg(x) a = Identity(n) {convs} y = Sum(y0, y1, y2, y3, y4, y5)
        }}""",
        **{f"w{i}": normal(16, 3, 3, 3, seed=i) for i in range(6)},
    )
    s = debug(model)
    expected = plain_run(model, inputs_of(s))["y"]
    for _ in range(4):
        s.clear_cache()
        np.testing.assert_allclose(s.run().resume().outputs["y"], expected, 1e-4, 1e-4)
        assert [p.name for p in s.passes if p.inside and p.fired] == ["EliminateIdentity"]
