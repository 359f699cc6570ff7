"""What a real optimizer allocates, from its steps on fake parameters."""

import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from gdebug.backend.planner import OptimizerStep
from gdebug.backends.pytorch import ops, private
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
_LEFT_OUT = (
    "The optimizer leaves out {} of the {} trained parameters, so no state is counted for those. "
    "The function may give a list of optimizers."
)
_PACKS = "The CPU's scratch space for the optimizer's 16-bit matrix products is not counted."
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
            found = (_NAMED[given] if is_named else given)(list(parameters))
            optimizers = list(found) if isinstance(found, list | tuple) and found else [found]
            left_out = _left_out(optimizers, parameters)
            for optimizer in optimizers if on_card else ():
                _take_foreach(optimizer)
            for _ in range(2):  # the first makes the state
                seen.levels.clear()
                for optimizer in optimizers:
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
    name = given if is_named else " + ".join(type(each).__name__ for each in optimizers)
    caveats = [_LEFT_OUT.format(left_out, len(parameters))] * bool(left_out)
    caveats += [_PACKS] * (seen.has_narrow_products and not on_card)
    return OptimizerStep(name, seen.now, points, tuple(caveats))


def _take_foreach(optimizer: torch.optim.Optimizer) -> None:
    """As it would on a card."""
    for group in () if isinstance(optimizer, torch.optim.Adafactor) else optimizer.param_groups:
        if group.get("foreach", False) is None and not group.get("fused"):
            group["foreach"] = True


def _left_out(optimizers: Sequence[Any], parameters: Sequence[torch.Tensor]) -> int:
    """How many parameters none of them has. No step may reach the user's own weights."""
    for given in (it for it in optimizers if not isinstance(it, torch.optim.Optimizer)):
        raise UsageError(f"The function gave {type(given).__name__}, and no torch optimizer.")
    own = set(map(id, parameters))
    taken = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    if taken - own:
        raise UsageError(
            "The function must make its optimizer from the parameters that it is given, and not "
            "from the model's own."
        )
    return len(own - taken)


class _Allocations(private.TorchDispatchMode):
    """Counts the storages that ops make. Scalars stay real, since an optimizer reads its step."""

    def __init__(self, mode: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode, self.now = mode, 0
        self.levels: list[int] = []
        self.has_narrow_products = False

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
        self.has_narrow_products |= ops.name_of(func).endswith("mm") and given[0].itemsize == 2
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
