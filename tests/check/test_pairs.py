"""A second model whose ends are not the first one's."""

import json

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner

from gdebug.cli.check import check
from gdebug.errors import UsageError
from gdebug.flags import parse_sweep
from tests.models import normal, parse


def recurrent(decay=1.0, outputs=", float[2] state_out"):
    ends = f"(float[2] x, float[2] state_in) => (float[2] y{outputs})"
    body = "kept = Mul(state_in, decay) state_out = Add(x, kept) y = Neg(state_out)"
    return parse(f"g {ends} {{ {body} }}", decay=np.float32(decay))


@pytest.mark.parametrize(("operands", "ok"), [("p, q", True), ("q, p", False)])
def test_keyword_inputs_are_paired_in_the_order_of_forward(debug, operands, ok):
    second = parse(f"g (float[2] p, float[2] q) => (float[2] y) {{ y = Sub({operands}) }}")
    inputs = {"b": torch.ones(2), "a": torch.zeros(2)}
    assert debug(lambda a, b: a - b, inputs, against=second).check().ok == ok


def test_an_input_that_the_second_model_lacks_is_a_skipped_check(debug):
    first = parse(
        "g (float[2] x, float[2] mask, float[2] idle) => (float[2] y) { y = Mul(x, mask) }"
    )
    second = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    [sentence] = debug(first, against=second).check().skipped
    assert 'no input "mask",' in sentence and "idle" not in sentence


def test_a_second_model_without_its_state_passes_no_later_step(debug):
    rows = debug(recurrent(), against=recurrent(outputs="")).check(steps=2).rows
    assert [row.ok for row in rows] == [True, False] and '"state_out"' in rows[1].cause


def test_an_error_that_builds_up_is_no_agreement_in_the_json(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.onnx", "b.onnx")]
    for decay, path in zip((1.0, 1.02), paths, strict=True):
        onnx.save(recurrent(decay), path)
    words = [paths[0], "--against", paths[1], "--steps", "9", "--limit", "0.05", "--json"]
    found = json.loads(CliRunner().invoke(check, words).stdout)
    assert (found["ok"], found["symptom"]) == (False, "values") and "agree" not in found["finding"]


@pytest.mark.parametrize("other", [", float[4] z", ""], ids=["an output", "unused"])
@pytest.mark.parametrize(("factor", "ok"), [(1.0, True), (1.04, False)])
def test_float16_in_one_value_excuses_no_fault_in_another(debug, factor, ok, other):
    def model(factor):
        body = "y = Mul(x, factor) h = Cast<to = 10>(x) z = Cast<to = 1>(h)"
        ends = f"(float[4] x) => (float[4] y{other})"
        return parse(f"g {ends} {{ {body} }}", factor=np.float32(factor))

    session = debug(model(1.0), against=model(factor))
    assert session.check().ok == session.compare().ok == (session.blame().symptom == "none") == ok


def test_nothing_but_inf_and_an_empty_sweep_are_no_pass(debug):
    first, second = (
        parse(f"g (float[1] x) => (float[1] y) {{ y = {op}(x) }}") for op in ("Exp", "Cosh")
    )
    assert not debug(first, np.float32([200]), against=second).check().ok
    with pytest.raises(UsageError, match="sweep is empty"):
        parse_sweep([""])


def test_a_sweep_that_only_repeats_one_row_says_so(debug):
    head = "g (float[batch,8] x) => (float[batch,8] y) {"
    by_row = parse(head + "m = ReduceMean(x, axes) y = Sub(x, m) }", axes=[1])
    s = debug(by_row, normal(1, 8), against=parse(head + "m = ReduceMean(x) y = Sub(x, m) }"))
    alike, unlike = (s.check([normal(rows, 8)], dims={"batch": [1, 4]}) for rows in (1, 2))
    assert alike.ok and 'one slice along "batch"' in alike.skipped[0]
    assert not unlike.ok and not unlike.skipped


def test_top1_says_that_it_takes_one_axis_for_classes(debug):
    head = "g (float[4] x) => (float[4] y) {"
    s = debug(parse(head + "y = Sigmoid(x) }"), normal(4), against=parse(head + "y = Exp(x) }"))
    assert '"y" for one row of classes' in s.check(metric="top1", limit=0).skipped[0]
