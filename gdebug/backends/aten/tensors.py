"""Figures about torch tensors, computed on the tensor's own device."""

from typing import Any

import torch

from gdebug.backends.arrays import to_array
from gdebug.backends.aten.program import dtype_name
from gdebug.backends.pytorch.arrays import from_array
from gdebug.tensors.summary import BINS, Nonfinite, Summary, summarize

_HOST_ONLY = (torch.uint16, torch.uint32, torch.uint64)
"""PyTorch has no minimum for these."""


def to_python(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [to_python(item) for item in data]
    return None if data is None else to_array(data)


def to_tensor(data: Any, device: torch.device) -> Any:
    if isinstance(data, list):
        return [to_tensor(item, device) for item in data]
    return from_array(data, device)


def device_name(device: torch.device | str) -> str:
    return str(device).removesuffix(":0")


def device_of(data: Any) -> str:
    return device_name(getattr(data, "device", "cpu"))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.abs() if tensor.is_complex() else tensor
    return (
        tensor.double()
        if tensor.element_size() > 4 or tensor.dtype == torch.int32
        else tensor.float()
    )


def count_nonfinite(data: Any) -> Nonfinite:
    if isinstance(data, list | tuple):
        return Nonfinite(*map(sum, zip(*map(count_nonfinite, data), strict=True)))
    if isinstance(data, float):
        data = torch.tensor(data, dtype=torch.float64)
    if not isinstance(data, torch.Tensor) or not (data.is_floating_point() or data.is_complex()):
        return Nonfinite()
    real = _real(data)
    if real.sum().isfinite():
        return Nonfinite()
    return Nonfinite(
        *(int(test(real).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    )


def _histogram(finite: torch.Tensor, low: float, high: float, bins: int) -> tuple[int, ...]:
    """On CUDA, `histc` raises where the user has asked for deterministic algorithms."""
    if low == high:
        return (finite.numel(),)
    places = (finite - low).mul_(bins / (high - low)).clamp_(0, bins - 1)
    return tuple(places.to(torch.uint8).bincount(minlength=bins).tolist())


def summary_of(data: Any) -> Summary:
    if not isinstance(data, torch.Tensor) or data.numel() <= 64 or data.dtype in _HOST_ONLY:
        return summarize(to_python(data), device_of(data))
    nan, *inf = count_nonfinite(data)
    real = _real(data).reshape(-1)
    finite = real[real.isfinite()] if nan or any(inf) else real
    figures: dict[str, Any] = {}
    if finite.numel():
        low, high = (end.item() for end in finite.aminmax())
        unit = max(abs(low), abs(high)) or 1.0  # a mask's -3e38 would overflow when squared
        scaled = finite / unit
        std, mean = (figure.item() * unit for figure in torch.std_mean(scaled, correction=0))
        bins = BINS if data.is_floating_point() else int(min(BINS, high - low + 1))
        counts = _histogram(scaled, low / unit, high / unit, bins)
        figures = {"min": low, "max": high, "mean": mean, "std": std, "histogram": counts}
        if not (data.is_floating_point() or data.is_complex()):  # exact beyond 2**53
            figures |= {"min": int(data.min()), "max": int(data.max())}
    return Summary(
        dtype_name(data.dtype),
        tuple(data.shape),
        device_of(data),
        data.numel(),
        nan=nan,
        inf=sum(inf),
        zeros=int((real == 0).sum()),
        first=tuple(map(str, to_array(data.reshape(-1)[:8]))),
        **figures,
    )
