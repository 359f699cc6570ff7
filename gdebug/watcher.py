"""`gdebug.watch`: catching the step of a training loop that goes wrong."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gdebug.api import debug
from gdebug.errors import SetupError
from gdebug.session import Session

if TYPE_CHECKING:
    from gdebug.backends.pytorch.watching.watch import LoopWatch

_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


class Watcher:
    """Watches while it is entered, and keeps the failing micro-batch afterwards."""

    def __init__(self, loop: "LoopWatch") -> None:
        self._loop = loop

    def __enter__(self) -> "Watcher":
        self._loop.start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._loop.stop(error)

    @property
    def steps(self) -> int:
        """How many updates the optimizer has made under watch."""
        return self._loop.steps

    @property
    def batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword inputs of the failing micro-batch."""
        failed = self._loop.failed()
        return failed.args, failed.kwargs

    def debug(
        self, loss: Callable[[Any], Any] | None = None, *, micro_batch: int | None = None
    ) -> Session:
        """A training session on the failing micro-batch. Each of its runs has the random state,
        the autocast precision, the modes and the small buffers that the model had then.

        `loss` is a function from the model's outputs to the loop's loss, as for `gdebug.debug`.
        `micro_batch` picks another of those that the error names.
        """
        failed = self._loop.failed(micro_batch)
        return debug(
            self._loop.model,
            failed,
            train=True,
            loss=loss,
            device=str(failed.device),
            precision=_PRECISIONS.get(str(failed.autocast), "fp32"),
        )

    def __repr__(self) -> str:
        return f"<gdebug.Watcher: {self.steps} steps>"


def watch(model: Any, optimizer: Any) -> Watcher:
    """`with gdebug.watch(model, optimizer) as watcher:` around a training loop.

    `optimizer.step()` raises `RunError` instead of applying a gradient that holds NaN or Inf.
    After that, or after running out of memory, `watcher.debug()` opens the micro-batch at fault.
    """
    try:
        from gdebug.backends.pytorch.watching.watch import LoopWatch
    except ImportError as error:
        raise SetupError(f"watch needs PyTorch: `pip install torch`. {error}") from None
    return Watcher(LoopWatch(model, optimizer))
