"""`recompute.apply()`: the module that the user trains."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from gdebug.backends.aten.passes.mixed_precision import LOW
from gdebug.backends.aten.training.joint import Joint
from gdebug.backends.aten.training.schedule import Schedule
from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call, plain_attributes, trains_already
from gdebug.cache import Cache
from gdebug.errors import UsageError
from gdebug.graph.model import Graph

Prepare = Callable[[Call, torch.device, str | None], tuple[Joint, Graph]]
_MOST_SHAPES = 16


class Applied(torch.nn.Module):
    """A model that trains with a recompute plan.

    It holds the model's own parameters, buffers and submodules under their own names. In eval
    mode and under `no_grad` it just calls the model.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        example: Call,
        precision: str | None,
        planned: tuple[Joint, Graph],
        prepare: Prepare,
    ) -> None:
        super().__init__()
        private.share_contents(model, self)
        vars(self)["_model"] = model  # not as a child, which would change the names
        self._precision, self._prepare = precision, prepare
        self._follows_mode = trains_already(model)
        self._schedules: Cache[Hashable, Schedule] = Cache(_MOST_SHAPES)
        first = Schedule(*planned)
        if all(tensor.device == planned[1].program.device for tensor in model.parameters()):
            self._schedules.get(self._signature(example, precision), lambda: first)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._model, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UsageError(
            "A module with a recompute plan cannot be copied or pickled. Save its state_dict(), "
            "which is the model's own."
        )

    def train(self, mode: bool = True) -> "Applied":
        self._model.train(mode)
        self.training, self._follows_mode = mode, True
        return self

    def _signature(self, call: Call, precision: str | None) -> Hashable:
        """All that decides which ops a step runs."""

        def form(item: Any) -> Hashable:
            if not isinstance(item, torch.Tensor):
                return repr(item)
            return item.shape, item.stride(), item.dtype, item.device, item.requires_grad

        leaves, structure = private.pytree.tree_flatten((call.args, call.sorted().kwargs))
        trains = trains_already(self._model)
        return (
            precision,
            str(structure),
            str(plain_attributes(self._model)),
            *map(form, (*leaves, *self._model.parameters(), *self._model.buffers())),
            *(part.training or not trains for part in self._model.modules()),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        is_eval = self._follows_mode and not trains_already(model)
        call = Call(args, kwargs).sorted()
        tensors = (*model.parameters(), *call.tensors())
        if is_eval or not torch.is_grad_enabled() or not any(t.requires_grad for t in tensors):
            return model(*args, **kwargs)
        device, precision = tensors[0].device, self._precision
        if torch.is_autocast_enabled(device.type):
            names = {dtype: name for name, dtype in LOW.items()}
            precision = names.get(torch.get_autocast_dtype(device.type))
        schedule = self._schedules.get(
            self._signature(call, precision),
            lambda: Schedule(*self._prepare(call, device, precision)),
        )
        return schedule.run(model, call)
