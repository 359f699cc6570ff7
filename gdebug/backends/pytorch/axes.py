"""Which axes of a call's tensors a name such as "seq" means, and the call at other sizes."""

import math
from collections.abc import Collection, Mapping

import torch

from gdebug.backend.samples import DimensionError
from gdebug.backends.pytorch.modules import Call
from gdebug.errors import InputError
from gdebug.limits import Limits, check_inputs

_USUAL_AXES = {"batch": 0, "seq": 1, "len": 1, "time": 1, "token": 1, "height": -2, "width": -1}
Axes = list[dict[int, str]]
"""For each tensor of a call, the names of some of its axes."""


def _usual_axis(name: str) -> int | None:
    return next((axis for word, axis in _USUAL_AXES.items() if word in name.lower()), None)


def is_spatial(name: str) -> bool:
    return _usual_axis(name) in (-2, -1)


def dynamic_axes(call: Call, dims: Mapping[str, int]) -> Axes:
    """For each tensor of the call, the axes that `dims` names.

    `batch` is the first axis. Another name is its usual axis if that has the given size, else
    the axes that do have it, else its usual axis, to be resized.
    """
    shapes = [tuple(tensor.shape) for tensor in call.tensors()]
    axes: Axes = [{} for _ in shapes]
    for name, size in sorted(dims.items(), key=lambda pair: "batch" not in pair[0].lower()):
        free = [(t, a) for t, s in enumerate(shapes) for a in range(len(s)) if a not in axes[t]]
        usual = _usual_axis(name)
        if is_spatial(name) and any(len(shape) > 3 for shape in shapes):
            free = [(t, a) for t, a in free if a]  # beside images, a first axis is their batch
        at_usual = [(t, a) for t, a in free if usual in (a, a - len(shapes[t]))]
        by_size = [(t, a) for t, a in free if shapes[t][a] == size]
        like_first = [
            (t, a) for t, a in at_usual if shapes[t][a] == shapes[at_usual[0][0]][at_usual[0][1]]
        ]
        exact = [place for place in at_usual if place in by_size]
        chosen = exact or (like_first if usual == 0 else by_size or like_first)
        if not chosen:
            raise InputError(
                f'dims gives "{name}" the size {size}, but no free axis of the inputs '
                f"({', '.join(str(list(shape)) for shape in shapes)}) has it. Give the size that "
                "the axis has in the example, or export with torch.export and pass that."
            )
        for tensor, axis in chosen:
            axes[tensor][axis] = name
    return axes


def swept_axes(call: Call, names: Collection[str], known: Mapping[str, int]) -> Axes:
    """For names whose size is swept, and so tells no axis, unless `known` has the example's."""
    if names and (inside := call.first_inside()):
        raise DimensionError(
            f"Tensors inside objects, such as {inside}, cannot be resized. Pass them in a dict or "
            "a tuple, or make a sample of each size yourself."
        )
    for name in names:
        if name not in known:
            try:
                dynamic_axes(call, {name: -1})
            except InputError:
                raise DimensionError(
                    f'dims names "{name}", which tells no axis of the inputs. Use batch, seq, '
                    f'height or width, or open the model with dims={{"{name}": N}}, where N is '
                    "the size that the axis has in the example."
                ) from None
    return dynamic_axes(call, {**known, **{name: -1 for name in names if name not in known}})


def usual_dims(call: Call) -> dict[str, int]:
    """The batch, and the sequence if the first input looks like one."""
    first = next((tensor for tensor in call.tensors() if tensor.ndim), None)
    if first is None or not first.numel():
        return {}
    is_sequence = first.ndim == (3 if first.is_floating_point() else 2)
    return {"batch": first.shape[0]} | ({"seq": first.shape[1]} if is_sequence else {})


def widened(call: Call, axes: Axes) -> Call:
    """The call with 2 for each dynamic size of 1, which the exporter would take as fixed."""
    remaining = iter(axes)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        for axis in next(remaining):
            if tensor.shape[axis] == 1:
                tensor = torch.cat([tensor, tensor], axis)
        return tensor.clone()

    return call.map(widen)


def resized(
    call: Call,
    dims: Mapping[str, int],
    like: Mapping[str, int] | None = None,
    limits: Limits | None = None,
) -> Call:
    """The call, with its tensors repeated or cut along the axes that `dims` names.

    `like` has the sizes that those axes have now, where they are known.
    """
    return resized_along(call, dynamic_axes(call, like or dims), dims, limits)


def resized_along(
    call: Call, axes: Axes, dims: Mapping[str, int], limits: Limits | None = None
) -> Call:
    """Without `limits`, the sizes are gdebug's own and not the user's."""
    planned = {}
    for at, (tensor, names) in enumerate(zip(call.tensors(), axes, strict=True)):
        shape = [dims.get(names.get(axis, ""), size) for axis, size in enumerate(tensor.shape)]
        if shape != list(tensor.shape) and not tensor.is_meta:
            nbytes = math.prod(max(size, 1) for size in shape) * tensor.dtype.itemsize
            planned[f"input {at}"] = shape, nbytes
    if limits:
        check_inputs(planned, limits)
    remaining = iter(axes)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        for axis, name in next(remaining).items():
            if name in dims and not tensor.shape[axis]:
                tensor = tensor.new_zeros(
                    *tensor.shape[:axis], dims[name], *tensor.shape[axis + 1 :]
                )
            elif name in dims:
                rows = torch.arange(dims[name], device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, rows)
        return tensor

    return call.map(resize)
