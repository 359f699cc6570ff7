"""A shape is the one that the value has in a run, whatever the file or a library makes of it."""

import numpy as np
import pytest

from gdebug.ui.documents.values import inspected_document
from tests.models import normal, parse, plain_run

LOOP = """g (float[1,8] x) => (float[] y, float[1,8] z) {
    y = Loop<body = b (int64 i, bool go, float[] a) => (bool on, float[] grown) {
        on = Identity(go) grown = Concat<axis = 0>(a, x)
    }>(turns, "", x)
    after = com.microsoft.QuickGelu(x) z = Sin(after)
}"""


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("(float[n,8] x, float[m,8] z) => (float[] y) { a = Add(x, z)", {"x": 1, "z": 5}),
        ("(float[n,8] x) => (float[n,8] y) <float[1,8] a> { a = Relu(x)", {"x": 4}),
        ("(float[n,8] x) => (float[1,8] y) { a = Relu(x)", {"x": 4}),
        ("(float[n,8] x) => (float[n,8] y) { a = Concat<axis = 0>(x, x)", {"x": 4}),
        ("(float[n,8] x) => (float[n,8] a, float[] y) { a = Concat<axis = 0>(x, x)", {"x": 4}),
        ("(float[n,8] x) => (float[n,8] y) <float[1,8] a> { a = com.microsoft.Gelu(x)", {"x": 4}),
        (
            "(float[n,8] x) => (float[] y) <float[2,4] a> "
            "{ to = Constant<value_ints = [-1, 4]>() a = Reshape(x, to)",
            {"x": 5},
        ),
    ],
)
def test_sizes_are_those_of_a_plain_run(debug, text, rows):
    model, inputs = parse(f"g {text} y = Cos(a) }}"), {n: normal(it, 8) for n, it in rows.items()}
    s, true = debug(model, inputs), plain_run(model, inputs)["y"].shape
    assert {g.values[name].sizes for g in (s.exported, s.optimized) for name in "ay"} == {true}


def test_the_default_of_an_input_that_is_given_tells_nothing(debug):
    text = "g (float[4,6] x, int64[2] to) => (float[] y) { y = Reshape(x, to) }"
    s = debug(parse(text, to=[2, 12]), {"x": normal(4, 6), "to": [8, 3]})
    for graph in (s.exported, s.optimized):
        assert (graph.values["to"].literal, graph.values["y"].sizes) == (None, None)
    assert s.memory().graph.values["y"].sizes == (8, 3)
    s.configure(inputs={"x": normal(4, 6)})
    assert s.exported.values["y"].sizes == (2, 12)


def test_a_value_that_grows_in_a_loop_has_no_one_size(debug):
    graph = debug(parse(LOOP, turns=np.int64(3))).exported
    body = graph.nodes[0].subgraphs["body"]
    assert (body.values["a"].sizes, body.values["grown"].sizes) == (None, None)
    assert graph.values["after"].sizes == (1, 8)


def test_the_inspector_says_when_a_run_contradicts_the_file(debug):
    text = "g (float[4] x) => (float[1,n] y) <int64[1,4] a> { a = NonZero(x) y = Cast<to = 1>(a) }"
    run = debug(parse(text), [1.0, 0, 0, 1]).run("exported").resume()
    found = [inspected_document(run, name, None, {})["is_misstated"] for name in "xa"]
    assert found == [False, True]


def test_defaults_that_the_runtime_writes_out_change_no_op_of_its_own(debug):
    model = parse("g (float[4] x) => (float[4] y) { [g] y = com.microsoft.QuickGelu(x) }")
    s = debug(model)
    assert "alpha" in s.optimized.node("g").attributes and s.diff().kept == ("g",)
