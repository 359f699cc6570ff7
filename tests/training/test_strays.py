"""A run without data leaves nothing fake where the model's code can find it again."""

import functools
import threading
import weakref
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
import torch
from torch import nn

TABLES, SEEN, SHIFT, MEAN = {}, [], None, torch.zeros(())


@functools.lru_cache
def positions(length):
    return torch.arange(length).float().sin()[:, None]


def scale(kept={}):  # noqa: B006
    return kept.setdefault("scale", torch.ones(()))


def remember(_module, _inputs, output):
    SEEN.append(output.detach())


class Caching(nn.Linear):
    shared = None

    def forward(self, x):
        global SHIFT, MEAN  # noqa: PLW0603
        SHIFT = torch.ones(4) if SHIFT is None else SHIFT
        Caching.shared = torch.ones(4) if Caching.shared is None else Caching.shared
        self.helper.last = x + 1
        table = TABLES.setdefault(len(x), (torch.ones(len(x), 1), "ones"))[0]
        y = super().forward(x + positions(len(x)) + table + SHIFT + Caching.shared) * scale()
        MEAN = 0.9 * MEAN + 0.1 * y.detach().mean()
        return y.square().mean()


@pytest.mark.parametrize(
    "options", [{"train": True}, {"target": "torch"}, {"target": "onnx"}], ids=str
)
@pytest.mark.slow
def test_caches_and_globals_hold_real_tensors_and_training_learns(debug, options):
    model, x = Caching(4, 4), torch.randn(6, 4)
    model.helper = SimpleNamespace()
    model.register_forward_hook(remember)
    session = debug(model, x, **options)
    if options.get("train"):
        str(session.recompute)  # it records again, at other sizes
    assert type(getattr(model.helper, "last", x)) is torch.Tensor
    for rows in (6, 5):
        model(x[:rows]).backward()
    held = [*SEEN, SHIFT, MEAN, Caching.shared, scale(), positions(5), model.weight.grad]
    assert {type(t) for t in (*held, *(table for table, _ in TABLES.values()))} == {torch.Tensor}


class Slotted:
    __slots__ = ("table",)


def in_attribute(place):
    if not hasattr(place, "table"):
        place.table = torch.ones(4)
    return place.table


def growing(place):
    if place.length < 4:
        place.length, place.table = 4, torch.ones(4)
    return place.table


def in_variable(place):
    if place.get() is None:
        place.set(torch.ones(4))
    return place.get()


@pytest.mark.parametrize(
    ("place", "table_in"),
    [
        (Slotted(), in_attribute),
        (threading.local(), in_attribute),
        (weakref.WeakKeyDictionary(), lambda place: place.setdefault(Slotted, torch.ones(4))),
        (ContextVar("table", default=None), in_variable),
        (SimpleNamespace(length=1, table=torch.zeros(1)), growing),
    ],
)
def test_a_table_is_built_anew_wherever_it_is_kept(debug, place, table_in):
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda _module, _inputs, y: (y * table_in(place)).sum())
    debug(model, torch.ones(4), train=True)
    assert table_in(place).tolist() == [1, 1, 1, 1]
