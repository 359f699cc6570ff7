"""Modules that write to tensors, through views and without saying so."""

import numpy as np
import pytest
import torch
from torch import nn

import gdebug
from gdebug.backends.arrays import copied
from gdebug.backends.pytorch.sharing import overlapping

pytestmark = pytest.mark.slow


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.zeros(2, 2))
        self.register_buffer("row", self.whole[0])

    def forward(self, x, cache):
        self.whole.add_(x)
        cache[:1].copy_(x[0, :1])
        return self.row * 2


def test_buffers_share_storage_in_every_step_and_in_the_saved_program(debug, tmp_path):
    x, model = torch.ones(2, 2), Accumulating()
    s = debug(model, (x, torch.zeros(2)), target="torch")
    assert s.check(steps=3).ok
    assert [data.tolist() for data in s.run().resume().outputs.values()] == [[2, 2]]
    s.save_model(tmp_path / "m.pt2")
    saved, cache = torch.export.load(tmp_path / "m.pt2").module(), torch.zeros(2)
    assert [saved(x, cache)[0].tolist() for _ in range(3)] == [[2, 2], [4, 4], [6, 6]]
    assert (cache.tolist(), model.whole.any()) == ([1, 0], False)


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["small", "large"])
def test_a_write_to_an_input_that_overlaps_another_is_refused(debug, size):
    def slide(whole, window):
        whole.add_(1)
        return window * 2

    def reading(whole, window):
        return whole[:2] + window

    whole = torch.zeros(size)
    with pytest.raises(gdebug.InputError, match="shares storage with another"):
        debug(slide, {"window": whole[:2], "whole": whole}, target="torch")
    assert debug(reading, (whole, whole[:2]), target="torch").compare().ok
    assert debug(slide, (whole[2:], whole[:2]), target="torch").compare().ok


def test_only_common_elements_are_an_overlap():
    grid = torch.zeros(4, 4)
    assert overlapping([grid[:, 0], grid[:, 1], torch.zeros(4)]) == set()
    assert overlapping(copied([grid[:, 0], grid[:, 1], grid[2, 1:]])) == {1, 2}


@pytest.mark.parametrize("norm", [nn.functional.batch_norm, nn.functional.instance_norm])
def test_a_norm_that_updates_its_statistics_leaves_the_model_alone(debug, norm):
    class Adapting(nn.BatchNorm1d):
        def forward(self, x):
            return norm(x, self.running_mean, self.running_var, None, None, True)

    model = Adapting(2)
    s = debug(model, torch.randn(4, 2, 3) + 5, target="torch")
    assert (s.check(steps=2).ok, s.compare().skipped) == (True, [])
    s.run().resume()
    assert model.running_mean.tolist() == [0, 0]


def test_a_value_is_not_parted_from_a_view_that_is_written_through(debug):
    def through(x):
        y = x * 2
        view = y[0]
        y.add_(1)
        return view * 10

    run = debug(through, torch.ones(2, 2), target="torch").run("exported")
    run.step().replace("mul", 3.0).step()
    with pytest.raises(gdebug.UsageError, match='"add_" is yet to write'):
        run.replace("select", 0.0)
    np.testing.assert_array_equal(*run.resume().outputs.values(), [40, 40])


def test_an_alias_that_is_reshaped_in_place_is_no_no_op(debug):
    def reshaping(x):
        h = x.exp()
        alias = h.detach().unsqueeze_(0)
        return h.sum(0), alias * 2

    assert debug(reshaping, torch.ones(4, 4), target="torch").compare().ok


def test_a_negated_view_can_be_read(debug):
    s = debug(lambda x: torch.fft.fft(x).conj().imag * 2, torch.randn(4, 4), target="torch")
    assert s.compare().ok
