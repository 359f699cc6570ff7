"""Buffers and their lives. A life is half-open: at step `end` the buffer is already free."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import index

from gdebug.errors import UsageError


@dataclass(frozen=True, slots=True)
class Buffer:
    """Storage of `nbytes` that is live for the steps `start <= i < end`."""

    name: str
    start: int
    end: int
    nbytes: int

    def overlaps(self, other: "Buffer") -> bool:
        """Whether the two are ever live at the same step."""
        return max(self.start, other.start) < min(self.end, other.end)


def checked(buffers: Iterable[Buffer]) -> list[Buffer]:
    found: dict[str, Buffer] = {}
    for buffer in buffers:
        try:
            start, end, nbytes = map(index, (buffer.start, buffer.end, buffer.nbytes))
        except (AttributeError, TypeError):
            raise UsageError(
                f"{buffer!r} is not a Buffer with whole-number steps and size."
            ) from None
        if end < start or nbytes < 0:
            raise UsageError(f"{buffer!r} ends before it starts, or has a negative size.")
        if buffer.name in found:
            raise UsageError(f'Two buffers are named "{buffer.name}".')
        is_plain = type(buffer.nbytes) is int  # numpy's integers would overflow in sums
        found[buffer.name] = buffer if is_plain else Buffer(buffer.name, start, end, nbytes)
    return list(found.values())


def live_bytes(buffers: Sequence[Buffer], steps: int) -> list[int]:
    """Bytes held at each step of the schedule."""
    changes = [0] * (steps + 1)
    for buffer in buffers:
        changes[buffer.start] += buffer.nbytes
        changes[buffer.end] -= buffer.nbytes
    return list(accumulate(changes[:steps]))


def arena_size(buffers: Iterable[Buffer], offsets: Mapping[str, int]) -> int:
    return max((offsets[buffer.name] + buffer.nbytes for buffer in buffers), default=0)
