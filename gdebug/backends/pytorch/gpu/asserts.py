"""Refusing the inputs that a GPU's kernels answer with a device assert.

After one, every call of the user's process fails, and the weights on the card are lost. An index
beyond a table is enough, so it gets the error that it would get on the CPU.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gdebug.backends.pytorch import ops, private

_Given = Mapping[str, Any]


def asserts_on(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _within(index: torch.Tensor, size: int, wraps: bool = False) -> None:
    if index.numel() and not index.is_floating_point():
        for end in torch.stack(torch.aminmax(index)).tolist():
            if not -size * wraps <= end < size:
                raise IndexError(f"index {end} is out of range for an axis of size {size}")


def _along(given: _Given, wraps: bool = False) -> None:
    _within(given["index"], (given["self"].shape or (1,))[given["dim"]], wraps)


def _subscripts(given: _Given) -> None:
    sizes = iter(given["self"].shape)
    if all(index is None or index.numel() for index in given["indices"]):
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            covered = [next(sizes, 0) for _ in range(index.ndim if is_mask else 1)]
            if index is not None and not is_mask:
                _within(index, covered[0], wraps=True)


def _classes(given: _Given) -> None:
    scores, target = given["self"], given["target"]
    if not target.is_floating_point():
        counted = target.masked_fill(target == given.get("ignore_index", -100), 0)
        _within(counted, scores.shape[min(scores.ndim - 1, 1)])


def _hot(given: _Given) -> None:
    count = given["num_classes"]
    _within(given["self"], count if count >= 0 else torch.iinfo(torch.int64).max)


def _require(holds: Any, sentence: str) -> None:
    if not torch.as_tensor(holds).all():
        raise RuntimeError(sentence)


def _probabilities(*given: Any) -> None:
    for each in given:
        _require((each >= 0) & (each <= 1), "a probability is NaN, or not between 0 and 1")


def _weights(given: _Given) -> None:
    weights = given["self"]
    _require(weights.isfinite() & (weights >= 0), "a probability is NaN, Inf or below 0")
    _require(weights.sum(-1) > 0, "the probabilities of a row sum to 0")


def _enough(given: _Given) -> None:
    picked = given["mask"] & torch.ones_like(given["self"], dtype=torch.bool)
    _require(picked.sum() <= given["source"].numel(), "the mask picks more than the source holds")


_RULES: Mapping[str, Callable[[_Given], None]] = {
    "embedding embedding_bag _embedding_bag _embedding_bag_forward_only": lambda given: _within(
        given["indices"], len(given["weight"])
    ),
    "embedding_renorm": lambda given: _within(given["indices"], len(given["self"]), wraps=True),
    "index_select gather scatter scatter_add scatter_reduce index_add index_copy "
    "index_reduce": _along,
    "index_fill": lambda given: _along(given, wraps=True),
    "take put": lambda given: _within(given["index"], given["self"].numel(), wraps=True),
    "index _unsafe_index index_put _index_put_impl _unsafe_index_put": _subscripts,
    "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward "
    "multi_margin_loss": _classes,
    "one_hot": _hot,
    "max_unpool2d max_unpool3d": lambda given: _within(
        given["indices"], math.prod(given["output_size"])
    ),
    "masked_scatter": _enough,
    "binary_cross_entropy": lambda given: _probabilities(given["self"], given["target"]),
    "bernoulli": lambda given: _probabilities(given.get("p", given["self"])),
    "multinomial": _weights,
    "poisson": lambda given: _require(given["self"] >= 0, "a rate is NaN or below 0"),
    "_assert_async": lambda given: _require(
        given["self"], given.get("assert_msg", "an assertion fails")
    ),
}
_BY_OP = {name: rule for names, rule in _RULES.items() for name in names.split()}


def check(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """It waits for the device, so a call that is timed goes without."""
    rule = _BY_OP.get(ops.name_of(op).removesuffix("_"))
    if rule and getattr(op, "namespace", "") == "aten":
        tensors = [t for t in private.pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        is_dense = all(t.layout == torch.strided and not t.is_nested for t in tensors)
        is_real = is_dense and all(map(private.has_elements, tensors))
        if is_real and any(asserts_on(tensor.device) for tensor in tensors):
            defaults = {a.name: a.default_value for a in private.schema_of(op).arguments}
            with private.plain_dispatch(), torch.no_grad():
                rule(defaults | ops.by_name(op, args, kwargs))


class _Checks(private.TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        check(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def checking(module: torch.nn.Module, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
    """Around a call of the user's module."""
    with contextlib.ExitStack() as stack:
        if any(asserts_on(tensor.device) for tensor in (*inputs, *module.parameters())):
            # Under a dispatch mode, Dynamo would give up for good on each function that it met.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_Checks())  # type: ignore[no-untyped-call]
        yield
