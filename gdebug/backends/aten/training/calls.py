"""What must be seen of a model's calls before they become ops."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from gdebug.backends.aten.training.indices import RealIndices
from gdebug.backends.aten.training.recorder import StepRecorder
from gdebug.backends.pytorch.modules import tensors_in
from gdebug.backends.pytorch.reference import Unfused

_FUSED_ON_CARDS = ("gru", "rnn_tanh", "rnn_relu")
_READS = ("tolist", "numpy", "__array__")
_SHARES = ("numpy", "__array__", "data_ptr", "__dlpack__")
_ASSIGN_DATA = vars(torch.Tensor.__base__)["data"].__set__


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


class Calls(Unfused):
    def __init__(self, recorder: StepRecorder, indices: RealIndices | None) -> None:
        self._recorder, self._indices = recorder, indices

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS and self._indices and self._indices.is_stale(args[0]):
            raise RuntimeError(f"{name}() reads values that depend on the weights")
        if func == _ASSIGN_DATA and _form(args[0]) == _form(args[1]):
            args[0].data.copy_(args[1].detach())  # no op would show `p.data = …`
            return None
        if name in _SHARES:
            self._recorder.exposure.expose(args[0])
        # Eager mode runs such a layer as one kernel, so a plan cannot name the ops seen here.
        is_fused = name == "lstm" or (name in _FUSED_ON_CARDS and not tensors_in(args)[0].is_cpu)
        with self._recorder.keys.paused() if is_fused else nullcontext():
            return super().__torch_function__(func, types, args, kwargs)
