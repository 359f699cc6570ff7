"""What a verdict says of itself."""

import math
from pathlib import Path

import numpy as np
import pytest

import gdebug
from gdebug.examples import small_cnn
from tests.models import chain, normal, parse

LOG = "g (float[8] x) => (float[8] y) { y = Log(x) }"


def test_generated_inputs_are_said_to_be(debug):
    s = debug(chain(2))
    assert all("on generated inputs" in result.headline for result in (s.compare(), s.blame()))


def test_nan_on_both_sides_is_said_and_all_nan_is_no_agreement(debug):
    s = debug(parse(LOG), np.arange(-3, 5, dtype="f4"))
    for result in (s.compare(), s.blame()):
        assert 'The output "y" holds 3 NaN and 1 Inf on both sides.' in result.headline
        assert (result.error, result.skipped) == (0, [])
    s.configure(inputs=-np.ones(8, "f4"))
    for result in (s.compare(), s.blame()):
        assert "8 NaN" in result.headline
        assert "agree" not in result.headline
        assert math.isnan(result.error)
        assert "no number to check" in result.skipped[0]
        assert result.skipped[0] in str(result)
    assert not s.compare().ok and not s.check().ok


def test_an_output_that_the_second_model_lacks_is_skipped_in_so_many_words(debug):
    both = parse("g (float[8] x) => (float[8] y, float[8] z) { y = Neg(x) z = Abs(x) }")
    s = debug(both, against=parse("g (float[8] x) => (float[8] y) { y = Neg(x) }"))
    assert s.compare().skipped == s.blame().skipped
    assert 'does not give it: "z"' in s.compare().skipped[0]
    assert "1 check could not run" in s.compare().headline


def test_a_small_output_is_not_drowned_by_a_large_one_nor_a_label_by_its_neighbour(debug):
    def model(scale, shift):
        text = """g (float[8] x, int64[8] i) => (float[8] loud, float[8] soft, int64[8] label) {
            half = Cast<to = 10>(x) back = Cast<to = 1>(half)
            loud = Mul(back, big) soft = Mul(back, scale) label = Add(i, shift)
        }"""
        return parse(text, big=np.float32(1e4), scale=np.float32(scale), shift=np.int64(shift))

    feed = normal(8), np.arange(1000, 1008)
    assert debug(model(1, 0), feed, against=model(1.01, 0)).compare().ok
    assert debug(model(1, 0), feed, against=model(1.2, 0)).compare().first_bad == "soft"
    assert debug(model(1, 0), feed, against=model(1, 1)).compare().error == 1


def test_print_leads_with_the_outputs_and_fits_a_screen(debug):
    s = debug(small_cnn(), level="disable")
    lines = str(s.compare()).splitlines()
    assert lines[3].split()[0] == s.exported.outputs[0]
    assert len(lines) <= 20 < len(s.compare().rows)


def test_a_result_of_the_first_format_claims_no_figure():
    with gdebug.load(Path(__file__).parents[1] / "saved" / "v1" / "onnx.gdebug") as s:
        for result in (s.compare(), s.blame()):
            assert result.error is None
            assert "earlier version" in result.skipped[0]
        assert s.blame().stage is None


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize("bounds", [{}, {"limit": 0.05}, {"metric": "cosine", "limit": 1e-4}])
def test_a_mask_hides_no_error_of_the_other_elements(debug, mask, bounds):
    def masked(op):
        text = f"g (float[4,8] x) => (float[4,8] y) {{ a = {op}(x) y = Where(keep, a, mask) }}"
        return parse(text, keep=np.arange(8) < 3, mask=np.array(mask, np.float32))

    first, x = masked("Identity"), normal(4, 8) / 10
    assert not debug(first, x, against=masked("Neg")).compare(**bounds).ok
    assert debug(first, x, against=first).compare(**bounds).ok


def test_a_large_negative_quantity_is_not_excused_as_a_mask(debug):
    def model(low):
        text = "g (float[4,8] x) => (float[4,8] y) { y = Where(keep, x, low) }"
        return parse(text, keep=np.arange(8) < 7, low=np.array(low, np.float32))

    x = normal(4, 8)
    found = debug(model(-1e4), x, against=model(-5e5)).compare(limit=0.05)
    assert (found.ok, found.error) == (False, pytest.approx(49))
    assert debug(model(-3e38), x, against=model(-65504)).compare(limit=0.05).ok


def test_top1_refuses_outputs_of_one_score(debug):
    first, second = (
        parse(f"g (float[4,1] x) => (float[4,1] y) {{ y = {op}(x) }}") for op in ("Sin", "Neg")
    )
    with pytest.raises(gdebug.UsageError, match="two or more classes"):
        debug(first, against=second).compare(metric="top1", limit=0)


@pytest.mark.slow
@pytest.mark.parametrize(("y", "z"), [("Relu", "Tanh"), ("Tanh", "Relu")])
def test_a_modules_output_keys_pair_with_a_second_models_names(debug, y, z):
    second = parse(f"g (float[4] x) => (float[4] z, float[4] y) {{ z = {z}(x) y = {y}(x) }}")
    s = debug(lambda x: {"y": x.relu(), "z": x.tanh()}, normal(4), against=second)
    assert s.compare().ok == s.check().ok == (y == "Relu")


@pytest.mark.parametrize("scale", [1e160, 1e-170])
def test_a_float64_whose_square_does_not_fit_has_its_true_error(debug, scale):
    first, second = (
        parse(f"g (double[3] x) => (double[3] y) {{ y = {op}(x) }}") for op in ("Identity", "Neg")
    )
    s = debug(first, np.array([1.0, 2, 3]) * scale, against=second)
    for metric in ("relative", "cosine"):
        found = s.compare(metric=metric, limit=0.01)
        assert (found.ok, found.error) == (False, pytest.approx(2))


@pytest.mark.parametrize("metric", ["top1", "cosine"])
def test_a_score_beside_logits_is_said_to_be_beyond_the_metric(debug, metric):
    text = "g (float[4,3] x, float[4,1] v) => (float[4,3] a, float[4,1] b) { a = Sin(x) b = %s(v) }"
    s = debug(parse(text % "Exp"), against=parse(text % "Sigmoid"))
    (sentence,) = s.check(metric=metric, limit=1e-3).skipped
    assert sentence.endswith('a row holds one score: "b".')
    assert s.check(metric=metric).skipped == []


def test_cosine_refuses_outputs_of_one_score(debug):
    text = "g (float[4,1] x) => (float[4,1] y) { y = %s(x) }"
    with pytest.raises(gdebug.UsageError, match="only its sign"):
        debug(parse(text % "Exp"), against=parse(text % "Sigmoid")).compare(metric="cosine")


def test_large_integers_must_be_equal_behind_floats_too(debug):
    text = "g (float[4] x) => (int64[4] y) { c = Cast<to=7>(x) y = Add(c, k) }"
    first, second = (parse(text, k=np.int64(17 * 10**17 + more)) for more in (0, 3))
    found = debug(first, against=second).compare()
    assert (found.ok, found.error, found.rows[-1].absolute) == (False, 1, 3)


def test_an_output_of_another_float_type_is_named(debug):
    first = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    second = parse("g (float[4] x) => (double[4] y) { t = Relu(x) y = Cast<to=11>(t) }")
    assert "is float64[4] instead of float32[4]." in debug(first, against=second).compare().headline


def test_a_nan_that_is_lost_is_not_said_to_be_caused(debug):
    first, second = (
        parse(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}") for op in ("Sqrt", "Abs")
    )
    blamed = debug(first, np.float32([1, -1]), against=second).blame()
    assert blamed.finding == "The second model gives numbers where NaN or Inf is expected."
