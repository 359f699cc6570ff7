"""Packing by always filling the lowest free offset."""

import heapq
from collections.abc import Sequence
from itertools import accumulate
from operator import or_

Span = tuple[int, int, int]
"""start, end and size, with the steps renumbered from 0 without gaps"""


class _Waiting:
    """The spans that are not yet placed. A set of them is a bit mask, lowest rank highest.

    A mask for each step would grow with the square of their number, so a long schedule has one
    for each block of steps, and the ends of a stretch are looked through one by one.
    """

    def __init__(self, spans: Sequence[Span], steps: int) -> None:
        self.spans, self.block = spans, 1 + len(spans) // 4000
        self.mask = (1 << len(spans)) - 1
        starts, ends = [0] * (steps // self.block + 2), [0] * (steps // self.block + 2)
        self.starting: list[list[int]] = [[] for _ in starts]
        self.ending: list[list[int]] = [[] for _ in ends]
        for rank, (start, end, _) in enumerate(spans):
            bit = 1 << len(spans) - 1 - rank
            starts[start // self.block] |= bit
            ends[-(-end // self.block)] |= bit
            if self.block > 1:
                self.starting[start // self.block].append(rank)
                self.ending[-(-end // self.block)].append(rank)
        self.from_here = list(accumulate(reversed(starts), or_))[::-1]
        self.until_here = list(accumulate(ends, or_))

    def take(self, left: int, right: int) -> int | None:
        """Remove the span of lowest rank that lies within a stretch."""
        block = self.block
        first, last = -(-left // block), right // block
        inside = first < last and self.from_here[first] & self.until_here[last] & self.mask
        best = len(self.spans) - inside.bit_length() if inside else None
        if block > 1:
            for rank in (*self.starting[left // block], *self.ending[-(-right // block)]):
                start, end, _ = self.spans[rank]
                if left <= start and end <= right and (best is None or rank < best):
                    best = rank
            if best is not None:
                self.starting[self.spans[best][0] // block].remove(best)
                self.ending[-(-self.spans[best][1] // block)].remove(best)
        if best is not None:
            self.mask ^= 1 << len(self.spans) - 1 - best
        return best


def fill_lowest(spans: Sequence[Span], order: Sequence[int], steps: int) -> list[int]:
    """Offsets. The lowest stretch of the skyline takes the first span in `order` that fits in it.

    A stretch that nothing fits is given up, and raised to its lower neighbour.
    """
    waiting = _Waiting([spans[at] for at in order], steps)
    offsets = [0] * len(spans)
    # A stretch is known by its left edge, and `left_of` by its right edge.
    height, right_of, left_of = {0: 0}, {0: steps}, {steps: 0}
    lowest = [(0, 0)]

    def lay(left: int, right: int, level: int) -> None:
        if height.get(right) == level:
            del height[right]
            right = right_of[right]
        if left and height[left_of[left]] == level:
            height.pop(left, None)
            left = left_of[left]
        height[left], right_of[left], left_of[right] = level, right, left
        heapq.heappush(lowest, (level, left))

    while waiting.mask:
        level, left = heapq.heappop(lowest)
        if height.get(left) != level:
            continue
        right = right_of[left]
        rank = waiting.take(left, right)
        if rank is None:
            sides = [height[edge] for edge in (left_of.get(left), right) if edge in height]
            lay(left, right, min(sides))
            continue
        at = order[rank]
        start, end, size = spans[at]
        offsets[at] = level
        for begin, stop in ((left, start), (end, right)):
            if begin < stop:
                height[begin], right_of[begin], left_of[stop] = level, stop, begin
                heapq.heappush(lowest, (level, begin))
        lay(start, end, level + size)
    return offsets
