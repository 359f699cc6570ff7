"""Masks and positions keep their real values in a recording on fake tensors.

Libraries choose an attention kernel by those values, and take another branch where they have none.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gdebug.backends.pytorch import ops, private
from gdebug.backends.pytorch.gpu import asserts
from gdebug.backends.pytorch.modules import tensors_in

_aten = torch.ops.aten
_MOST_BYTES = 64 << 20
_HIGH_DRAW = 0.9999
_READS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def is_index(tensor: torch.Tensor) -> bool:
    is_smooth = tensor.is_floating_point() or tensor.is_complex()
    return not is_smooth and tensor.layout == torch.strided and tensor.nbytes <= _MOST_BYTES


class RealIndices(private.TorchDispatchMode):
    """Inside a fake mode, runs for real each op that makes integers or flags from real tensors."""

    def __init__(self, stands_alone: bool) -> None:
        """`stands_alone`: no real step can follow. A layer that a draw might skip is then run, and
        an index beyond its table is an error."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._stands_alone = stands_alone
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()
        """Real storages that something fake was written to."""
        self._own: weakref.WeakSet[Any] = weakref.WeakSet()

    def copy_of(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        made = tensor.detach().to(device, copy=True)
        self._own.add(made.untyped_storage())
        return made

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._own

    def is_stale(self, tensor: torch.Tensor) -> bool:
        return self._is_own(tensor) and tensor.untyped_storage() in self._stale

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return self._is_own(tensor) and not self.is_stale(tensor)

    def _check_rows(self, count: int, rows: torch.Tensor) -> None:
        with private.plain_dispatch():
            if self._is_known(rows) and rows.numel() and (last := int(rows.max())) >= count:
                raise IndexError(f"index {last} is beyond an embedding of {count} rows")

    def _ctc(self, name: str, args: Sequence[Any]) -> Any:
        """The CTC loss has no fake kernel, since the longest target sets the size of its table."""
        if name == "_ctc_loss_backward":
            return args[1].new_empty(args[1].shape)
        if name != "_ctc_loss" or not all(map(self._is_known, tensors_in(args[3]))):
            return None
        with private.plain_dispatch():
            longest = int(max(args[3]))
        frames, batch, _ = args[0].shape
        return args[0].new_empty(batch), args[0].new_empty(batch, frames, 2 * longest + 1)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)
        if self._stands_alone and func is _aten.rand.default and not args[0]:
            with private.plain_dispatch():
                return self.copy_of(torch.tensor(_HIGH_DRAW), torch.device("cpu"))
        if self._stands_alone and func is _aten.embedding.default:
            self._check_rows(len(args[0]), args[1])
        if func is _aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            return _grouped_product(*args, **kwargs)
        if self._stands_alone and (found := self._ctc(ops.name_of(func), args)) is not None:
            return found
        given, written = tensors_in((args, kwargs)), ops.written(func, args, kwargs)
        is_literal = func is _aten.lift_fresh_copy.default and is_index(given[0])
        is_known = all(map(self._is_known, given)) and not ops.is_random(func, args, kwargs)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        needs_data = written or any(tag in func.tags for tag in _READS_DATA)
        if not (is_literal or (is_known and needs_data) or (is_view and self._is_own(args[0]))):
            result = func(*args, **kwargs)
            if own := [tensor for tensor in written if self._is_own(tensor)]:
                self._stale.update(tensor.untyped_storage() for tensor in own)
                return own[0] if isinstance(result, torch.Tensor) else result
            made = tensors_in(result)
            if not (
                is_known and made and all(is_index(t) and t.device.type != "meta" for t in made)
            ):
                return result
        with private.plain_dispatch():
            asserts.check(func, args, kwargs)
            result = func(*args, **kwargs)
        self._own.update(t.untyped_storage() for t in tensors_in(result) if not is_view)
        return result


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *more: Any, **named: Any) -> Any:
    """The experts' product. Its fake kernel takes only bfloat16, and the real ones take more."""
    narrow = _aten._grouped_mm(left.bfloat16(), right.bfloat16(), *more, **named)
    return left.new_empty(narrow.shape)
