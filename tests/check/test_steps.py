import numpy as np
import pytest

from gdebug.check.steps import Carry
from tests.models import normal


def following(inputs, outputs):
    carry = Carry(inputs, outputs)
    return carry.pairs, {n: a.tolist() for n, a in carry.shared(inputs, outputs).items()}


def test_a_decoder_gets_its_token_mask_and_position():
    empty, full = np.zeros((1, 2, 0, 4), np.float32), normal(1, 2, 3, 4)
    inputs = {
        "input_ids": np.array([[5, 6, 7]]),
        "attention_mask": np.array([[0, 1, 1]]),
        "position_ids": np.array([[0, 0, 1]]),
        "past_key_values.0.key": empty,
        "past_key_values.0.value": empty,
        "use_cache_branch": np.array([False]),
    }
    logits = np.eye(9, dtype=np.float32)[None, [1, 2, 8]]
    outputs = {"present.0.value": full, "logits": logits, "present.0.key": full}
    pairs, shared = following(inputs, outputs)
    assert pairs == {f"past_key_values.0.{n}": f"present.0.{n}" for n in ("key", "value")}
    assert shared == {
        "input_ids": [[8]],
        "attention_mask": [[0, 1, 1, 1]],
        "position_ids": [[2]],
        "use_cache_branch": [True],
    }


def test_a_cache_without_a_name_is_told_by_its_content():
    x, a, b = (normal(1, 2, 4, seed=seed) for seed in range(3))
    outputs = {"y": x, "p": np.concatenate([b, x], 1), "q": np.concatenate([a, x], 1)}
    assert following({"x": x, "a": a, "b": b}, outputs) == ({"a": "q", "b": "p"}, {})


def test_recurrent_state_is_fed_back_and_data_is_not():
    x = normal(1, 4)
    assert following({"x": x, "h": x, "c": x}, {"y": x, "u": x, "v": x})[0] == {"h": "u", "c": "v"}
    assert following({"input": x, "other": x}, {"output": x}) == ({}, {})


@pytest.mark.parametrize(
    "names", ["h0 c0 cn hn", "initial_h initial_c Y_c Y_h", "hx cx cell hidden"]
)
def test_the_halves_of_an_lstms_state_are_not_crossed_and_a_guess_is_said(names):
    x, (h, c, new_c, new_h) = normal(1, 4), names.split()
    carry = Carry({"x": x, h: x, c: x}, {"y": x, new_c: x, new_h: x})
    assert (carry.pairs, carry.doubts) == ({h: new_h, c: new_c}, [])
    assert f'"{h}", "{c}"' in Carry({"x": x, h: x, c: x}, {"y": x, "u": x, "v": x}).doubts[0]


def test_a_cache_of_fixed_size_fills_up():
    cache = normal(1, 5, 4)
    inputs = {
        "tokens": np.array([[3]]),
        "mask": np.array([[1, 1, 0, 0, 0]]),
        "cache_position": np.array([1]),
        "cache_in": cache,
    }
    outputs = {"scores": np.eye(6, dtype=np.float32)[[4]], "cache_out": cache}
    shared = {"tokens": [[4]], "mask": [[1, 1, 1, 0, 0]], "cache_position": [2]}
    assert following(inputs, outputs) == ({"cache_in": "cache_out"}, shared)
