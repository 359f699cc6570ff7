"""Trying generated code on the user's model, against eager's gradients."""

import os
from collections.abc import Collection
from typing import Any

import torch

from gdebug.backend.planner import CodeTrial
from gdebug.backends.aten.training.joint import Setup
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.modules import Call, borrowed, cause_of
from gdebug.backends.pytorch.outputs import loss_of
from gdebug.backends.pytorch.private import has_elements
from gdebug.backends.pytorch.watching.moment import as_at
from gdebug.backends.quiet import quiet

_Tensors = dict[str, torch.Tensor]


def try_on_model(
    module: torch.nn.Module,
    call: Call,
    setup: Setup,
    peak_bytes: int,
    code: str,
    written: Collection[str],
) -> CodeTrial:
    """`peak_bytes` is what a plain step needs. The model is left as it was."""
    tensors = (*module.parameters(), *call.tensors())
    if not all(map(has_elements, tensors)):
        return CodeTrial(skipped="the model or its inputs have no data.")
    if any(parameter.device != setup.device for parameter in module.parameters()):
        return CodeTrial(skipped=f"the model is not on {setup.device}.")
    if setup.device.type == "cpu" and 2 * peak_bytes > host_bytes():
        return CodeTrial(skipped="a plain step needs too much of this machine's memory.")
    try:
        expected, buffers = _step(module, call, setup, "", written)
    except Exception as error:
        return CodeTrial(skipped=f"a plain step fails with {cause_of(error)}")
    try:
        actual, changed = _step(module, call, setup, code, written)
    except Exception as error:
        return CodeTrial(fault=f"a step fails with {cause_of(error)}")
    share, worst = 1e-5 if setup.autocast is None else 1e-2, 0.0
    floor = 0.1 * max((_largest(gradient) for gradient in expected.values()), default=0.0)
    for name, gradient in expected.items():
        other = actual.get(name, torch.zeros_like(gradient))
        off = _largest(other - gradient)
        is_near = off <= share * max(_largest(gradient), floor)
        if not is_near or not torch.equal(other.isfinite(), gradient.isfinite()):
            return CodeTrial(off, f"that of {name!r} is off by {off:.2g}")
        worst = max(worst, off)
    differing = [n for n, t in buffers.items() if n not in changed or not t.equal(changed[n])]
    return CodeTrial(worst, buffers=differing)


def caching_configs(module: torch.nn.Module) -> dict[str, Any]:
    """transformers' configs with the key-value cache on, by the first module that has each."""
    found: dict[int, tuple[str, Any]] = {}
    for name, part in module.named_modules():
        if getattr(config := getattr(part, "config", None), "use_cache", False):
            found.setdefault(id(config), (name, config))
    return dict(found.values())


@torch.inference_mode(False)
def _step(
    module: torch.nn.Module, call: Call, setup: Setup, code: str, written: Collection[str]
) -> tuple[_Tensors, _Tensors]:
    """The gradients, and the buffers afterwards."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    call, configs = call.copy().map(lambda t: t.to(setup.device)), caching_configs(module)
    try:
        with (
            borrowed(module, call, True, written),
            as_at(setup.moment),
            torch.enable_grad(),
            quiet(),
        ):
            exec(code, {"model": module})
            autocast = torch.autocast(setup.device.type, setup.autocast, setup.autocast is not None)
            with autocast, asserts.checking(module, call.tensors()):
                loss = loss_of(module(*call.args, **call.kwargs), setup.loss)
            found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
            buffers = {name: buffer.to_dense().clone() for name, buffer in module.named_buffers()}
    finally:
        for config in configs.values():  # the code switches it off
            config.use_cache = True
    pairs = zip(trained, found, strict=True)
    return {name: g.to_dense() for name, g in pairs if g is not None}, buffers


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def host_bytes() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return float("inf")
