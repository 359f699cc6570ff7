"""Plain PyTorch code that checkpoints some layers, tried on the model before it is handed out."""

import textwrap
import warnings
from collections.abc import Callable, Sequence

from gdebug.backend.planner import Checkpointing, CodeTrial, Point
from gdebug.graph.model import Graph
from gdebug.recompute.plan_code import listing
from gdebug.tables import format_bytes, format_flops

_PLAIN = """from functools import partial
from torch.utils.checkpoint import checkpoint

{caveats}for name in {layers}:
    layer = model.get_submodule(name)
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)"""
_CAREFUL = """from functools import partial
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


def checkpointed(forward, *args, **kwargs):
    def on_copies(*args):  # a layer may write to its input, which the repeat needs as it was
        return forward(*(a.clone() if torch.is_tensor(a) else a for a in args), **kwargs)

    with set_checkpoint_early_stop(False):  # an op may fill a tensor after autograd saved it
        return checkpoint(on_copies, *args, use_reentrant=False)


{caveats}for name in {layers}:
    layer = model.get_submodule(name)
    layer.forward = partial(checkpointed, layer.forward)"""
_TWICE = "Each layer's Python runs twice a step, with the hooks and counters in it."


def checkpoint_code(
    graph: Graph,
    nearest: Checkpointing,
    plan: Point,
    caveats: Sequence[str],
    run: Callable[[str], CodeTrial],
) -> str:
    """The plainest form that gives eager's gradients. If none does, only comments that say so."""
    # An RReLU that stops early reads unwritten memory, which can hold the right noise by chance.
    forms = [_CAREFUL] if any("rrelu" in node.op for node in graph.nodes) else [_PLAIN, _CAREFUL]
    lines = "".join(f"{line}\n" for line in caveats)
    for form in forms:
        code = form.format(caveats=lines, layers=listing(nearest.layers))
        trial = run(code)
        if not trial.fault:
            break
    else:
        problem = (
            f"torch.utils.checkpoint cannot keep this model's gradients: {trial.fault}. "
            "session.recompute.code() can, since it runs no Python twice."
        )
        warnings.warn(problem, stacklevel=3)
        return _comment(problem)
    notes = [
        f"{who}: peak {format_bytes(it.peak_bytes)}, {format_flops(it.extra_flops)} extra"
        for who, it in (("Predicted", nearest), ("The plan", plan))
    ]
    if trial.skipped:
        notes.append(f"Not checked against eager's gradients: {trial.skipped}")
    else:
        notes.append(
            f"Checked against eager's gradients on the example: largest error {trial.error:.2g}."
        )
    if trial.buffers:
        notes.append(
            f"It leaves {len(trial.buffers)} buffers unlike eager's, such as {trial.buffers[0]!r}."
        )
    return "\n".join([*map(_comment, (*notes, _TWICE)), code])


def _comment(text: str) -> str:
    """Whatever the text holds, none of it becomes code."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return "\n".join(f"# {line}" for line in textwrap.wrap(printable, 98))
