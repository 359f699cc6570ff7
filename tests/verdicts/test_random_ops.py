"""A random op must neither hide a fault nor raise an alarm."""

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

from gdebug.examples import faulty_fusion
from tests.models import normal, parse, plain_run

HEAD = "g (float[64,8] x, bool flag) => (float[64,8] y)"
BEHIND = {
    "dropout": "{ t = %s(x) d = Dropout(t, ratio, yes) y = Tanh(d) }",
    "dropout that is fed off": "{ t = %s(x) d = Dropout(t, ratio, flag) y = Tanh(d) }",
    "a sample": "{ t = %s(x) m = Multinomial<sample_size=8>(t) y = Cast<to=1>(m) }",
    "a coin": "{ t = %s(x) p = Sigmoid(t) y = Bernoulli(p) }",
    "the other branch": """{ y = If(flag) <
        then_branch = a () => (float[64,8] n) { n = RandomNormalLike(x) },
        else_branch = b () => (float[64,8] t) { t = %s(x) }> }""",
    "the same branch": """{ y = If(flag) <
        then_branch = a () => (float[64,8] z) { z = Identity(x) },
        else_branch = b () => (float[64,8] s) {
            t = %s(x) n = RandomNormalLike(x) u = RandomNormalLike(x) d = Sub(n, u) s = Add(t, d)
        }> }""",
}
INPUTS = {"x": normal(64, 8), "flag": np.array(False)}


def model(body, ratio=0.1):
    return parse(HEAD + body, ratio=np.float32(ratio), yes=np.array(True))


def verdicts(s, **bounds):
    found, blamed = s.compare(**bounds), s.blame(**bounds)
    return found.ok, s.check(**bounds).ok, blamed.symptom, found.skipped


@pytest.mark.parametrize("kind", BEHIND)
def test_a_fault_shows_through_a_random_op(debug, kind):
    right, wrong = (model(BEHIND[kind] % op) for op in ("Relu", "Neg"))
    alone = debug(right, INPUTS)
    alone.passes.disable("EliminateDropout")  # it removes those in training mode too
    assert verdicts(alone) == (True, True, "none", [])
    assert verdicts(debug(right, INPUTS, against=right)) == (True, True, "none", [])
    assert verdicts(debug(right, INPUTS, against=wrong)) == (False, False, "values", [])


def test_the_error_is_that_of_two_plain_sessions_with_one_seed(debug):
    body = "{ t = %s(x) y = Dropout<seed=%d>(t, ratio, yes) }"
    a, b = (plain_run(model(body % (op, 1)), INPUTS)["y"] for op in ("Sin", "Tanh"))
    s = debug(model(body % ("Sin", 1)), INPUTS, against=model(body % ("Tanh", 1)))
    assert s.compare().error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a))
    assert s.compare(limit=0.5).ok
    assert not s.compare(metric="cosine", limit=1e-4).ok


def test_other_odds_are_a_difference(debug):
    body = BEHIND["dropout"] % "Relu"
    assert debug(model(body), INPUTS, against=model(body, ratio=0.9)).blame().value == "d"
    quiet, loud = (model(f"{{ y = RandomNormalLike<scale={s}.0>(x) }}") for s in (1, 100))
    assert debug(quiet, INPUTS, against=loud).compare().error == pytest.approx(99)


def test_what_cannot_be_compared_is_not_ok(debug):
    plain, noisy = model("{ y = Relu(x) }"), model("{ t = Relu(x) y = Dropout(t, ratio, yes) }")
    bell, flat = (model(f"{{ y = Random{op}Like(x) }}") for op in ("Normal", "Uniform"))
    for first, second in ((plain, noisy), (bell, flat)):
        s = debug(first, INPUTS, against=second)
        assert (s.compare().ok, s.check().ok) == (False, False)
        assert "not comparable" in s.compare().headline


def test_a_pass_is_blamed_through_dropout(debug):
    faulty = faulty_fusion()
    graph, last = faulty.graph, faulty.graph.output[0].name
    graph.initializer.append(numpy_helper.from_array(np.array(True), "training"))
    graph.node.append(helper.make_node("Dropout", [last, "", "training"], ["dropped"]))
    graph.output[0].name = "dropped"
    s = debug(faulty)
    s.passes.enable("onnxscript")
    s.passes.disable("EliminateDropout")
    assert (s.blame().symptom, s.blame().passes) == ("nonfinite", ["add_0_rule"])


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3)

    def forward(self, x):
        h = torch.nn.functional.dropout(self.conv(x), 0.3)
        return (h + torch.randn_like(h)).relu()


@pytest.mark.slow
def test_draws_that_follow_a_layout_or_a_type_raise_no_alarm(debug):
    s = debug(Noisy().eval(), torch.randn(2, 3, 8, 8), target="torch")
    for name in ("ChannelsLast", "MixedPrecisionO2"):
        s.passes.enable(name)
        assert s.compare().ok


def test_stated_seeds_say_which_draws_are_the_same(debug):
    body = """{ n = RandomNormalLike<seed=1.0>(x) m = RandomNormalLike<seed=%d.0>(x)
        d = Sub(n, m) y = Add(x, d) }"""
    once = model("{ n = RandomNormalLike<seed=1.0>(x) d = Sub(n, n) y = Add(x, d) }")
    assert not debug(model(body % 2), INPUTS, against=model(body % 1)).compare().ok
    assert debug(model(body % 1), INPUTS, against=once).compare().ok


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "symptom"), [(1000, "nonfinite"), (2, "none")])
def test_a_hidden_overflow_shows_in_a_random_output(debug, scale, symptom):
    body = "{ n = RandomNormalLike(x) z = Add(x, n) a = Mul(z, ratio) b = Mul(a, a) y = Sqrt(b) }"
    s = debug(model(body, ratio=scale), INPUTS, precision="fp16")
    assert verdicts(s) == (symptom == "none", symptom == "none", symptom, [])


def test_a_second_model_may_use_the_names_of_a_body(debug):
    branch = "() => (float[64,8] %s) { [negate] n = Neg(x) %s = Mul(x, n) }"
    nested = model(
        f"{{ y = If(flag) <then_branch = a () => (float[64,8] t) {{ t = Abs(x) }}, "
        f"else_branch = b {branch % ('o', 'o')}> }}"
    )
    assert (
        debug(nested, INPUTS, against=model("{ [negate] n = Neg(x) y = Mul(x, n) }")).compare().ok
    )
