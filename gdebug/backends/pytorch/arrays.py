"""numpy arrays as tensors."""

from typing import Any

import numpy as np
import torch


def from_array(data: Any, device: torch.device | None = None) -> torch.Tensor:
    if isinstance(data, np.ndarray) and data.dtype.name.startswith(("bfloat", "float8")):
        wide = torch.tensor(data.astype(np.float32), device=device)
        return wide.to(dtype=getattr(torch, data.dtype.name))
    return torch.tensor(data, device=device)
