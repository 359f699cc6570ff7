import numpy as np
import pytest

from tests.fusions.blocks import GUARD, INPUTS, attention_block
from tests.models import conv_bn_relu, normal, parse

STRAY = "[stray] weights = Relu(p)"


def said(misses):
    return [(miss.node, miss.reason) for miss in misses]


@pytest.mark.slow
def test_it_names_the_guard_that_stops_the_transformer_optimizer(debug):
    s = debug(attention_block(GUARD, root_of_two=1.5), INPUTS)
    assert "It is off" in str(s.passes["FusionAttention"].why_not)
    s.passes.enable("onnxscript", "transformers")
    attention = s.passes["FusionAttention"]
    assert not attention.fired
    assert said(attention.why_not) == [("guard", "wanted Softmax, found Where")]
    assert s.passes["transformers"].why_not[0].node == "guard"
    [gelu] = s.passes["FusionGelu"].why_not
    assert gelu.node == "erf" and "1.4142" in gelu.reason
    assert s.passes["FusionSkipLayerNormalization"].why_not == []  # it fired
    assert "does not try it" in s.passes["FusionGroupNorm"].why_not[0].reason


@pytest.mark.slow
def test_a_stray_op_is_told_from_every_other_matmul_and_handed_down_the_chain(debug):
    s = debug(attention_block(STRAY), INPUTS)
    s.passes.enable("ort_fusions")
    assert said(s.passes["fuse_sdpa"].why_not) == [("stray", "wanted Where or Softmax, found Relu")]
    [miss] = s.passes["fuse_attention"].why_not
    assert miss.node == "stray" and "fuse_sdpa, which must fire first" in miss.reason
    s.passes.disable("fuse_sdpa")
    assert "fuse_sdpa, which is off" in str(s.passes["fuse_attention"].why_not)


@pytest.mark.parametrize(
    ("body", "rule", "node", "reason"),
    [
        ("[a] t = Sin(x) [b] y = Mul(t, two)", "mul_by_1_rule", "b", "1, found the constant 2"),
        (
            "[a] t = Relu(x) [b] u = Sin(t) [c] y = Relu(u)",
            "FuseSuccessiveRelu",
            "b",
            "wanted Relu, found Sin",
        ),
        (
            "[a] t = Transpose<perm=[1,0]>(x) [b] u = Transpose<perm=[1,0]>(t) [c] y = Add(u, t)",
            "TransposeTranspose",
            "a",
            "wanted no other use of this Transpose, found Add",
        ),
        ("[a] y = Transpose<perm=[1,0]>(x)", "TransposeIdentity", "a", "not identity"),
    ],
)
def test_onnxscripts_ordinary_rules_tell_too(debug, body, rule, node, reason):
    s = debug(parse(f"g (float[3,3] x) => (float[3,3] y) {{ {body} }}", two=np.float32(2)))
    s.passes.enable("onnxscript")
    [miss] = s.passes[rule].why_not
    assert not s.passes[rule].fired and miss.node == node and reason in miss.reason


def gelu(tail, root=2**0.5):
    body = f"x = Sin(i) [div] d = Div(x, root) [erf] e = Erf(d) p = Add(e, one) {tail}"
    numbers = {"root": root, "one": 1, "half": 0.5}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    return parse(f"g (float[3] i) => (float[3] y) {{ {body} }}", **constants)


@pytest.mark.slow
def test_inputs_in_the_other_order_are_named_unless_another_fusion_takes_them(debug):
    for tail, misses in (("Mul(p, x)", ["times"]), ("Mul(x, p)", [])):
        s = debug(gelu(f"[times] t = {tail} y = Mul(t, half)"))
        s.passes.enable("ort_fusions")
        assert s.passes["fuse_gelu"].fired == (not misses)
        reason = "wanted this Mul's inputs in the other order"
        assert said(s.passes["fuse_gelu"].why_not) == [(node, reason) for node in misses]
    assert s.passes["fuse_erfgelu"].why_not == []


@pytest.mark.slow
def test_a_gelu_with_a_second_reader_or_another_divisor_has_its_reason(debug):
    for model, node, words in (
        (gelu("t = Mul(x, p) u = Mul(t, half) y = Sub(u, e)"), "erf", "len(children) != 1"),
        (gelu("t = Mul(p, half) y = Mul(x, t)", root=1.5), "div", "1.4142"),
    ):
        s = debug(model)
        s.passes.enable("transformers")
        miss = s.passes["FusionGelu"].why_not[0]
        assert miss.node == node and words in miss.reason


def test_many_alike_are_one_entry_and_there_are_only_a_few(debug):
    kinds = ["Sin", "Cos", "Neg", "Abs", "Tanh"] * 4
    lines = (f"[k{i}] t{i} = {op}(v{i}) v{i + 1} = Relu(t{i})" for i, op in enumerate(kinds))
    s = debug(parse(f"g (float[2] v0) => (float[2] v20) {{ {' '.join(lines)} }}"), normal(2))
    s.passes.enable("onnxscript")
    misses = s.passes["FuseSuccessiveRelu"].why_not
    assert len(misses) == 3 and len(str(misses).splitlines()) < 8
    for miss in misses:
        found = {s.exported.by_name[name].op for name in (miss.node, *miss.others)}
        assert found == {miss.reason.rpartition(" ")[2]} and len(miss.others) >= 2


def test_a_native_pass_says_that_it_gives_no_reason(debug):
    s = debug(conv_bn_relu())
    [miss] = s.passes["AttentionFusion"].why_not
    assert miss.node is None and "native pass, and gives no reason" in miss.reason
    assert "FusionAttention" in miss.reason
    assert s.passes["ConvBNFusion"].why_not == []
