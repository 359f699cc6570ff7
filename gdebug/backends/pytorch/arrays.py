"""numpy arrays as tensors, and the devices that they can go to."""

from typing import Any

import numpy as np
import torch

from gdebug.errors import SetupError, UsageError


def from_array(data: Any, device: torch.device | None = None) -> torch.Tensor:
    if isinstance(data, np.ndarray) and data.dtype.name.startswith(("bfloat", "float8")):
        wide = torch.tensor(data.astype(np.float32), device=device)
        return wide.to(dtype=getattr(torch, data.dtype.name))
    return torch.tensor(data, device=device)


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f'PyTorch has no device "{name}". Try cpu, cuda or mps.') from None
    try:
        found = torch.zeros(1, device=device)
        found.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(
            f'PyTorch cannot run on "{name}": {str(error).splitlines()[0]}. '
            "Install a build of torch for that device, and its driver."
        ) from None
    return found.device
