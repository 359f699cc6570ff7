"""Packing by always filling the lowest free offset."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import or_

Span = tuple[int, int, int]
"""start, end and size, with the steps renumbered from 0 without gaps"""
_GROUP = 1024
_BITS = [1 << bit for bit in range(_GROUP)]
_NONE = sys.maxsize
"""The rank of no span."""


class _Group:
    """Spans that start near each other. A set of them is a bit mask, lowest rank highest."""

    def __init__(self, ranks: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> None:
        ranks = sorted(ranks, reverse=True)
        self.ranks, self.waiting = [_NONE, *ranks], (1 << len(ranks)) - 1
        self.starts, self.from_here = _unions([-starts[rank] for rank in ranks])
        self.ends, self.until_here = _unions([ends[rank] for rank in ranks])

    def first_within(self, left: int, right: int) -> int:
        """The place in `ranks` of the waiting span of lowest rank that lies within a stretch."""
        return (
            self.from_here[bisect_right(self.starts, -left)]
            & self.until_here[bisect_right(self.ends, right)]
            & self.waiting
        ).bit_length()


def _unions(keys: Sequence[int]) -> tuple[list[int], list[int]]:
    """The keys in order, and the mask of the first none, one, two, … of them."""
    bits = sorted(range(len(keys)), key=keys.__getitem__)
    return sorted(keys), list(accumulate(map(_BITS.__getitem__, bits), or_, initial=0))


class _Waiting:
    """The spans that are not yet placed. Groups keep each mask short, however many they are."""

    def __init__(self, spans: Sequence[Span]) -> None:
        starts, ends = [span[0] for span in spans], [span[1] for span in spans]
        by_start = sorted(range(len(spans)), key=starts.__getitem__)
        parts = [by_start[at : at + _GROUP] for at in range(0, len(spans), _GROUP)]
        self._groups = [_Group(part, starts, ends) for part in parts]
        self._first_starts = [starts[part[0]] for part in parts]
        self._last_starts = [starts[part[-1]] for part in parts]
        self._lowest_ranks = [group.ranks[-1] for group in self._groups]

    def take(self, left: int, right: int) -> int | None:
        """Remove the span of lowest rank that lies within a stretch."""
        first, last = bisect_left(self._last_starts, left), bisect_left(self._first_starts, right)
        # No group offers less than its lowest rank, so mostly the first that is asked settles it.
        bounds, rank = self._lowest_ranks[first:last], _NONE
        while bounds and (bound := min(bounds)) < rank:
            at = bounds.index(bound)
            group, bounds[at] = self._groups[first + at], _NONE
            place = group.first_within(left, right)
            if group.ranks[place] < rank:
                rank, best, bit = group.ranks[place], first + at, place - 1
            if rank == bound:
                break
        if rank == _NONE:
            return None
        group = self._groups[best]
        group.waiting ^= _BITS[bit]
        self._lowest_ranks[best] = group.ranks[group.waiting.bit_length()]
        return rank


def fill_lowest(spans: Sequence[Span], order: Sequence[int], steps: int) -> list[int]:
    """Offsets. The lowest stretch of the skyline takes the first span in `order` that fits in it.

    A stretch that nothing fits is given up, and raised to its lower neighbour. What happens in a
    valley depends on no other, so the nearest is filled first, and the result is the same.
    """
    ranked = [spans[at] for at in order]
    waiting, offsets, unplaced = _Waiting(ranked), [0] * len(spans), len(spans)
    left, right, level = 0, steps, 0
    # The stretches on each side, nearest last, as their level and their far edge.
    wall = sum(size for _, _, size in spans) + 1
    before, after = [(wall, left)], [(wall, right)]
    while unplaced:
        level_before, level_after = before[-1][0], after[-1][0]
        if level_before <= level:
            if level_before < level:
                after.append((level, right))
                right = left
            level, left = before.pop()
        elif level_after <= level:
            if level_after < level:
                before.append((level, left))
                left = right
            level, right = after.pop()
        elif (rank := waiting.take(left, right)) is None:
            level = min(level_before, level_after)
        else:
            start, end, size = ranked[rank]
            offsets[order[rank]], unplaced = level, unplaced - 1
            if left < start:
                before.append((level, left))
            if end < right:
                after.append((level, right))
            left, right, level = start, end, level + size
    return offsets
