"""What a model holds or does beside its layers is counted, or the footprint says that it is not."""

import pytest
import torch
from torch import nn
from torch.nn.functional import ctc_loss

import gdebug
from benchmarks.training_models import Task, llama, measured_total


class Shell(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.layer, self.step = nn.Linear(64, 64), step
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, self.layer(x))


def footprint(debug, model, x, **options):
    return debug(model, x, train=True, **options).recompute.footprint("sgd")


def spread(_model, h):
    """Autograd sums three gradients of `wide`."""
    wide = h.repeat(1, 32)
    return (wide * 2).sum() + (wide * 3).sum() + (wide * 4).sum()


def aligned(_model, h):
    scores, lengths = h.view(64, 4, 64).log_softmax(-1), torch.tensor([24, 3, 9, 1])
    return ctc_loss(scores, torch.ones(4, 24, dtype=torch.long), torch.full((4,), 64), lengths)


@pytest.mark.parametrize(("step", "plan_for"), [(spread, None), (aligned, "cuda")])
def test_a_peak_in_autograds_sums_or_in_a_ctc_loss_is_the_allocators(debug, step, plan_for):
    """With `plan_for`, the step has no data, and the size of the CTC table depends on some."""
    task = Task(Shell(step), {"x": torch.randn(256, 64)}, lambda loss: loss)
    found = footprint(debug, task.model, task.inputs, plan_for=plan_for)
    assert found.total_bytes == pytest.approx(measured_total(task, torch.optim.SGD), rel=0.03)


def test_tensors_in_plain_attributes_count_once(debug):
    table, other, teacher = torch.ones(1000, 64), torch.ones(500), nn.Linear(100, 10, bias=False)
    held = {"table": table, "tables": {"same": table[1:], "more": [other]}, "aside": [teacher]}
    plain, holding = (
        footprint(debug, Shell(lambda _, h: h.sum(), **attributes), torch.ones(2, 64))
        for attributes in ({}, held)
    )
    more = table.nbytes + other.nbytes + teacher.weight.nbytes
    assert holding.total_bytes - plain.total_bytes == more


def test_the_models_own_code_for_a_card_is_followed(debug):
    def step(model, h):
        with torch.autocast("cuda", torch.bfloat16):
            h = model.layer(h)
        return (h.sin() if h.is_cuda else h.cos()).to("cuda").sum()

    graph = debug(Shell(step), torch.ones(2, 64), train=True, plan_for="cuda").exported
    forward = {node.op: node.outputs for node in graph.nodes if node.phase == "forward"}
    assert graph.values[forward["sin"][0]].dtype == "bfloat16" and "cos" not in forward
    assert not torch.ones(1).is_cuda and not torch.is_autocast_enabled("cuda")


def test_code_for_a_card_that_cannot_be_followed_is_named(debug):
    def step(_model, h):
        return h.sum() * (h.data_ptr() if h.is_cuda else 1)

    with pytest.warns(UserWarning, match="branches for the CPU"):
        found = footprint(debug, Shell(step), torch.ones(2, 64), plan_for="cuda")
    assert "a tensor's address" in str(found)


def test_the_workspace_of_a_recurrent_layer_is_said_to_be_left_out(debug):
    with pytest.warns(UserWarning, match="workspace"):
        found = footprint(debug, nn.LSTM(4, 4), torch.ones(3, 2, 4), loss=lambda out: out[0].sum())
    assert "each LSTM as one kernel, whose workspace is not counted" in str(found)


@pytest.mark.slow
def test_an_example_without_padding_is_said_to_be_cheaper(debug):
    task, mask = llama(1, 32, 2, 8), torch.ones(2, 8, dtype=torch.long)
    assert "hides nothing" in str(
        footprint(debug, task.model, task.inputs | {"attention_mask": mask})
    )
    mask[0, -1] = 0
    assert "padded" not in str(footprint(debug, task.model, task.inputs | {"attention_mask": mask}))


@pytest.mark.slow
def test_a_model_that_takes_every_fourth_size_gets_the_largest_of_those(debug):
    def patches(_model, h):
        return h.unflatten(1, (-1, 4)).sin().sum()

    def total(size):
        task = Task(Shell(patches), {"x": torch.ones(2, size, 64)}, lambda loss: loss)
        return measured_total(task, torch.optim.SGD)

    session, room = debug(Shell(patches), torch.ones(2, 8, 64), train=True), 300 << 10
    found = session.recompute.largest("seq", total=room, optimizer="sgd")
    assert (found.stride, found % 4, found.limit) == (4, 0, "")
    assert total(found.without_recompute) <= room < total(found.without_recompute + 4)
    with pytest.raises(gdebug.BudgetError, match=r"seq of 4, the least that the model takes"):
        session.recompute.largest("seq", total="10 KiB")
