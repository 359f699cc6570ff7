"""Whether a backward pass in Python gets the draws back that a compiled forward pass had.

A checkpoint of the user's own sets the generator back, and draws again. That gives the same numbers
only if the compiled graph drew as eager mode does, and so left the generator in the same state.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from gdebug.backends.compile.messages import Asked, Level
from gdebug.backends.compile.private.inductor import Unit
from gdebug.backends.compile.worker.calling import Driver, Program, Slot
from gdebug.backends.compile.worker.model import InputCopy, Results
from gdebug.backends.pytorch.private import TorchDispatchMode
from gdebug.backends.pytorch.randomness import random_state


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.steps: dict[bytes, bytes] = {}
        """A generator's state before each draw → its state after it."""

    def _state(self, generator: torch.Generator | None) -> bytes:
        state = generator.get_state() if generator else random_state(self._device)
        return bytes(state.numpy())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs or {})
        generator = (kwargs or {}).get("generator")
        before, result = self._state(generator), op(*args, **kwargs or {})
        if (after := self._state(generator)) != before:
            self.steps[before] = after
        return result


class _Listener(Driver):
    def __init__(self, device: torch.device, backward_pass: ExitStack) -> None:
        self._device, self._backward_pass = device, backward_pass

    def begin(self, example: InputCopy) -> None:
        self.in_graphs, self.in_backward = _Draws(self._device), _Draws(self._device)

    def visit(
        self, callee: Slot | Unit, args: list[Any], run: Callable[[list[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        with self.in_graphs:
            return run(args)

    def forward(self, results: Results) -> None:
        self._backward_pass.enter_context(self.in_backward)

    def end(self, results: Results) -> None:
        self._backward_pass.close()


def replays_other_draws(program: Program, asked: Asked, level: Level) -> bool:
    with ExitStack() as backward_pass:
        program.call(asked, level, heard := _Listener(program.model.device, backward_pass))
    first, again = heard.in_graphs.steps, heard.in_backward.steps
    return any(first.get(before, after) != after for before, after in again.items())
