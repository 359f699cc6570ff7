"""Packing by always filling the lowest free offset."""

import heapq
from collections.abc import Sequence

Span = tuple[int, int, int]
"""start, end and size, with the steps renumbered from 0 without gaps"""


class _Waiting:
    """The spans that are not yet placed. A set of them is a bit mask, lowest rank highest.

    A mask for each step would grow with the square of their number, so a long schedule has one
    for each block of steps, which holds a few spans too many.
    """

    def __init__(self, spans: Sequence[Span], steps: int) -> None:
        self.spans, self.block = spans[::-1], 1 + len(spans) // 2500
        self.mask = (1 << len(spans)) - 1
        starting: list[list[int]] = [[] for _ in range(steps // self.block + 1)]
        ending: list[list[int]] = [[] for _ in starting]
        for bit, (start, end, _) in enumerate(self.spans):
            starting[start // self.block].append(bit)
            ending[end // self.block].append(bit)
        self.from_here, self.until_here = _unions(starting[::-1])[::-1], _unions(ending)

    def take(self, left: int, right: int) -> int | None:
        """Remove the span of lowest rank that lies within a stretch."""
        near = self.from_here[left // self.block] & self.until_here[right // self.block] & self.mask
        while near:
            bit = near.bit_length() - 1
            start, end, _ = self.spans[bit]
            if left <= start and end <= right:
                self.mask ^= 1 << bit
                return len(self.spans) - 1 - bit
            near ^= 1 << bit
        return None


def _unions(groups: Sequence[Sequence[int]]) -> list[int]:
    """For each group of bits, the mask of it and all before it."""
    mask, masks = 0, []
    for bits in groups:
        for bit in bits:
            mask |= 1 << bit
        masks.append(mask)
    return masks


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
