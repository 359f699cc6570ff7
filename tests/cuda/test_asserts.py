"""A bad index is an error, and never a device assert. The CPU's kernels say which are bad."""

import itertools
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional

import gdebug
from gdebug.backends.pytorch.gpu import asserts

CALLS = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "embedding with a norm": lambda x, i: functional.embedding(i, x, max_norm=1.0),
    "embedding_bag": lambda x, i: functional.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(-1, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add_": lambda x, i: x.scatter_add_(1, i[None], x[:1].clone()),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(1, i, 0.0),
    "take": lambda x, i: x[0].take(i),
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[None, :, i],
    "after a mask": lambda x, i: x[None][x[None, :, 0] > 0.5, i],
    "assignment": lambda x, i: x.__setitem__((slice(None), i), 0.0),
    "cross_entropy": lambda x, i: functional.cross_entropy(x[:2], i, ignore_index=-4),
    "nll_loss2d": lambda x, i: functional.nll_loss(x[None, :, None, :2], i[None, None]),
    "multi_margin_loss": lambda x, i: functional.multi_margin_loss(x[:2], i),
    "one_hot": lambda x, i: functional.one_hot(i, 4),
    "max_unpool": lambda x, i: functional.max_unpool1d(x[None, :1, :2], i[None, None], 2),
    "masked_scatter": lambda x, i: x[:, :2].masked_scatter(i >= 0, x[0]),
    "binary_cross_entropy": lambda x, i: functional.binary_cross_entropy(i / i / 2, i / 3),
    "bernoulli": lambda x, i: (x.neg().bernoulli_(), torch.bernoulli(i / 3)),
    "multinomial": lambda x, i: torch.multinomial(i / (i - 3).abs(), 1),
}


def error_of(call, device, last):
    x, i = torch.linspace(0.2, 1, 12).view(3, 4), torch.tensor([1, last])
    try:
        call(x.to(device), i.to(device))
    except (IndexError, RuntimeError) as error:
        return error
    return None


@pytest.fixture
def guarded(torch_device, monkeypatch):
    monkeypatch.setattr(asserts, "asserts_on", lambda device: device.type == torch_device)
    return torch_device


@pytest.mark.parametrize("name", CALLS)
def test_what_the_cpus_kernel_refuses_is_refused_before_the_kernel_runs(guarded, name):
    cases = list(itertools.product((torch.no_grad, torch.inference_mode), range(-5, 6)))
    expected = [error_of(CALLS[name], "cpu", last) is not None for _, last in cases]
    found = []
    for mode, last in cases:
        with mode(), asserts.checking(nn.Module(), [torch.ones(1, device=guarded)]):
            found.append(error_of(CALLS[name], guarded, last))
        torch.ones(1, device=guarded).item()
    assert [error is not None for error in found] == expected
    assert any(expected) and not all(expected)
    raisers = {traceback.extract_tb(e.__traceback__)[-1].filename for e in filter(None, found)}
    assert raisers == {asserts.__file__} or name == "one_hot"  # on the CPU, it looks first


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, words):
        return self.table(words).sum()


SAID = "index 21 is out of range for an axis of size 10"


def test_inference_outlives_an_index_beyond_a_table(debug, guarded):
    model, words = Lookup().to(guarded), torch.tensor([1, 2], device=guarded)
    session = debug(model, words, target="torch", device=guarded)
    report = session.check([words + 20, words])
    assert [row.ok for row in report.rows] == [False, True] and SAID in report.skipped[0]
    with pytest.raises(gdebug.ModelError, match=SAID):
        session.configure(inputs=words + 20)
    assert model(words).isfinite()


def test_training_outlives_an_index_beyond_a_table(debug, guarded):
    model, words = Lookup().to(guarded), torch.tensor([1, 2], device=guarded)
    session = debug(model, words + 20, train=True, device=guarded)
    for work in (session.run().resume, session.profile, session.compare):
        with pytest.raises(gdebug.RunError, match=SAID):
            work()
    with pytest.raises(gdebug.RunError, match="out of range"):
        session.memory().measured()
    assert model(words).isfinite()


def test_a_compiled_part_is_still_compiled_afterwards(debug, guarded):
    graphs, model = [], Lookup().to(guarded)
    model.table = torch.compile(model.table, backend=lambda graph, _: graphs.append(graph) or graph)
    words = torch.tensor([1, 2], device=guarded)
    assert debug(model, words, target="torch", device=guarded).compare().ok
    model(words)
    assert len(graphs) == 1
