"""The breakpoint on NaN and Inf, and what a run says of them at its end."""

import numpy as np
import pytest
import torch

import gdebug
from gdebug.backends.aten import tensors
from gdebug.tensors import summary
from tests.models import parse

# The first node makes a NaN and a -Inf. Each body says what becomes of them.
FATES = {
    "tested, and used": ("t = IsNaN(z) c = Cast<to = 1>(t) y = Mul(z, c)", True),
    "only tested": ("t = IsNaN(z) y = Cast<to = 1>(t)", True),
    "only the NaN is replaced": ("t = IsNaN(z) y = Where(t, x, z)", True),
    "replaced, and swallowed": (
        "t = Greater(x, z) a = Where(t, x, x) k = ArgMax(z) c = Cast<to = 1>(k) y = Add(a, c)",
        True,
    ),
    "tested, and replaced": ("n = IsNaN(z) i = IsInf(z) t = Or(n, i) y = Where(t, x, z)", False),
    "carried on, and replaced": (
        "a = Mul(z, x) o = Sub(x, x) t = Greater(x, o) y = Where(t, a, x)",
        False,
    ),
}


@pytest.mark.parametrize(("body", "stops"), FATES.values(), ids=FATES)
def test_it_stops_unless_the_model_replaces_them_all(debug, body, stops):
    model = parse(f"g (float[3] x) => (float[3] y) {{ [log] z = Log(x) {body} }}")
    run = debug(model, [1.0, -1.0, 0.0]).run("exported").break_on(nonfinite=True).resume()
    if stops:
        assert (run.node.name, run.position) == ("log", 1)
        assert run.reason == '"z" has 1 NaN, and its inputs are finite'
    else:
        assert (run.done, run.reason) == (True, None)
        assert np.isfinite(run.outputs["y"]).all()
        assert run.finding.endswith('The model masks or replaces those of "z".')


@pytest.fixture(scope="module")
def session():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            [neg] a = Neg(x) [exp] b = Exp(a) [sub] c = Sub(b, b) y = Relu(c)
        }"""
    )
    with gdebug.debug(model, np.ones(2, "f4")) as s:
        yield s


@pytest.mark.parametrize(
    ("x", "reason", "origin"),
    [
        (np.nan, '"a" has 1 NaN, from the input "x"', 'from the input "x".'),
        (
            -np.inf,
            '"a" has 1 +Inf, from the -Inf in the input "x"',
            'which read -Inf from the input "x".',
        ),
        (
            -100,
            '"b" has 1 +Inf, and its inputs are finite',
            'from the Sub node "sub", which read +Inf from the Exp node "exp".',
        ),
    ],
)
def test_a_run_names_where_its_outputs_nan_came_from(session, x, reason, origin):
    session.configure(inputs=np.array([1, x], "f4"))
    assert session.run("exported").break_on(nonfinite=True).resume().reason == reason
    run = session.run("exported", history_bytes=0).resume()
    assert run.finding.startswith('The output "y" has 1 NaN')
    assert run.finding.endswith(origin)
    assert run.back().finding is None


def test_a_clean_run_says_so_and_a_replaced_nan_is_named(session):
    session.configure(inputs=np.ones(2, "f4"))
    run = session.run("exported").break_on(nonfinite=True).resume()
    assert (run.reason, run.finding) == (None, "No NaN or Inf was found in the outputs.")
    assert run.finding in str(run)
    run.goto("exp").replace("b", np.nan).resume()
    assert run.reason == 'The output "y" has 2 NaN, from the replaced value "b"'


def test_an_inf_that_a_constant_brings_is_named_at_the_end(debug):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32(np.inf))
    run = debug(model).run().break_on(nonfinite=True).resume()
    assert run.reason == 'The output "y" has 2 +Inf, from the weight "w"'


@pytest.mark.parametrize("terms", ["a, b", "b, a"])
@pytest.mark.parametrize(
    "masking", ["t = Less(x, zero) y = Where(t, zero, f)", "y = Slice(f, one, three)"]
)
def test_of_two_sources_the_one_that_reaches_the_output_is_named(debug, terms, masking):
    model = parse(
        f"""g (float[3] x) => (float[N] y) {{
            [log] a = Log(x) d = Sub(k, x) [root] b = Sqrt(d) e = Add({terms}) f = Neg(e) {masking}
        }}""",
        k=np.float32(2.5),
        zero=np.float32(0),
        one=np.array([1]),
        three=np.array([3]),
    )
    run = debug(model, [-1.0, 2.0, 3.0]).run("exported")
    assert run.resume().finding == 'The output "y" has 1 NaN, from the Sqrt node "root".'
    if "Where" in masking:
        assert run.restart().break_on(nonfinite=True).resume().node.name == "root"


def test_an_inf_in_a_weight_is_charged_to_the_node_that_reads_it(debug):
    model = parse(
        "g (float[2] x) => (float[2] y) { [mul] a = Mul(x, w) b = Abs(a) y = Neg(b) }",
        w=np.array([1, np.inf], "f4"),
    )
    assert debug(model, [1.0, 1.0]).run("exported").resume().finding == (
        'The output "y" has 1 -Inf, from the +Inf of the weight "w", '
        'which the Mul node "mul" reads.'
    )


def test_a_nan_counts_in_a_map_a_list_and_a_plain_number():
    assert summary.count_nonfinite([{0: 0.5, 1: np.nan}, {0: -np.inf}]) == (1, 0, 1)
    assert tensors.count_nonfinite([torch.tensor([np.nan]), np.inf]) == (1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.std(0).mean(),
        lambda y: (y * 0).norm(dim=1).mean() + (y * 0).pow(y.abs() + 1).sum(),
        lambda y: (y * 0).sqrt().sum(),
    ],
    ids=["std", "norm and pow", "sqrt"],
)
def test_in_a_backward_pass_it_stops_only_if_a_gradient_is_harmed(debug, loss):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.zeros(4, 4)
    grads = torch.autograd.grad(loss(model(x)), list(model.parameters()))
    run = debug(model, x, train=True, loss=loss).run().break_on(nonfinite=True).resume()
    assert run.done == (run.reason is None) == all(grad.isfinite().all() for grad in grads)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_pytorchs_guards_are_passed_over(debug, target):
    def guarded(x):
        a, b = x.log(), 1 / x
        return torch.nan_to_num(a, 0, 1, -1) + torch.where(b.isfinite(), b, 0.0)

    s = debug(guarded, torch.tensor([1.0, -1.0, 0.0]), target=target)
    for graph in ("exported", "optimized"):
        run = s.run(graph).break_on(nonfinite=True).resume()
        assert (run.done, run.reason) == (True, None)
