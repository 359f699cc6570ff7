import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gdebug.tensors.deviation import Tolerance, deviation
from gdebug.tensors.summary import summarize
from gdebug.tensors.window import cut_window
from tests.models import normal


@given(
    arrays(
        st.sampled_from([np.float16, np.float32, np.int8, np.int64, np.bool_]),
        array_shapes(min_dims=0, min_side=0),
    )
)
def test_a_summary_equals_numpys_figures(data):
    summary, wide = summarize(data), data.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    assert (summary.nan, summary.inf, summary.zeros) == (
        np.isnan(wide).sum(),
        np.isinf(wide).sum(),
        (wide == 0).sum(),
    )
    assert sum(summary.histogram) == finite.size
    if finite.size:
        close = {"rel": 1e-4, "abs": 1e-5 * np.abs(finite).max()}
        expected = finite.min(), finite.max(), finite.mean(), finite.std()
        assert (summary.min, summary.max, summary.mean, summary.std) == pytest.approx(
            expected, **close
        )


def test_a_large_tensor_with_a_large_offset_keeps_its_spread():
    data = normal(300_000) + np.float32(5000)
    summary = summarize(data)
    assert summary.std == pytest.approx(data.astype(np.float64).std(), rel=1e-4)
    np.testing.assert_allclose(
        summary.histogram, np.histogram(data.astype(np.float64), 32)[0], rtol=0.01, atol=3
    )


def test_a_window_is_bounded_and_follows_its_axes():
    data = normal(3, 100, 200)
    assert np.array_equal(cut_window(data, start=[1, 90, 0]).cells, data[1, 90:, :64])
    assert np.array_equal(cut_window(data, axes=[2, 0], start=[0, 5, 0]).cells, data[:, 5, :64].T)
    assert cut_window(np.array(2.0)).cells == [[2.0]]


@pytest.mark.parametrize(
    ("expected", "actual", "verdict"),
    [
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 1], "none"),
        ([0, np.inf, 1], [0, -np.inf, 1], "nonfinite"),
        ([-3e38, 1, 1], [-3e38, 1, 1.1], "values"),
        ([-1e9, 1, 1], [-1e9, 1, 1.1], "values"),
        ([1, 1], [[1, 1]], "shape"),
    ],
)
def test_masks_and_matching_nans_neither_alarm_nor_excuse(expected, actual, verdict):
    tolerance = Tolerance(rtol=1e-4, of_typical=1e-4, of_range=1e-4)
    assert deviation(np.float32(expected), np.float32(actual), tolerance).verdict == verdict
