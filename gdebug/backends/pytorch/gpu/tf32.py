"""Which ops PyTorch's present settings run in TF32."""

from collections.abc import Iterable
from typing import Any

import torch

from gdebug.backends.tf32 import in_tf32
from gdebug.graph.model import Trait


def tf32_on(devices: Iterable[torch.device]) -> Trait:
    cards = {device for device in devices if device.type == "cuda"}
    if not any(torch.cuda.get_device_capability(card) >= (8, 0) for card in cards):
        return Trait.NONE
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    products = Trait.MULTIPLIES | Trait.CONVOLVES if _asks(matmul) else Trait.NONE
    convolutions = Trait.CONVOLVES if _asks(getattr(cudnn, "conv", cudnn)) else Trait.NONE
    return in_tf32("cuda", products | convolutions)


def _asks(settings: Any) -> bool:
    """From torch 2.9 on, reading `allow_tf32` is an error once `fp32_precision` was set."""
    precision = getattr(settings, "fp32_precision", None)
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")
