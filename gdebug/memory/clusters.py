"""Storage-sharing clusters, as PyTorch's Static Runtime forms them."""

import heapq
from collections.abc import Iterable

from gdebug.gc_pause import gc_paused
from gdebug.memory.buffers import Buffer


@gc_paused()
def first_fit(buffers: Iterable[Buffer]) -> list[list[Buffer]]:
    """Taken in order of birth, each buffer joins the first cluster whose members are all dead."""
    clusters: list[list[Buffer]] = []
    busy: list[tuple[int, int]] = []
    idle: list[int] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.start):
        while busy and busy[0][0] <= buffer.start:
            heapq.heappush(idle, heapq.heappop(busy)[1])
        if not idle:
            idle.append(len(clusters))
            clusters.append([])
        at = heapq.heappop(idle)
        clusters[at].append(buffer)
        heapq.heappush(busy, (buffer.end, at))
    return clusters
