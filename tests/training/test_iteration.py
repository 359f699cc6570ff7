"""`footprint`, `fit(total=)` and `largest`, against torch's own allocator."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import gdebug
from benchmarks.training_models import Task, bert, gpt2, llama, measured_total, resnet
from gdebug.recompute.cards.largest import largest_within
from tests.training.test_libraries import with_lora

ADAMW = {
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "fused": partial(torch.optim.AdamW, fused=True),
    "per tensor": partial(torch.optim.AdamW, foreach=False),
}
TASKS = {
    "llama": lambda: llama(2, 64, 2, 32),
    "bert": lambda: bert(2, 64, 2, 32),
    "resnet": lambda: resnet(1, 128, 2, 32),
    "lora": lambda: Task(with_lora(task := llama(2, 64, 2, 32)), task.inputs),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_totals_are_within_three_percent_of_the_allocators(debug, name):
    task = TASKS[name]()
    recompute = debug(task.model, task.inputs, train=True, loss=task.loss).recompute
    cases = [("foreach", 1, 0), ("fused", 1, 0), ("per tensor", 1, 1), ("fused", 3, 0)]
    for optimizer, accumulate, level in (*cases, ("per tensor", 2, 1)):
        recompute.level = level
        found = recompute.footprint(ADAMW[optimizer], accumulate)
        with recompute.install():
            measured = measured_total(task, ADAMW[optimizer], accumulate)
        assert found.total_bytes == pytest.approx(measured, rel=0.03), (optimizer, accumulate)
        assert sum(found.at_peak.values()) == found.total_bytes


def mlp(batch=64, width=32, out=32):
    layers = (
        m for _ in range(4) for m in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
    )
    model = nn.Sequential(*layers, nn.Linear(width, out))
    return Task(model, {"input": torch.randn(batch, width)}, torch.sum)


def opened(debug, task, **options):
    return debug(task.model, task.inputs, train=True, loss=task.loss, **options)


@pytest.mark.parametrize(
    ("given", "real"),
    [
        ("sgd", torch.optim.SGD),
        ("momentum", partial(torch.optim.SGD, momentum=0.9)),
        ("Adam", torch.optim.Adam),
        ("adafactor", torch.optim.Adafactor),
        *((it, it) for it in (torch.optim.Adagrad, partial(torch.optim.NAdam, foreach=True))),
    ],
)
def test_any_optimizer_is_run_for_its_state_and_temporaries(debug, given, real):
    task = mlp(2, 128)
    found = opened(debug, task).recompute.footprint(given)
    assert found.total_bytes == pytest.approx(measured_total(task, real), rel=0.03)


def test_what_is_no_optimizer_is_refused_before_it_can_step(debug):
    task = mlp()
    task.step()
    before, recompute = copy.deepcopy(task.model.state_dict()), opened(debug, task).recompute
    for optimizer, message in (
        (lambda _: torch.optim.SGD(task.model.parameters(), 1.0), "that it is given"),
        (torch.optim.SGD(task.model.parameters()), "a function such as"),
        (list, "no torch optimizer"),
        (torch.optim.LBFGS, "cannot make a step"),
    ):
        with pytest.raises(gdebug.UsageError, match=message):
            recompute.footprint(optimizer)
    for accumulate in (0, 1.5):
        with pytest.raises(gdebug.UsageError, match="accumulate"):
            recompute.footprint("adam", accumulate)
    torch.testing.assert_close(task.model.state_dict(), before, rtol=0, atol=0)


def test_a_peak_that_recompute_cannot_lower_is_named(debug):
    task = mlp(256, 8, 512)
    task.loss = lambda logits: logits.log_softmax(-1)[:, 0].sum()
    assert "loss over the logits in chunks" in str(opened(debug, task).recompute.footprint())
    recompute = opened(debug, mlp(2, 128)).recompute
    with pytest.raises(gdebug.BudgetError, match=r"(?s)optimizer state \d.*optimizer's step"):
        recompute.fit(total="1 MiB", optimizer=ADAMW["foreach"])
    assert not opened(debug, mlp(256, out=1)).recompute.footprint().notes


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "accumulate"), [("batch", 2), ("seq", 1)])
def test_the_largest_size_fits_for_real_and_the_next_has_no_plan(debug, axis, accumulate):
    make, total = partial(llama, 1, 64, vocab_size=100), 3 << 20
    session, loop = opened(debug, make(4, 32)), {"optimizer": "adamw", "accumulate": accumulate}
    found = session.recompute.largest(axis, total=total, **loop)
    assert session.settings["dims"] == {axis: found}
    assert 1 < found.without_recompute < found and found.probes <= 9
    assert session.recompute.footprint(**loop) == found.footprint

    def measured(size, code=""):
        task = make(size, 32) if axis == "batch" else make(4, size)
        exec(code, {"model": task.model})
        return measured_total(task, torch.optim.AdamW, accumulate)

    assert measured(found, session.recompute.code()) <= 1.03 * total
    plain = found.without_recompute
    assert measured(plain) <= 1.01 * total and measured(plain + 1) > 0.99 * total
    session.configure(dims={axis: found + 1})
    with pytest.raises(gdebug.BudgetError):
        session.recompute.fit(total=total, **loop)


@pytest.mark.slow
def test_the_search_ends_at_the_longest_sequence_that_the_model_takes(debug):
    found = opened(debug, gpt2(1, 16, 2, 4)).recompute.largest("seq", total="1 GiB")
    assert (found, found.without_recompute) == (8, 8)
    assert "embedding of 8 rows" in found.headline


@pytest.mark.slow
def test_any_named_axis_is_searched_and_a_failure_changes_nothing(debug):
    task = mlp()
    task.inputs = {"input": torch.randn(2, 3, 5, 32)}
    session = opened(debug, task, dims={"frames": 5})
    with pytest.raises(gdebug.BudgetError, match=r"(?s)even with a frames of 1.*weights \d"):
        session.recompute.largest("frames", total="20 KiB")
    with pytest.raises(gdebug.InputError, match="tells no axis"):
        session.recompute.largest("rows", total="1 MiB")
    assert session.settings["dims"] == {"frames": 5}
    found = session.recompute.largest("frames", total="300 KiB")
    assert session.exported.values[session.exported.inputs[0]].sizes == (2, 3, found, 32)


@pytest.mark.parametrize(
    "cost", [lambda n: 900 + 7 * n, lambda n: max(990, 50 + 3 * n), lambda n: n * n / 9 + n]
)
@pytest.mark.parametrize("room", [1, 1000, 100_000])
def test_the_search_finds_what_counting_up_finds(cost, room):
    asked = []
    found = largest_within(room, lambda n: asked.append(n) or cost(n), {4: cost(4)})
    assert found == next(n for n in range(10**6) if cost(n + 1) > room)
    assert len(asked) <= 12


def test_a_saved_session_keeps_the_loop_that_was_fitted(debug, tmp_path):
    session = opened(debug, mlp())
    fitted = session.recompute.fit(total="1 MiB", optimizer=ADAMW["foreach"], accumulate=4)
    session.save(tmp_path / "step.gdebug")
    with gdebug.load(tmp_path / "step.gdebug") as loaded:
        assert loaded.recompute.to_dict() == fitted.to_dict()
        assert "AdamW and 4 micro-batches" in str(loaded.recompute)
        assert "not counted" in str(loaded.recompute.footprint("sgd"))
