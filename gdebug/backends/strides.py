"""Copies of torch tensors that keep their gaps and repeats.

`clone` makes a slice or an expanded tensor dense. Its `contiguous` and `reshape` then copy nothing,
which is another program.
"""

from collections.abc import Sequence
from typing import Any

_GAP = 16
_SMALL_ELEMENTS = 1 << 18


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of a storage from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def compacted(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides that allow the same views, with small gaps. Empty for those of a dense tensor."""
    axes = sorted((at for at, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    new, was, now, is_dense = list(strides), 1, 1, True
    for at in axes:
        is_dense &= strides[at] == was
        if strides[at]:
            new[at] = now if strides[at] == was else now + min(now, _GAP)
            was, now = strides[at] * shape[at], new[at] * shape[at]
    return () if is_dense or 0 in shape else tuple(new)


def gaps_of(tensor: Any) -> tuple[int, ...]:
    is_plain = type(tensor).__name__ == "Tensor" and str(tensor.layout) == "torch.strided"
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_contiguous():
        return ()
    return compacted(tensor.shape, tensor.stride())


def laid_out(tensor: Any, strides: Sequence[int]) -> Any:
    own = tensor.new_zeros(span(tensor.shape, strides)).as_strided(tensor.shape, strides)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    own[distinct] = tensor[distinct]
    return own


def strided_copy(tensor: Any) -> Any:
    """Of a tensor that requires no gradient."""
    if not (strides := gaps_of(tensor)):
        return tensor.clone()
    if (length := span(tensor.shape, tensor.stride())) <= _SMALL_ELEMENTS:
        return tensor.as_strided((length,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return laid_out(tensor, strides)
