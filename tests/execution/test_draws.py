"""Random nodes draw once, however the run comes by them again."""

import numpy as np
import pytest
import torch

import gdebug
from tests.models import parse, plain_run

X = np.ones(64, "f4")


def sampling(attributes=""):
    return parse(
        f"""g (float[64] x) => (float[64] y) {{
            [first] a = Abs(x)
            y = Loop<body = b (int64 i, bool go, float[64] v) => (bool on, float[64] w) {{
                on = Identity(go) r = RandomUniformLike{attributes}(v) [add] w = Add(r, v)
            }}>(turns, "", a)
        }}""",
        turns=np.int64(3),
    )


def test_a_finished_loop_shows_the_draws_that_made_its_result(debug):
    run = debug(sampling(), X).run("exported", history_bytes="1 KiB").resume()
    result = run.outputs["y"]
    np.testing.assert_array_equal(run.goto("add").value("w"), result)
    run.goto("first").break_on(node="add")
    draws = [run.resume().value("r") for _ in range(3)]
    assert len({draw.tobytes() for draw in draws}) == 3
    np.testing.assert_array_equal(run.resume().outputs["y"], result)
    np.testing.assert_array_equal(X + draws[0] + draws[1] + draws[2], result)
    run.breakpoints.clear()
    assert not np.array_equal(run.restart().resume().outputs["y"], result)


def test_a_seeded_node_draws_what_a_plain_session_does_each_time(debug):
    model = sampling("<seed = 1.0>")
    expected, run = plain_run(model, {"x": X})["y"], debug(model, X).run("exported")
    for _ in range(2):
        np.testing.assert_array_equal(run.restart().resume().outputs["y"], expected)
    assert run.restart().goto("add").step(3).iteration == 1
    np.testing.assert_array_equal(run.replace("w", run.value("w")).resume().outputs["y"], expected)
    run.back(run.position).step_into().step_into().step(2)
    np.testing.assert_array_equal(run.replace("w", run.value("w")).resume().outputs["y"], expected)


@pytest.mark.parametrize("target", ["onnx", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_dropout_keeps_its_mask_when_its_input_is_replaced(debug, target):
    if target == "onnx":
        text = "g (float[64] x) => (float[64] y) { a = Abs(x) y = Dropout(a, p, on) }"
        s = debug(parse(text, p=np.float32(0.5), on=np.array(True)), X)
    else:
        s = debug(lambda x: torch.dropout(x.abs(), 0.5, True), torch.ones(64), target=target)
    run = s.run("exported").resume()
    (before,) = run.outputs.values()
    run.back(run.position).step()
    (after,) = run.replace(run.node.outputs[0], 3).resume().outputs.values()
    assert 0 < np.count_nonzero(before) < 64
    np.testing.assert_array_equal(after, 3 * before)


def test_a_node_that_fails_in_a_random_body_is_where_the_run_stops(debug):
    model = parse(
        """g (float[2] x, bool c) => (float[1] y) {
            y = If<then_branch = t () => (float[1] p) {
                       r = RandomNormalLike(x) [pick] p = Gather(r, k) },
                   else_branch = e () => (float[1] q) { q = ReduceMax(x) }>(c)
        }""",
        k=np.array([7]),
    )
    run = debug(model, ([1, 2], True)).run("exported")
    with pytest.raises(gdebug.RunError, match='"pick" failed'):
        run.step()
    assert (run.next_node.name, run.value("r").shape) == ("pick", (2,))
