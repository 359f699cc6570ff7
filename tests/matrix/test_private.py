"""Each private name of PyTorch still does what we use it for, and a dead hook is an error."""

import contextlib

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import gdebug
from gdebug.backends.pytorch import private

aten = torch.ops.aten


def test_tensors_and_operators():
    x = torch.zeros(4)
    before = private.version_of(x)
    x[:2].add_(1)
    assert private.version_of(x) > before
    assert private.storage_id(x) == private.storage_id(x[2:]) != private.storage_id(x.clone())
    assert private.schema_of(aten.add_.Tensor).is_mutable
    assert private.schema_of(torch.add) is None
    assert private.has_autocast_rule(aten.mm.default, "cpu")
    assert not private.has_autocast_rule(aten.relu.default, "cpu")
    with private.FakeTensorMode():
        assert not private.has_elements(torch.ones(1))
        with private.plain_dispatch():
            assert private.has_elements(torch.ones(1))


def test_a_modules_own_table_is_what_it_reads():
    layer, other = nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    private.own_tensors(layer)[0]["bias"] = other
    assert layer.bias is other


def test_autograds_counters():
    seen = {}

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            seen["inside"] = private.is_in_autograd_function()
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            seen["node"] = private.running_autograd_node()
            return gradient

    x = torch.ones((), requires_grad=True)
    count = private.autograd_count()
    Noting.apply(x).backward()
    assert seen == {"inside": True, "node": count}
    assert private.running_autograd_node() is None
    with torch.no_grad():
        assert not private.is_in_autograd_function()


def test_the_profiler_reports_allocations():
    with torch.profiler.profile(profile_memory=True) as profiler:
        assert private.is_profiling()
        torch.empty(1000, dtype=torch.uint8)
    assert not private.is_profiling()
    assert ("[memory]", 1000, "cpu") in [(e[0], *e[3:]) for e in private.profiler_events(profiler)]


def test_the_choice_of_a_library():
    convolution = (8, 16, 32, 32), (16, 16, 3, 3), torch.float32, (1, 1), 1
    assert private.uses_onednn(*convolution) == torch.backends.mkldnn.is_available()
    with private.without_fused_layers():
        assert not private.uses_onednn(*convolution)


def test_the_compiling_flag_is_set_and_cleared():
    with private.as_when_compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


def _checkpoint_by_other_names(function, *args, use_reentrant):
    return function(*args)


def test_a_checkpoint_that_bypasses_our_hook_is_an_error(debug, monkeypatch):
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", _checkpoint_by_other_names)
    with pytest.raises(gdebug.SetupError, match=r"checkpoint calls in PyTorch 2\."):
        debug(nn.Linear(2, 2), torch.ones(2), train=True, loss=torch.sum)


def test_a_compiling_flag_that_is_not_read_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: False)
    with pytest.raises(gdebug.SetupError, match="internals have changed"):
        contextlib.ExitStack().enter_context(private.as_when_compiling())
