"""Packing by always filling the lowest free offset."""

import heapq
from collections.abc import Sequence
from itertools import accumulate
from operator import or_

Span = tuple[int, int, int]
"""start, end and size, with the steps renumbered from 0 without gaps"""


def fill_lowest(spans: Sequence[Span], order: Sequence[int], steps: int) -> list[int]:
    """Offsets. The lowest stretch of the skyline takes the first span in `order` that fits in it.

    A stretch that nothing fits is given up, and raised to its lower neighbour.
    """
    # Sets of spans are bit masks by rank, so the best one that fits is the lowest set bit.
    starting, ending = [0] * (steps + 1), [0] * (steps + 1)
    for rank, at in enumerate(order):
        starting[spans[at][0]] |= 1 << rank
        ending[spans[at][1]] |= 1 << rank
    from_here = list(accumulate(reversed(starting), or_))[::-1]
    until_here = list(accumulate(ending, or_))
    waiting = (1 << len(order)) - 1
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

    while waiting:
        level, left = heapq.heappop(lowest)
        if height.get(left) != level:
            continue
        right = right_of[left]
        fitting = waiting & from_here[left] & until_here[right]
        if not fitting:
            sides = [height[edge] for edge in (left_of.get(left), right) if edge in height]
            lay(left, right, min(sides))
            continue
        best = fitting & -fitting
        waiting ^= best
        at = order[best.bit_length() - 1]
        start, end, size = spans[at]
        offsets[at] = level
        for begin, stop in ((left, start), (end, right)):
            if begin < stop:
                height[begin], right_of[begin], left_of[stop] = level, stop, begin
                heapq.heappush(lowest, (level, begin))
        lay(start, end, level + size)
    return offsets
