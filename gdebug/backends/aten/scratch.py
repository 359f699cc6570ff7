"""The memory that a kernel takes while it runs, beyond its inputs and its result."""

import math
from functools import lru_cache
from itertools import pairwise

import torch
from torch import fx

from gdebug.backends.aten import ops
from gdebug.backends.aten.shapes import Form, form_of
from gdebug.backends.pytorch.private import uses_onednn


def scratch_bytes(node: fx.Node) -> int:
    target, args = node.target, node.args
    if steps := getattr(target, "steps", None):  # a fused chain, which begins with its layer
        target = steps[0].target
        args = tuple(args[int(a.name)] if hasattr(a, "name") else a for a in steps[0].args)
    if ops.name_of(target) == "matmul":
        return sum(form.nbytes for form in map(form_of, args) if form and not _has_one_batch(form))
    if ops.name_of(target) == "cross_entropy_loss" and (logits := form_of(args[0])):
        return logits.nbytes  # their log-softmax
    if ops.name_of(target) not in ("conv1d", "conv2d", "conv3d", "convolution"):
        return 0
    given = ops.by_name(target, args, node.kwargs)
    x, weight, result = form_of(given["input"]), form_of(given["weight"]), form_of(node)
    if x is None or weight is None or result is None or given.get("transposed"):
        return 0
    return _predicted(x, weight, result, tuple(given.get("stride", [1])), given.get("groups", 1))


def _has_one_batch(form: Form) -> bool:
    """Whether the batch axes can be viewed as one. If not, a batched product copies the operand."""
    axes = [pair for pair in zip(form.shape[:-2], form.stride, strict=False) if pair[0] > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


@lru_cache(maxsize=1024)
def _predicted(x: Form, weight: Form, result: Form, stride: tuple[int, ...], groups: int) -> int:
    """oneDNN reorders the input and the weight into a blocked layout, and the result out of it."""
    if x.device.type != "cpu" or not uses_onednn(x.shape, weight.shape, x.dtype, stride, groups):
        return 0
    if not result.is_contiguous():  # channels-last is read and written as it is
        return weight.nbytes
    reordered = weight.nbytes + (x.nbytes if x.shape[1] > 3 else 0)
    if set(weight.shape[2:]) == {1} and max(stride) > 1:  # each thread subsamples one picture
        positions = math.prod(result.shape[2:])
        reordered += torch.get_num_threads() * x.shape[1] * positions * x.dtype.itemsize
    return max(reordered, result.nbytes)
