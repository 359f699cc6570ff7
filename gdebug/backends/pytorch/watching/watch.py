"""Watching a training loop, to stop it before a non-finite update and keep the batch at fault."""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.outputs import tensors_of
from gdebug.backends.pytorch.watching.moment import MicroBatch, Moment, Place, stateful_attributes
from gdebug.errors import RunError, UsageError

_MOST_BATCHES = 1024
"""Of one step. A loop whose optimizer never steps must not fill the memory."""
_UNSEEN = (
    "No batch was seen: call the module that is watched, not its forward, and not under torch.func "
    "or a reentrant checkpoint."
)
_SMALL = 16384
"""Elements of a gradient that is quicker to copy than to sum by a call of its own."""


@dataclass
class _Seen:
    batch: MicroBatch
    output: torch.Tensor | None = None
    """The sum of its first differentiable output."""
    norm: torch.Tensor | float | None = None
    """Of all gradients, after its backward pass."""
    had_backward: bool = False

    def note_backward(self, _gradient: torch.Tensor) -> None:
        self.had_backward = True


class LoopWatch:
    """Hooks on a model and its optimizer. Nothing is read from the device until the step."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer  # accelerate and Lightning wrap it
        if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise UsageError(f"watch takes a plain torch.nn.Module, not {type(model).__name__}.")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"watch takes a torch optimizer, not {type(optimizer).__name__}.")
        self._called, self._optimizer = model, optimizer
        while isinstance(model, _WRAPPERS) or hasattr(model, "_orig_mod"):
            model = model.module if isinstance(model, _WRAPPERS) else getattr(model, "_orig_mod")  # noqa: B009
        self.model: torch.nn.Module = model
        self.steps = 0
        self._seen: deque[_Seen] = deque(maxlen=_MOST_BATCHES)
        self._failed: MicroBatch | None = None
        self._suspects: dict[int, MicroBatch] = {}
        """By their number in the step that was stopped."""
        self._was_stopped = False
        self._versions: list[int] = []
        self._hooks: list[Any] = []

    def start(self) -> None:
        if self._hooks:
            raise UsageError("This watcher is watching already.")
        self._parts = list(self.model.modules())
        trained = (p for group in self._optimizer.param_groups for p in group["params"])
        self._narrow = [p for p in trained if p.dtype == torch.float16 and p.requires_grad]
        self._seen.clear()
        self._attributes, self._calls = list[Place](), 0
        hook = _Uncopied(self._before_forward), _Uncopied(self._after_forward)
        self._hooks = [
            self._called.register_forward_pre_hook(hook[0], prepend=True, with_kwargs=True),
            self._called.register_forward_hook(hook[1], always_call=True),
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]
        private.leave_out_of_copies(self._called, _Uncopied)

    def stop(self, error: BaseException | None) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        private.leave_out_of_copies(self._called, _Uncopied)
        if error is not None and _is_out_of_memory(error) and self._seen:
            self._keep(self._seen[-1].batch)
            error.add_note("gdebug kept the batch: watcher.debug() opens a session on it.")
        if error is None and self.steps and not self._failed and (name := self._spoiled()):
            warnings.warn(
                f'"{name}" holds NaN or Inf, though all gradients were finite. Look at the '
                "learning rate and the optimizer's state.",
                stacklevel=3,
            )

    def failed(self, number: int | None = None) -> MicroBatch:
        """Else the last one of a step that was never finished, as after any other error."""
        if self._failed is None and not self._seen:
            finished = f"{self.steps} steps were watched, and each finished."
            raise UsageError(
                _UNSEEN if self._was_stopped else f"There is no failing batch: {finished}"
            )
        if number is not None and number not in self._suspects:
            kept = ", ".join(map(str, self._suspects)) or "only the last, so leave it out"
            raise UsageError(f"micro_batch={number!r} is not among those that were kept: {kept}.")
        if self._failed and self._versions != self._weight_versions():
            warnings.warn(
                "The weights have changed since that step, so it may no longer go wrong.",
                stacklevel=3,
            )
        batch = self._suspects[number] if number else self._failed or self._seen[-1].batch
        if inside := Call(batch.args, batch.kwargs).first_inside():
            warnings.warn(
                f"Tensors inside objects, such as {inside}, were not kept. The step has what they "
                "hold now, so it may be another than the one that went wrong.",
                stacklevel=3,
            )
        return batch

    def _keep(self, batch: MicroBatch) -> None:
        self._failed, self._versions, self._suspects = batch, self._weight_versions(), {}

    def _weight_versions(self) -> list[int]:
        return [private.version_of(parameter) for parameter in self.model.parameters()]

    def _trained(self) -> list[torch.Tensor]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.grad is not None]

    def _gradients(self) -> list[torch.Tensor]:
        found = (p.grad for group in self._optimizer.param_groups for p in group["params"])
        return [g.coalesce().values() if g.is_sparse else g for g in found if g is not None]

    def _before_forward(self, _module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled() or private.running_autograd_node() is not None:
            return
        if private.is_under_torch_func():  # its tensors do not outlive the transform
            return
        if self._seen and self._seen[-1].had_backward and self._seen[-1].norm is None:
            if gradients := self._gradients():
                self._seen[-1].norm = _norm(gradients)
            else:  # the loop dropped that step, as a GradScaler does
                self._seen.clear()
        call = Call(args, kwargs)
        devices = {tensor.device for tensor in call.tensors()}
        device = next((p.device for p in self.model.parameters()), torch.device("cpu"))
        is_cast = torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_cast else None
        self._calls += 1
        if self._calls.bit_count() == 1:  # a state may be None at first; looking is slow
            self._attributes = stateful_attributes(self._parts)
        moment = Moment.now(self._parts, {device, *devices}, self._attributes)
        self._seen.append(_Seen(MicroBatch(args, kwargs, moment, device, autocast)))
        call = call.copy()  # after it is noted, since this too can run out of memory
        self._seen[-1].batch = MicroBatch(call.args, call.kwargs, moment, device, autocast)

    def _after_forward(self, _module: Any, _args: Any, output: Any) -> None:
        if not torch.is_grad_enabled() or not self._seen or self._seen[-1].output is not None:
            return
        if private.is_under_torch_func():
            return
        seen, error = self._seen[-1], sys.exc_info()[1]
        if output is None and error is not None and _is_out_of_memory(error):
            self._keep(seen.batch)
        smooth = [tensor for tensor in tensors_of(output) if tensor.grad_fn is not None]
        for tensor in smooth:
            tensor.register_hook(seen.note_backward)  # type: ignore[no-untyped-call]
        seen.output = smooth[0].detach().sum() if smooth else None

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._check()

        def checked() -> Any:
            loss = closure()
            self._check()
            return loss

        return (args[0], checked, *args[2:]), {k: v for k, v in kwargs.items() if k != "closure"}

    def _after_step(self, *_: Any) -> None:
        self._seen.clear()
        self.steps += not getattr(self._optimizer, "found_inf", False)
        if self._narrow and not _is_finite(_norm(self._narrow)) and (name := self._spoiled()):
            raise RunError(
                f'The update of step {self.steps} made "{name}" NaN or Inf, though its gradients '
                "were finite. An optimizer's eps and squares underflow in float16: keep the "
                "weights in float32 and use autocast, or use bfloat16."
            )

    def _spoiled(self) -> str | None:
        named = ((n, p) for n, p in self.model.named_parameters() if p.requires_grad)
        return next((name for name, p in named if not p.isfinite().all()), None)

    def _check(self) -> None:
        gradients = self._gradients()
        if not gradients or _is_finite(_norm(gradients)):
            return
        if getattr(self._optimizer, "found_inf", False):  # a fused optimizer skips it by itself
            return
        pairs = zip(self._trained(), gradients, strict=True)
        if bad := [parameter for parameter, g in pairs if not g.isfinite().all()]:
            raise RunError(self._report(bad))

    def _report(self, bad: Sequence[torch.Tensor]) -> str:
        names: dict[Any, str] = {p: name for name, p in self.model.named_parameters()}
        first = names.get(bad[-1], "a parameter outside the model")
        text = (
            f"Step {self.steps + 1} was stopped before its update: {len(bad)} of "
            f'{len(self._trained())} gradients hold NaN or Inf, such as that of "{first}".'
        )
        spoiled = next((name for p, name in names.items() if not p.isfinite().all()), None)
        text += f' "{spoiled}" was not finite before.' if spoiled else " The weights are whole."
        self._was_stopped = True
        if not self._seen:
            return f"{text} {_UNSEEN}"
        at, *rest = suspects = self._culprits()
        self._keep(batch := self._seen[at].batch)
        self._suspects = {each + 1: self._seen[each].batch for each in suspects}
        batch.moment.restore_buffers()
        which = f"micro-batch {at + 1} of {len(self._seen)}" if len(self._seen) > 1 else "its batch"
        if rest:
            which += (
                f". It shares its backward pass with {', '.join(str(each + 1) for each in rest)}, "
                f"so the fault may be in any of these: try debug(micro_batch={rest[0] + 1}) too"
            )
        shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        others = " Gradients are shared, so the fault may be in another rank's batch." * shared
        self._seen.clear()
        return f"{text} watcher.debug() opens a session on {which}.{others}"

    def _culprits(self) -> list[int]:
        """Among those of the backward pass after which the gradients were first not finite: the
        first whose output is not, else all."""
        seen = list(self._seen)
        start = max((at + 1 for at, it in enumerate(seen) if _is_finite(it.norm)), default=0)
        end = next((at for at in range(start, len(seen)) if seen[at].norm is not None), None)
        end = len(seen) - 1 if end is None else end
        among = range(start, end + 1)
        used = [at for at in among if seen[at].had_backward] or list(among)
        outputs = ((at, seen[at].output) for at in used)
        return [at for at, sum in outputs if sum is not None and not _is_finite(sum)][:1] or used


_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class _Uncopied:
    """A hook that torch.compile does not trace, and that copies of the model do not take along."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = torch.compiler.disable(hook)  # type: ignore[no-untyped-call]

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)


def _norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor | float:
    """Finite only if they all are. On the CPU a sum is the quickest such figure."""
    small, large = list[torch.Tensor](), list[torch.Tensor]()
    for g in gradients:
        if type(g) is not torch.Tensor or not g.is_cpu or g.dtype is torch.float16:
            return torch.nn.utils.get_total_norm(gradients)
        (small if g.numel() <= _SMALL else large).append(g)
    large += [private.flattened(small)] if small else []
    return sum(abs(piece.sum().item()) for piece in large)


def _is_finite(figure: torch.Tensor | float | None) -> bool:
    if isinstance(figure, torch.Tensor):
        return bool(figure.isfinite())
    return figure is not None and math.isfinite(figure)


def _is_out_of_memory(error: BaseException) -> bool:
    is_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_host or isinstance(error, torch.OutOfMemoryError | MemoryError)
