"""The one file that touches PyTorch's private names."""

from functools import cache
from typing import Any

import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "TorchDispatchMode", "fx_graph_cse", "pytree"]


def schema_of(target: Any) -> Any:
    """None for what is no operator: a Python function, or a higher-order op."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """It goes up with each write."""
    return 0 if tensor.is_inference() else int(tensor._version)


@cache
def has_autocast_rule(target: Any, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key))
    except (RuntimeError, AttributeError, TypeError):
        return False


def profiler_events(profiler: Any) -> list[tuple[str, int, int, int, str]]:
    """Name, start and end in nanoseconds, bytes allocated and device type of each event."""
    return [
        (e.name(), e.start_ns(), e.end_ns(), e.nbytes(), e.device_type().name.lower())
        for e in profiler.profiler.kineto_results.events()
    ]


def uses_onednn(
    shape: tuple[int, ...],
    weight: tuple[int, ...],
    dtype: torch.dtype,
    stride: tuple[int, ...],
    groups: int,
) -> bool:
    """Whether PyTorch gives this CPU convolution to oneDNN."""
    axes = len(weight) - 2
    try:
        tensors = torch.empty(shape, dtype=dtype), torch.empty(weight, dtype=dtype), None
        settings = list(stride), list(weight[2:]), [1] * axes, False, [0] * axes, groups
        return "Mkldnn" in str(torch._C._select_conv_backend(*tensors, *settings))
    except RuntimeError:
        return False
