"""Damaged models, inputs and saved sessions give an answer or a GdebugError, from every tool."""

import pytest
from onnx import AttributeProto

import gdebug
from benchmarks import mutations
from tests.models import normal, parse

SEEDS = {"model": range(20), "inputs": range(30), "session": range(70, 110)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", SEEDS)
def test_no_raw_exception_escapes(tmp_path, kind):
    outcomes = {seed: mutations.trial(kind, seed, tmp_path) for seed in SEEDS[kind]}
    assert not {seed: escaped for seed, (_, escaped) in outcomes.items() if escaped}
    assert {has_opened for has_opened, _ in outcomes.values()} == {False, True}


def loop_of(model):
    return model.graph.node[3]


def branches(model):
    return loop_of(model).attribute[0].g.node[1].attribute


DAMAGE = {
    '"w" does not hold the data': lambda m: m.graph.initializer[-1].ClearField("raw_data"),
    '"thin" is sparse': lambda m: m.graph.sparse_initializer[0].dims.insert(0, 0),
    "needs the graphs else_branch": lambda m: setattr(branches(m)[1], "type", AttributeProto.INT),
    "else_branch to have 0 inputs and 1": lambda m: branches(m)[1].ClearField("g"),
    "body to have 4 inputs": lambda m: (
        loop_of(m).input.append("a") or loop_of(m).output.append("z")
    ),
    "two attributes of one name": lambda m: branches(m).append(branches(m)[0]),
    "scan_input_axes to be a list of 1": lambda m: m.graph.node[5].attribute[1].ints.append(0),
    'No node makes the output ""': lambda m: m.graph.output[0].ClearField("name"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_when_the_model_is_read(message):
    DAMAGE[message](model := mutations.healthy_model())
    with pytest.raises(gdebug.ModelError, match=message):
        gdebug.debug(model)


BODY = "b (int64 i, bool go) => (bool on, int64[?] r) { on = Identity(go) r = Range(one, i, one) }"
ROW = "body = b (float r) => (float o) { o = Neg(r) }, num_scan_inputs = 1"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (f'Loop<body = {BODY}>(x, "")', "trip count must be a single int64"),
        (f'Loop<body = {BODY}>(three, "")', "same shape in every iteration"),
        (f"Scan<{ROW}, scan_input_axes = [1]>(x)", r"must have the axes \[1\]"),
        (f"Scan<{ROW}, scan_output_axes = [2]>(x)", "has no axis 2"),
    ],
)
def test_a_body_that_cannot_be_stepped_into_says_why(debug, node, message):
    model = parse(f"g (float[2] x) => (y) {{ y = {node} }}", one=1, three=3)
    run = debug(model, normal(2)).run("exported")
    with pytest.raises(gdebug.RunError, match=message):
        while not run.done:
            run.step_into()
