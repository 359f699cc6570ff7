"""The memory that a kernel takes while it runs, beyond its inputs and its result."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.shapes import Form, form_of
from gdebug.backends.pytorch import ops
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
    if ops.name_of(target) == "scaled_dot_product_attention":
        return _attention(ops.by_name(target, args, node.kwargs))
    if ops.name_of(target) not in ("conv1d", "conv2d", "conv3d", "convolution"):
        return 0
    given = ops.by_name(target, args, node.kwargs)
    x, weight, result = form_of(given["input"]), form_of(given["weight"]), form_of(node)
    if x is None or weight is None or result is None or given.get("transposed"):
        return 0
    return _predicted(x, weight, result, tuple(given.get("stride", [1])), given.get("groups", 1))


def _attention(given: Mapping[str, Any]) -> int:
    """A boolean mask is first made additive. The CPU's flash kernel then works block by block."""
    query, key, value, mask = (
        form_of(given.get(n)) for n in ("query", "key", "value", "attn_mask")
    )
    if query is None or key is None or value is None:
        return 0
    is_boolean = mask is not None and mask.dtype == torch.bool
    additive = mask.nbytes * query.dtype.itemsize if mask and is_boolean else 0
    if query.device.type != "cpu":
        return additive
    *batch, length, width = query.shape
    keys, item = key.shape[-2], max(query.dtype.itemsize, 4)
    is_flash = (
        all(
            len(f.shape) == 4 and f.stride[-1] == 1 and f.shape[-1] == width
            for f in (query, key, value)
        )
        and key.shape[0] == batch[0]
        and (key.shape[1] == batch[1] or given.get("enable_gqa"))
        and (mask is None or len(mask.shape) in (2, 4))
        and not given.get("dropout_p")
    )
    if not is_flash:  # the scaled query, the scores, their softmax, and which of them are -inf
        scores = math.prod(batch) * length * keys
        causal = length * keys * item if given.get("is_causal") else 0
        result = math.prod(batch) * length * value.shape[-1] * item
        return max(0, additive + causal + query.nbytes + scores * (2 * item + 1) - result)
    rows = min(length, 256 if length >= 768 else 64 if length >= 192 else 32)
    block = rows * min(keys, 512)
    narrow = block * query.dtype.itemsize if query.dtype.itemsize < item else 0
    per_thread = (block + rows * (2 + width)) * item + narrow
    log_sums = math.prod(batch) * length * item
    return additive + log_sums + torch.get_num_threads() * per_thread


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
