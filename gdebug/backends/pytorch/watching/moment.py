"""What a step depends on beside weights and inputs, kept so that the step can be had again."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.randomness import random_state, set_random_state

_MOST_BUFFER_ELEMENTS = 1 << 16
"""Running statistics are small. A large buffer is a table, too costly to copy in each step."""
_STATE_TYPES = frozenset((torch.Tensor, torch.Generator))
Place = tuple[dict[str, Any], str]


def _is_state(item: Any) -> bool:
    is_dense = type(item) is torch.Tensor and item.layout == torch.strided
    return isinstance(item, torch.Generator) or (is_dense and item.numel() <= _MOST_BUFFER_ELEMENTS)


def _copy_of(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return torch.Generator(item.device).set_state(item.get_state())
    return None if item is None else item.detach().clone()


def stateful_attributes(parts: Iterable[torch.nn.Module]) -> list[Place]:
    """Those that hold a small tensor or a generator, such as a recurrent state."""
    tables = (t for t in map(vars, parts) if not _STATE_TYPES.isdisjoint(map(type, t.values())))
    return [(table, name) for table in tables for name, item in table.items() if _is_state(item)]


@dataclass(frozen=True)
class RandomStates:
    devices: Mapping[torch.device, torch.Tensor]
    python: Any
    numpy: Any

    @staticmethod
    def now(devices: Iterable[torch.device]) -> "RandomStates":
        states = {device: random_state(device) for device in {torch.device("cpu"), *devices}}
        return RandomStates(states, random.getstate(), np.random.get_state())

    @staticmethod
    def outside_torch() -> "RandomStates":
        return RandomStates({}, random.getstate(), np.random.get_state())

    def has_drawn(self) -> bool:
        """Whether Python's or numpy's generator has moved on since."""
        is_same = all(map(np.array_equal, self.numpy, np.random.get_state()))
        return not is_same or self.python != random.getstate()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = RandomStates.now(self.devices)
        try:
            self.restore()
            yield
        finally:
            before.restore()

    def restore(self) -> None:
        for device, state in self.devices.items():
            set_random_state(device, state)
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@dataclass(frozen=True, eq=False)
class Moment:
    """The state just before one forward pass."""

    random: RandomStates
    parts: Sequence[torch.nn.Module]
    modes: Sequence[bool]
    places: Sequence[tuple[dict[str, Any], str, torch.Tensor]]
    """A module's table of buffers, a name in it, and the buffer."""
    copies: Sequence[torch.Tensor]
    attributes: Sequence[tuple[Place, Any]] = ()
    """With a copy of the tensor or of the generator there, or None."""

    @staticmethod
    def now(
        parts: Sequence[torch.nn.Module], devices: Iterable[torch.device], held: Iterable[Place]
    ) -> "Moment":
        small = [
            (table, name, buffer)
            for table in private.buffer_tables(parts)
            for name, buffer in table.items()
            if type(buffer) is torch.Tensor
            and buffer.layout == torch.strided
            and buffer.numel() <= _MOST_BUFFER_ELEMENTS
        ]
        copies = private.clones([place[2] for place in small])
        found = ((place, place[0].get(place[1])) for place in held)
        attributes = [(place, _copy_of(it)) for place, it in found if it is None or _is_state(it)]
        modes = [part.training for part in parts]
        return Moment(RandomStates.now(devices), parts, modes, small, copies, attributes)

    def restore_buffers(self) -> None:
        with torch.no_grad():
            for (table, name, _), saved in zip(self.places, self.copies, strict=True):
                if (now := table.get(name)) is not None and now.shape == saved.shape:
                    now.copy_(saved)


@dataclass(frozen=True)
class MicroBatch(Call):
    """One call of a model in a training loop. A session on it is pinned to its moment."""

    moment: Moment
    device: torch.device
    autocast: torch.dtype | None


@contextlib.contextmanager
def as_at(moment: Moment | None) -> Iterator[None]:
    """Generators, modes and buffers as they were then; without a moment, as they are now.

    The generators are put back. The model must be borrowed, which puts back the rest.
    """
    before = RandomStates.now(moment.random.devices if moment else ())
    try:
        if moment:
            moment.random.restore()
            for part, mode in zip(moment.parts, moment.modes, strict=True):
                part.training = mode
            for (table, name, _), saved in zip(moment.places, moment.copies, strict=True):
                table[name] = saved.clone()
            for (table, name), kept in moment.attributes:
                table[name] = _copy_of(kept)
        yield
    finally:
        before.restore()
