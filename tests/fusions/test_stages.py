import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import gdebug
from gdebug.session import engine_of
from tests.fusions.blocks import GUARD, INPUTS, attention_block, run_alone
from tests.fusions.test_tools import TOOL
from tests.models import normal, ops, parse, plain_run, wiring

STAGES = {"ort_fusions": "fuse_attention", "transformers": "FusionAttention"}
_TOOL = """from onnxruntime.transformers.optimizer import optimize_model
model = optimize_model(model, "bert", opt_level=0).model"""


@pytest.fixture(scope="module")
def opened():
    with gdebug.debug(attention_block(), INPUTS) as session:
        yield session


@pytest.fixture
def s(opened):
    opened.passes.reset()
    return opened


def test_both_are_off_until_they_are_enabled(s):
    assert list(s.graphs) == ["exported", "onnxruntime", "optimized"]
    assert not any(s.passes[stage].enabled for stage in STAGES)
    assert len({p.name for p in s.passes}) == len(s.passes)


@pytest.mark.slow
def test_a_stage_that_is_off_imports_nothing_and_one_that_is_on_leaves_the_kernel_clean(tmp_path):
    onnx.save(attention_block(), tmp_path / "m.onnx")
    code = """import sys, gdebug
s = gdebug.debug("m.onnx")
print(s.passes, s.optimized)
tools = ("ort_fusions", "ort_run", "transformer_", "fusion_base", "onnxruntime")
assert not [name for name in sys.modules if any(tool in name for tool in tools)]
s.passes.enable("transformers")
assert s.passes["FusionAttention"].fired
assert not {"onnxruntime", "fusion_base"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize("extra", [None, GUARD])
@pytest.mark.slow
def test_ort_fusions_equals_onnxscripts_own(debug, extra):
    s = debug(attention_block(extra), INPUTS)
    s.passes.enable("ort_fusions")
    own, counts = optimize_for_ort(ir.from_proto(attention_block(extra)))
    assert wiring(s.graphs["ort_fusions"]) == wiring(ir.to_proto(own))
    assert counts["attention"] == 1
    fired = [p.name for p in s.passes if p.name.startswith("fuse_") and p.fired]
    assert len(fired) == sum(map(bool, counts.values()))


@pytest.mark.slow
def test_transformers_equals_onnx_runtimes_own(s, tmp_path):
    s.passes.enable("transformers")
    assert ops(s.graphs["transformers"]) == run_alone(_TOOL, tmp_path, attention_block())


@pytest.mark.parametrize(("stage", "fusion"), STAGES.items())
@pytest.mark.slow
def test_the_fused_model_is_traced_checked_saved_and_switched(s, tmp_path, stage, fusion):
    s.passes.enable(stage)
    assert list(s.graphs) == ["exported", stage, "onnxruntime", "optimized"]
    [node] = [node for node in s.optimized.nodes if node.op == "Attention"]
    assert {"q_matmul", "k_matmul", "v_matmul", "softmax", "mix"} <= set(node.origins)
    assert "o_matmul" not in node.origins and node.created_by == fusion
    assert s.passes[fusion].effect.added["Attention"] == 1
    assert s.passes[stage].effect.removed["Softmax"] == 1
    assert any(fusion in rewrite.passes for rewrite in s.diff().rewrites)
    assert s.compare().ok and s.check([INPUTS, {"x": normal(2, 5, 16)}]).ok
    s.save_model(tmp_path / "fused.onnx", graph=stage)
    [expected] = ReferenceEvaluator(attention_block()).run(None, INPUTS)
    np.testing.assert_allclose(plain_run(tmp_path / "fused.onnx", INPUTS)["y"], expected, atol=1e-4)
    s.passes.disable(fusion)
    assert "Attention" not in ops(s.optimized) and s.compare().ok


@pytest.mark.slow
def test_a_saved_session_keeps_the_stage_its_settings_and_its_near_misses(debug, tmp_path):
    s = debug(attention_block(GUARD), INPUTS, num_heads=4, hidden_size=16)
    s.passes.enable("transformers")
    s.save(tmp_path / "s.gdebug")
    for model in (None, attention_block(GUARD)):
        with gdebug.load(tmp_path / "s.gdebug", model) as again:
            assert wiring(again.graphs["transformers"]) == wiring(s.graphs["transformers"])
            assert again.passes["FusionAttention"].why_not[0].node == "guard"
            assert again.settings["num_heads"] == 4


@pytest.mark.slow
def test_the_transformer_optimizer_is_that_of_the_sessions_build(debug, old_runtime, monkeypatch):
    monkeypatch.syspath_prepend(TOOL)  # as after importing the installed one
    s = debug(attention_block(GUARD), INPUTS, runtime=old_runtime)
    s.passes.enable("transformers")
    assert s.passes["FusionAttention"].why_not[0].node == "guard" and s.check().ok
    assert "does not try it" in str(s.passes["FusionConstantFold"].why_not)  # it came later


@pytest.mark.slow
def test_heads_that_a_reshape_leaves_open_are_read_off_the_shapes(debug, tmp_path):
    model = attention_block()
    [heads] = [tensor for tensor in model.graph.initializer if tensor.name == "heads"]
    heads.CopyFrom(onnx.numpy_helper.from_array(np.array([2, 5, -1, 4]), "heads"))
    assert "Attention" not in run_alone(_TOOL, tmp_path, model)
    s = debug(model, INPUTS)
    s.passes.enable("transformers")
    assert "Attention" in ops(s.optimized) and s.check().ok


def almost_gelu():
    """The transformer optimizer takes any constant near 1.4142 for the root of two."""
    return parse(
        """g (float[64] x) => (float[64] y) {
            [warm] f = Sin(x)
            [div] d = Div(f, root)
            [erf] e = Erf(d)
            [plus_one] e1 = Add(e, one)
            [times] g = Mul(f, e1)
            [halve] h = Mul(g, half)
            [exact] same = Gelu(f)
            [end] y = Sub(h, same)
        }""",
        opset=20,
        root=np.float32(1.4151),
        one=np.float32(1),
        half=np.float32(0.5),
    )


def transposed_product():
    """FusedMatMul ignores its transA if the other factor is a vector."""
    return parse(
        """g (float[5,5] a, float[5] v) => (float[5] y) {
            [warm] w = Tanh(a)
            [flip] t = Transpose<perm = [1, 0]>(w)
            [product] p = MatMul(t, v)
            [end] y = Sin(p)
        }"""
    )


@pytest.mark.parametrize(
    ("stage", "model", "guilty", "fused"),
    [
        ("transformers", almost_gelu, "FusionGelu", "Erf"),
        ("ort_fusions", transposed_product, "fused_matmul", "MatMul"),
    ],
)
@pytest.mark.slow
def test_a_wrong_fusion_is_blamed_avoided_and_reproduced(
    debug, tmp_path, stage, model, guilty, fused
):
    s = debug(model(), level="disable")
    assert s.blame().symptom == "none"
    s.passes.enable(stage)
    assert not s.check().ok
    blame = s.blame()
    assert (blame.stage, blame.passes) == (stage, [guilty])
    assert fused not in ops(s.optimized) and fused in run_alone(blame.workaround, tmp_path, model())
    script = blame.save_repro(tmp_path / "repro").folder / "repro.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "The optimized model is wrong" in done.stdout and "gdebug" not in script.read_text()


@pytest.mark.slow
def test_code_without_a_fusion_gives_the_ops_of_its_switch(s, tmp_path):
    from gdebug.backends.onnx.stages.script_passes import code_to_fuse

    s.passes.enable("ort_fusions")
    off = [p.name for p in s.passes if p.stage == "ort_fusions" and p.name != "fuse_sdpa"]
    s.passes.disable(*off)
    alone = run_alone("\n".join(code_to_fuse(off)), tmp_path, attention_block())
    assert Counter(alone) == Counter(ops(s.graphs["ort_fusions"]))
    assert "MultiHeadAttention" in alone and s.compare().ok


@pytest.mark.slow
def test_a_fusion_that_gives_up_halfway_did_not_fire_and_a_lost_input_is_told(debug):
    model = attention_block(masked=True)
    sizes = {"a": 2, "b": 5, "c": -1, "d": 4}  # as an export leaves them, before they are folded
    model.graph.initializer.remove(next(t for t in model.graph.initializer if t.name == "heads"))
    model.graph.initializer.extend(from_array(np.array([n]), f"n{it}") for it, n in sizes.items())
    model.graph.node.insert(0, make_node("Concat", [f"n{it}" for it in sizes], ["heads"], axis=0))
    s = debug(model, INPUTS | {"mask": np.ones((2, 5), np.int64)})
    s.passes.enable("transformers")
    assert s.passes["FusionAttention"].fired and "removed the input" not in str(s.compare())
    s.configure(num_heads=2, hidden_size=16)
    assert not s.passes["FusionAttention"].fired
    assert "but the shapes show 4 and 16" in s.passes["FusionAttention"].why_not[0].reason
    s.configure(num_heads=0, hidden_size=0, model_type="vit")
    assert s.graphs["transformers"].inputs == ("x",)
    assert 'removed the input "mask"' in str(s.compare())


def test_settings_that_make_no_sense_are_refused(debug):
    s = debug(attention_block(), INPUTS)
    with pytest.raises(gdebug.UsageError, match="model_type is one of bert"):
        s.configure(model_type="llama")
    with pytest.raises(gdebug.UsageError, match="num_heads is a whole number"):
        s.configure(num_heads=-1)
    s.passes.enable("transformers")
    for hidden_size in (16, 0):
        s.configure(num_heads=3, hidden_size=hidden_size)
        with pytest.raises(gdebug.UsageError, match="not a multiple of num_heads=3"):
            _ = s.optimized


def test_a_rule_that_renames_a_weight_leaves_the_model_that_it_was_given_whole(debug, plant):
    plant(lambda op, x, w: op.Max(x, w), lambda _op, w, **_: w)
    model = parse(
        "g (float[2] x) => (float[2] y) { m = Max(x, w) y = Add(m, x) }", w=normal(2) + 99
    )
    s = debug(model)
    s.passes.enable("onnxscript")
    assert ops(s.optimized) == ["Add"]
    s.passes.disable("Planted")
    assert ops(s.optimized) == ["Max", "Add"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_a_fused_model_can_be_quantized_and_halved(debug, stage):
    model = attention_block()
    del model.opset_import[1:]  # as an export has it
    s = debug(model, INPUTS, precision="int8")
    s.passes.enable(stage)
    assert any("Attention" in op for op in ops(s.graphs["precision"]))
    assert "MatMulInteger" in ops(s.graphs["precision"]) and s.check().ok
    s.configure(precision="fp16")
    assert "Attention" in ops(s.graphs["precision"]) and s.check().ok


@pytest.mark.slow
def test_the_code_of_a_setting_leaves_its_tools_as_they_were(s, tmp_path):
    s.passes.enable(*STAGES)
    s.passes.disable("FoldConstantsPass", "add_0_rule", "fuse_sdpa", "fused_matmul")
    s.passes.disable("softmax_without_upcast", "gemm_to_matmul_add", "FusionAttention")
    now = engine_of(s).snapshot()
    both = f"""from onnxscript.rewriter.ort_fusions import optimize_for_ort
import onnx_ir, onnxscript.optimizer
model = onnxscript.optimizer.optimize(onnx.load("model.onnx"))
fused = onnx_ir.to_proto(optimize_for_ort(onnx_ir.from_proto(model))[0])
{_TOOL}
model.graph.node.extend(fused.graph.node)"""
    code = now.can.deployment(now.config)
    before = run_alone(both, tmp_path, attention_block())
    assert before.count("Attention") == 2
    assert run_alone(f"{code}\n{both}", tmp_path, attention_block()) == before
