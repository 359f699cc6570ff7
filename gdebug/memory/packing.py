"""Placing buffers in one arena, so that no two that are live together overlap."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gdebug.gc_pause import gc_paused
from gdebug.memory.buffers import Buffer, checked
from gdebug.memory.skyline import Span, fill_lowest
from gdebug.progress import check_cancelled

_EFFORT = 440_000  # placements in one search: a count, not a time, so the result never varies
_MANY = 500
_MOST_NEIGHBOURS = 2_000_000  # pairs that live together; `_lowest_gap` looks at each
_ORDERS: tuple[Callable[[Span], tuple[int, int]], ...] = (
    lambda span: (span[0] - span[1], -span[2]),
    lambda span: (-span[2], span[0] - span[1]),
    lambda span: ((span[0] - span[1]) * span[2], span[0]),
)


@gc_paused()
def pack(buffers: Iterable[Buffer], *, slack: float = 0.0) -> dict[str, int]:
    """Byte offsets by buffer name, for as small an arena as a short search finds.

    The same buffers always get the same offsets. The search ends at once when the arena is
    within `slack` (a fraction) of the peak of live bytes, which no plan can go below.
    """
    everything = checked(buffers)
    real = [buffer for buffer in everything if buffer.nbytes and buffer.start < buffer.end]
    best, smallest, floor = _from_free_lists(real)
    if real and (smallest > floor or len(real) <= _MANY):
        smallest, enough = math.inf, floor * (1 + slack)
        edges = sorted({edge for buffer in real for edge in (buffer.start, buffer.end)})
        number = {edge: at for at, edge in enumerate(edges)}
        spans = [(number[buffer.start], number[buffer.end], buffer.nbytes) for buffer in real]
        for offsets in _attempts(spans, len(edges) - 1):
            check_cancelled()
            if (size := _height(spans, offsets)) < smallest:
                best, smallest = offsets, size
            if smallest <= enough:
                break
    placed = iter(best)
    return {b.name: next(placed) if b.nbytes and b.start < b.end else 0 for b in everything}


def _from_free_lists(buffers: Sequence[Buffer]) -> tuple[list[int], float, int]:
    """The offsets and the arena of an allocator with a free list for each size, and the floor.

    Where all sizes are equal, as in many wide graphs, no plan is better.
    """
    starts, ends = [buffer.start for buffer in buffers], [buffer.end for buffer in buffers]
    sizes, offsets = [buffer.nbytes for buffer in buffers], [0] * len(buffers)
    dying = sorted(range(len(buffers)), key=ends.__getitem__, reverse=True)
    free: defaultdict[int, list[int]] = defaultdict(list)
    top = live = floor = 0
    for at in sorted(range(len(buffers)), key=starts.__getitem__):
        while ends[dead := dying[-1]] <= starts[at]:
            free[sizes[dead]].append(offsets[dying.pop()])
            live -= sizes[dead]
        if blocks := free[size := sizes[at]]:
            offsets[at] = blocks.pop()
        else:
            offsets[at], top = top, top + size
        live += size
        floor = max(floor, live)
    return offsets, top, floor


def _height(spans: Sequence[Span], offsets: Sequence[int]) -> int:
    return max(offset + span[2] for span, offset in zip(spans, offsets, strict=True))


def _attempts(spans: Sequence[Span], steps: int) -> Iterator[list[int]]:
    plans = []
    for key in _ORDERS:
        order = sorted(range(len(spans)), key=list(map(key, spans)).__getitem__)
        plans.append((fill_lowest(spans, order, steps), order))
        yield plans[-1][0]
    neighbours = len(spans) * sum(end - start for start, end, _ in spans) // steps
    if neighbours < _MOST_NEIGHBOURS:
        yield _lowest_gap(spans, plans[1][1], steps)
    offsets, order = min(plans, key=lambda plan: _height(spans, plan[0]))
    yield from _search(spans, steps, order, offsets)


def _search(
    spans: Sequence[Span], steps: int, order: list[int], offsets: list[int]
) -> Iterator[list[int]]:
    """Move a buffer to another rank, and keep the move unless more sticks out at the top."""
    chance = random.Random(0)

    def cost(offsets: Sequence[int]) -> float:
        return float(
            sum(
                ((offset + size) / unit) ** 16
                for (_, _, size), offset in zip(spans, offsets, strict=True)
            )
            ** (1 / 16)
        )

    unit = _height(spans, offsets)
    current, has_gained = cost(offsets), False
    rounds = min(_EFFORT // (len(spans) + len(spans) ** 2 // 4000), 40 * len(spans))
    for done in range(rounds):
        moved = order.copy()
        for _ in range(chance.randint(1, 3)):
            picks = chance.choices(moved, k=chance.choice((1, 8)))
            rank = moved.index(max(picks, key=lambda at: offsets[at] + spans[at][2]))
            moved.insert(
                chance.randrange(len(spans) if len(picks) == 1 else rank + 1), moved.pop(rank)
            )
        tried = fill_lowest(spans, moved, steps)
        if (new := cost(tried)) <= current * (1 + 0.002 * (1 - done / rounds) * chance.random()):
            order, offsets, current = moved, tried, new
        yield tried
        has_gained = has_gained or _height(spans, tried) < unit
        if not has_gained and len(spans) > _MANY and done > rounds // 8:
            return  # repeated blocks have many equal peaks, and one move lowers only one


def _lowest_gap(spans: Sequence[Span], order: Sequence[int], steps: int) -> list[int]:
    """Each buffer in turn goes into the lowest gap among the placed ones that it lives beside."""
    width = max(8, sum(end - start for start, end, _ in spans) // len(spans))
    placed: list[list[int]] = [[] for _ in range(steps // width + 1)]
    offsets = [0] * len(spans)
    for at in order:
        start, end, size = spans[at]
        buckets = placed[start // width : (end - 1) // width + 1]
        near = {
            o for bucket in buckets for o in bucket if spans[o][0] < end and start < spans[o][1]
        }
        offset = 0
        for other in sorted(near, key=offsets.__getitem__):
            if offsets[other] >= offset + size:
                break
            offset = max(offset, offsets[other] + spans[other][2])
        offsets[at] = offset
        for bucket in buckets:
            bucket.append(at)
    return offsets
