"""The model in eager mode: as it is, in float64, and with its roundings falling otherwise."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gdebug.backends.compile.messages import Ran
from gdebug.backends.compile.private.hooks import check_hurry
from gdebug.backends.compile.worker.model import LOSS, InputCopy, Results, SentModel
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.modules import cause_of
from gdebug.backends.pytorch.private import TorchDispatchMode, pytree
from gdebug.errors import GdebugError, ModelError
from gdebug.tensors.deviation import Tolerance, deviation

_ALIKE = Tolerance(rtol=1e-4, of_range=1e-4)


def run_eagerly(
    model: SentModel,
    inputs: Path,
    train: bool,
    mode: contextlib.AbstractContextManager[Any] | None = None,
    is_exact: bool = False,
) -> Ran:
    def work(example: InputCopy) -> Results:
        with mode or contextlib.nullcontext():
            return model.step(model.function, example, train)

    check_hurry()
    example = model.example(inputs)
    tensors = [*model.weights.values(), *example.tensors.values()] if is_exact else []
    try:
        with (
            model.surrounded(),
            torch.compiler.set_stance("force_eager"),
            _in_float64(tensors) if is_exact else contextlib.nullcontext(),
            model.calling(train),
        ):
            return model.arrays(work, inputs, example)
    except GdebugError:
        raise
    except Exception as error:
        hint = ""
        if "_OpNamespace" in str(error):
            hint = (
                "\nThe model runs in another process, which has only the custom ops of "
                "torch.library.custom_op, and of the libraries that the model's code refers to."
            )
        raise ModelError(
            f"The model fails on these inputs in PyTorch. {cause_of(error)}{hint}"
        ) from None


def run_steadily(model: SentModel, inputs: Path, train: bool) -> Ran:
    """The first time, it runs twice. A result that differs comes from a clock, or from state that
    was not put back, and would be charged to the compiler."""
    ran = run_eagerly(model, inputs, train)
    if (differentiates := LOSS in ran.results) in model.unsteady:
        return ran
    again = run_eagerly(model, inputs, train).results
    roles = tuple(
        role
        for role, data in ran.results.items()
        if role not in again or deviation(data, again[role], _ALIKE).verdict != "none"
    )
    model.unsteady[differentiates] = roles
    steady = {role: data for role, data in ran.results.items() if role not in roles}
    return replace(ran, results=steady, unsteady=roles)


def _widened(data: Any) -> Any:
    if not isinstance(data, torch.Tensor):
        return data
    return (
        data.double()
        if data.is_floating_point()
        else data.to(torch.complex128)
        if data.is_complex()
        else data
    )


@contextlib.contextmanager
def _in_float64(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    before = [tensor.data for tensor in tensors]
    try:
        torch.set_default_dtype(torch.float64)
        for tensor in tensors:
            tensor.data = _widened(tensor.data)
        yield
    finally:
        for tensor, data in zip(tensors, before, strict=True):
            tensor.data = data


class RoundingAnew(TorchDispatchMode):
    """Where an op has to round, it gives a result that other arithmetic of the same precision
    could: that for inputs one unit in the last place away. An exact result stays as it is."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)

    def _moved(self, data: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(data, torch.Tensor) or not data.is_floating_point():
            return data
        noise = torch.rand(data.shape, generator=self._generator, dtype=torch.float64) * 2 - 1
        return data.double() * (1 + noise.to(data.device) * torch.finfo(dtype or data.dtype).eps)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, ops.name_of(func)
        result = func(*args, **kwargs)
        is_pure = not (ops.may_alias(func) or ops.written(func, args, kwargs))
        is_pure &= func.namespace == "aten"  # a custom op may write, count or draw, and not say so
        if not is_pure or ops.is_random(func, args, kwargs) or "empty" in name:
            return result
        with contextlib.suppress(RuntimeError):  # it has no kernel for float64
            wide = pytree.tree_map(_widened, (args, kwargs))
            moved = pytree.tree_map(self._moved, (args, kwargs))
            results = result, func(*wide[0], **wide[1]), func(*moved[0], **moved[1])
            for own, exact, other in zip(*map(pytree.tree_leaves, results), strict=True):
                if isinstance(own, torch.Tensor) and own.is_floating_point():
                    is_rounded = (exact != own) | (own.dtype == torch.float64) & (
                        own != own.float()
                    )
                    other = self._moved(other, own.dtype)
                    own.copy_(torch.where(is_rounded & other.isfinite(), other, own))
        return result
