"""Plain PyTorch code that checkpoints some layers."""

from collections.abc import Sequence

from gdebug.backend.planner import Checkpointing, Point
from gdebug.tables import format_bytes, format_flops


def checkpoint_code(nearest: Checkpointing, plan: Point, caveats: Sequence[str]) -> str:
    costs = [
        f"# {who}: peak {format_bytes(it.peak_bytes)}, {format_flops(it.extra_flops)} extra"
        for who, it in (("Predicted", nearest), ("The plan", plan))
    ]
    lines = [
        "from functools import partial",
        "from torch.utils.checkpoint import checkpoint",
        "",
        *caveats,
        f"for name in {_listing(nearest.layers)}:",
        "    layer = model.get_submodule(name)",
        "    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)",
    ]
    return "\n".join([*costs, *lines])


def _listing(names: Sequence[str]) -> str:
    stem = names[0].removesuffix("0")
    if len(names) > 2 and list(names) == [f"{stem}{at}" for at in range(len(names))]:
        return f'[f"{stem}{{at}}" for at in range({len(names)})]'
    quoted = [f'"{name}"' for name in names]
    if len(names) <= 2:
        return f"[{', '.join(quoted)}]"
    return "[\n" + "".join(f"    {name},\n" for name in quoted) + "]"
