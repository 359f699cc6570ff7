"""A CUDA card's kernels on fake CPU tensors, since a CPU build of PyTorch has no fake CUDA ones.

The rules are those of PyTorch's own choice for Ampere and later. `make gpu` holds them to a card.
"""

import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.aten.training.costs import Costs
from gdebug.graph.model import Graph, Node

_aten = torch.ops.aten
IN_FLOAT32 = frozenset(
    "acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm layer_norm "  # noqa: SIM905
    "log log10 log1p log2 log_softmax logsumexp norm pow reciprocal renorm rsqrt sinh softmax "
    "softplus sum tan".split()
)
"""The ops that CUDA's autocast widens, and the CPU's does not."""
_ALIGNMENT = 8


class CardKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention":
            return _attention(*args, **kwargs)
        if func in (_dropout_of_torch, torch.dropout):
            return _dropout(*args, **kwargs)
        if name == "multi_head_attention_forward":  # a mode does not see the calls within it
            within: Any = {"scaled_dot_product_attention": _attention, "dropout": _dropout}
            with mock.patch.multiple(functional, **within):
                return func(*args, **kwargs)
        is_widened = name.removeprefix("__").removesuffix("__") in IN_FLOAT32 and args
        if is_widened and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args = [item.float() if _is_narrow(item) else item for item in args]
        return func(*args, **kwargs)


def _is_narrow(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.float16, torch.bfloat16)


_dropout_of_torch = functional.dropout


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **other: bool
) -> torch.Tensor:
    training = other.get("train", training)
    if training and 0 < p < 1 and not inplace and input.numel():
        return torch.native_dropout(input, p, True)[0]
    return _dropout_of_torch(input, p, training, inplace)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    mask, flags = attn_mask, torch.backends.cuda
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype))
    given, width = (query, key, value), query.shape[-1]
    is_dense = all(t.ndim == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in given)
    is_square = not is_causal or query.shape[-2] == key.shape[-2]
    can_flash = mask is None and _is_narrow(query) and is_square and value.shape[-1] == width <= 256
    is_aligned = all(t.shape[-1] * t.itemsize % 16 == 0 for t in given) and query.itemsize <= 4
    is_grouped = is_dense and query.shape[1] != key.shape[1]
    with torch.autocast("cpu", enabled=False):
        if is_dense and can_flash and flags.flash_sdp_enabled():  # type: ignore[no-untyped-call]
            flash = _aten._scaled_dot_product_flash_attention
            return flash(*given, dropout_p, is_causal, scale=scale)[0]
        if is_dense and is_aligned and not is_grouped and flags.mem_efficient_sdp_enabled():  # type: ignore[no-untyped-call]
            bias = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
            efficient = _aten._scaled_dot_product_efficient_attention
            return efficient(*given, bias, True, dropout_p, is_causal, scale=scale)[0]
        plain = _aten._scaled_dot_product_attention_math
        return plain(*given, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    if mask.stride(-1) == 1 and not any(step % _ALIGNMENT for step in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return functional.pad(mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]


class CardCosts(Costs):
    """No kernel is tried, and the CPU's rules do not hold."""

    def of(self, graph: Graph, try_kernels: bool) -> dict[str, tuple[int, int]]:
        return {
            name: (flops, _scratch(graph.program, graph.by_name[name]))
            for name, (flops, _) in super().of(graph, False).items()
        }


def _scratch(program: AtenProgram, node: Node) -> int:
    given = [program.forms[name] for name in node.inputs if name in program.forms]
    if node.op == "_softmax_backward_data":  # it multiplies the gradient by the result first
        return given[0].nbytes
    if node.op == "_ctc_loss_backward":  # a second table, like the forward pass's
        return given[-1].nbytes
    if not node.op.endswith("attention_backward") or given[1].dtype.itemsize > 2:
        return 0
    query, key = given[1:3]  # its gradient is summed in float32, and theirs for each of its heads
    groups = query.shape[1] // key.shape[1]
    return 2 * query.nbytes + 2 * groups * key.nbytes * (groups > 1)
