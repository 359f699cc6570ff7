"""Checking an arena plan. This shares no logic with the code that makes one."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from gdebug.gc_pause import gc_paused
from gdebug.memory.buffers import Buffer


@gc_paused()
def find_overlap(buffers: Sequence[Buffer], offsets: Mapping[str, int]) -> tuple[str, str] | None:
    """Two buffers that are live together and share a byte, or None if the plan is sound."""
    real = [buffer for buffer in buffers if buffer.nbytes and buffer.start < buffer.end]
    events = [(b.start, True, at) for at, b in enumerate(real)]
    events += [(b.end, False, at) for at, b in enumerate(real)]
    live: list[tuple[int, int, str]] = []
    for _, begins, at in sorted(events):
        name = real[at].name
        span = offsets[name], offsets[name] + real[at].nbytes, name
        place = bisect_left(live, span)
        if not begins:
            del live[place]
            continue
        for low, high, other in live[max(place - 1, 0) : place + 1]:
            if low < span[1] and span[0] < high:
                return other, name
        live.insert(place, span)
    return None
