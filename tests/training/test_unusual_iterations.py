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


def test_a_plan_under_a_gradient_penalty_has_the_predicted_peak(debug):
    def penalized(model, h):
        y = h
        for _ in range(4):
            y = nn.functional.gelu(model.layer(y))
        (slope,) = torch.autograd.grad(y.sum(), h, create_graph=True)
        return y.mean() + slope.square().mean()

    task = Task(Shell(penalized), {"x": torch.randn(2048, 64)}, lambda loss: loss)
    recompute = debug(task.model, task.inputs, train=True).recompute
    recompute.plan = recompute.frontier()[-1]
    with recompute.install():
        measured = measured_total(task, torch.optim.SGD)
    assert recompute.footprint("sgd").total_bytes == pytest.approx(measured, rel=0.03)


def test_what_forward_only_stores_is_counted_and_named(debug):
    def logging(model, h):
        model.similarity = (h @ h.T).detach().softmax(-1)
        return h.sum()

    found, square = footprint(debug, Shell(logging), torch.ones(1024, 64)), 4 * 1024**2
    assert found.total_bytes > 2 * square
    assert "can need up to 4.0 MiB more" in str(found)


def test_a_models_own_generator_is_left_alone_and_each_run_draws_as_it_would(debug):
    def noisy(model, h):
        draws = (torch.randn(h.shape, generator=model.source) for _ in range(2))
        return (h * next(draws) + next(draws)).sin().sum()

    model, x = Shell(noisy, source=torch.Generator().manual_seed(1)), torch.ones(2, 64)
    state, s = model.source.get_state(), debug(model, x, train=True)
    assert s.compare().ok
    found = [s.run(graph).resume().gradients["layer.bias"] for graph in ("exported", "optimized")]
    assert torch.equal(model.source.get_state(), state)
    model(x).backward()
    assert [each.tolist() for each in found] == [model.layer.bias.grad.tolist()] * 2


def test_a_model_that_seeds_itself_is_said_not_to_be_followed(debug):
    def seeded(_model, h):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return (h * torch.randn_like(h)).sin().sum()

    with pytest.warns(UserWarning, match="random state itself"):
        found = debug(Shell(seeded), torch.ones(2, 64), train=True).compare()
    assert (found.ok, "random state itself" in found.skipped[0]) == (True, True)


def test_gradients_that_the_step_leaves_out_are_said(debug):
    model, x = Shell(lambda _, h: h.sum()), torch.ones(2, 64)
    assert not any("gradient" in note for note in footprint(debug, model, x).notes)
    model.layer.weight.register_hook(torch.neg)
    notes = " ".join(footprint(debug, model, x.requires_grad_()).notes)
    assert "A hook on a parameter" in notes and "The gradient of an input" in notes


def test_the_largest_batch_shows_which_axis_grew(debug):
    session = debug(Shell(lambda _, h: h.sin().sum()), torch.ones(5, 3, 64), train=True)
    found = session.recompute.largest("batch", total="1 MiB")
    assert f"x [{found}, 3, 64]" in found.headline
    session = debug(Shell(lambda _, h: h.sum()), torch.ones(5, 3, 64), train=True, dims={"rows": 3})
    found = session.recompute.largest("rows", total="1 MiB")
    assert f"x [5, {found}, 64]" in found.headline


def test_a_sparse_tensor_is_traced_and_compared(debug):
    model = Shell(lambda m, h: torch.sparse.mm(m.edges, h).sum(), edges=torch.eye(4).to_sparse())
    with pytest.warns(UserWarning, match="trace of one step"):
        assert debug(model, torch.ones(4, 64), train=True).compare().ok
