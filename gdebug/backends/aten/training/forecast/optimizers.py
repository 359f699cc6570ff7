"""What a real optimizer allocates, from its steps on fake parameters."""

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from gdebug.backend.planner import OptimizerStep
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import cause_of, tensors_in
from gdebug.backends.quiet import quiet
from gdebug.cache import Cache
from gdebug.errors import Cancelled, UsageError
from gdebug.graph.model import Graph
from gdebug.progress import check_cancelled

_NAMED: dict[str, Callable[..., Any]] = {
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw_fused": functools.partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
}
_POINTS = 48
_Shapes = tuple[tuple[tuple[int, ...], str], ...]


class OptimizerSteps:
    """Batch sizes and plans do not change the parameters, so each optimizer is run once."""

    def __init__(self) -> None:
        self._known: Cache[Any, tuple[Any, OptimizerStep]] = Cache(16)

    def of(self, graph: Graph, optimizer: Any) -> OptimizerStep | None:
        assert graph.training is not None
        if not (optimizer in _NAMED if isinstance(optimizer, str) else callable(optimizer)):
            return None
        pairs = graph.training.gradients.items()
        values = (graph.values[value] for name, value in pairs if name not in graph.inputs)
        shapes = tuple((value.sizes or (), str(value.dtype)) for value in values)
        device = getattr(graph.program, "device", torch.device("cpu"))
        on_card = bool(graph.training.planned_for) or device.type != "cpu"
        key = optimizer if isinstance(optimizer, str) else id(optimizer), shapes, on_card
        return self._known.get(key, lambda: (optimizer, _step(optimizer, shapes, on_card)))[1]


@private.outside_stand_in_modes()
def _step(given: Any, shapes: _Shapes, on_card: bool) -> OptimizerStep:
    is_named = isinstance(given, str)
    if not shapes:
        return OptimizerStep(given if is_named else "no optimizer", 0, (0,))
    mode = private.FakeTensorMode(allow_non_fake_inputs=True)
    with mode, torch.inference_mode(False):
        made = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in shapes]
        parameters = [torch.nn.Parameter(tensor) for tensor in made]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
    try:
        with _Allocations(mode) as seen, quiet("torch"):
            optimizer = (_NAMED[given] if is_named else given)(list(parameters))
            _check(optimizer, parameters)
            for group in optimizer.param_groups if on_card else ():
                is_default = group.get("foreach", False) is None and not group.get("fused")
                if is_default and not isinstance(optimizer, torch.optim.Adafactor):
                    group["foreach"] = True
            optimizer.step()
            seen.levels.clear()
            optimizer.step()
    except (Cancelled, UsageError):
        raise
    except Exception as error:
        raise UsageError(
            f"The optimizer cannot make a step on parameters without data. {cause_of(error)}"
        ) from None
    extra, count = [max(level - seen.now, 0) for level in seen.levels] or [0], _POINTS
    ends = sorted({len(extra) * at // count for at in range(count + 1)})
    points = tuple(max(extra[start:end]) for start, end in pairwise(ends))
    return OptimizerStep(given if is_named else type(optimizer).__name__, seen.now, points)


def _check(optimizer: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Before any step, which must not reach the user's own weights."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"The function gave {type(optimizer).__name__}, and no torch optimizer.")
    own = set(map(id, parameters))
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(
            "The function must make its optimizer from the parameters that it is given, and not "
            "from the model's own."
        )


class _Allocations(private.TorchDispatchMode):
    """Counts the storages that ops make. Scalars stay real, since an optimizer reads its step."""

    def __init__(self, mode: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode, self.now = mode, 0
        self.levels: list[int] = []

    def _freed(self, nbytes: int) -> None:
        self.now -= nbytes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        check_cancelled()
        given = tensors_in((args, kwargs))
        if func is torch.ops.aten._local_scalar_dense.default and types:
            return 1.0 if args[0].is_floating_point() else 0
        if not given and args and args[0]:  # it makes a tensor with a shape
            with self._mode:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        old = set(map(private.storage_id, given))
        for tensor in (t for t in tensors_in(result) if private.storage_id(t) not in old):
            storage = tensor.untyped_storage()
            self.now += storage.nbytes()
            weakref.finalize(storage, self._freed, storage.nbytes()).atexit = False
        self.levels.append(self.now)
        return result
