"""What PyTorch's allocator holds while some work runs."""

import os
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

import torch

from gdebug.backends.pytorch.private import profiler_events
from gdebug.backends.quiet import quiet


def bytes_held(work: Callable[[], object], kind: str) -> dict[str, tuple[int, int, int]]:
    """For each range "node <name>" of `work`: the bytes held before it, at most, and after it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print at each start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]
    with quiet(), torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        work()
    events = profiler_events(profiler)
    spans = {
        name[5:]: (start, end) for name, start, end, _, _ in events if name.startswith("node ")
    }
    begin = min((start for start, _ in spans.values()), default=0)
    changes = sorted(
        (at, size)
        for name, at, _, size, where in events
        if name == "[memory]" and where == kind and at >= begin
    )
    times, held = [at for at, _ in changes], [0, *accumulate(size for _, size in changes)]
    found = {}
    for name, span in spans.items():
        first, last = (bisect_right(times, at) for at in span)
        found[name] = held[first], max(held[first : last + 1]), held[last]
    return found
