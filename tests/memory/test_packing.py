import itertools
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdebug
from gdebug import Buffer, pack
from gdebug.memory import skyline
from gdebug.memory.buffers import live_bytes
from gdebug.memory.clusters import first_fit
from gdebug.memory.validation import find_overlap


def buffer_sets(most):
    lives = st.lists(
        st.tuples(st.integers(0, 8), st.integers(1, 6), st.integers(0, 9)), max_size=most
    )
    return lives.map(
        lambda rows: [Buffer(str(at), s, s + n, size) for at, (s, n, size) in enumerate(rows)]
    )


def cells(buffer, offset):
    return set(
        itertools.product(range(buffer.start, buffer.end), range(offset, offset + buffer.nbytes))
    )


def collides(buffers, offsets):
    taken = [cell for buffer in buffers for cell in cells(buffer, offsets[buffer.name])]
    return len(taken) != len(set(taken))


def height(buffers, offsets):
    return max((offsets[buffer.name] + buffer.nbytes for buffer in buffers), default=0)


def smallest_arena(buffers):
    """Some order, with each buffer put as low as it goes, gives the optimum."""
    heights = []
    for order in itertools.permutations(buffers):
        taken, offsets = set(), {}
        for buffer in order:
            offsets[buffer.name] = next(
                at for at in itertools.count() if taken.isdisjoint(cells(buffer, at))
            )
            taken |= cells(buffer, offsets[buffer.name])
        heights.append(height(buffers, offsets))
    return min(heights)


@given(buffer_sets(25))
def test_no_two_live_buffers_share_a_byte(buffers):
    offsets = pack(buffers)
    assert not collides(buffers, offsets)
    assert min(offsets.values(), default=0) == 0
    assert offsets == pack(buffers)


@settings(max_examples=40)
@given(buffer_sets(5))
def test_small_sets_are_packed_as_tightly_as_by_brute_force(buffers):
    assert height(buffers, pack(buffers)) == smallest_arena(buffers)


@given(buffer_sets(6), st.lists(st.integers(0, 25), min_size=6, max_size=6))
def test_the_validator_agrees_with_a_check_of_every_byte(buffers, places):
    offsets = {buffer.name: place for buffer, place in zip(buffers, places, strict=False)}
    assert (find_overlap(buffers, offsets) is not None) == collides(buffers, offsets)


@given(buffer_sets(20))
def test_each_buffer_joins_the_first_cluster_that_it_does_not_overlap(buffers):
    expected = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.start):
        steps = set(range(buffer.start, buffer.end))
        free = (c for c in expected if all(steps.isdisjoint(range(b.start, b.end)) for b in c))
        if (cluster := next(free, None)) is None:
            expected.append(cluster := [])
        cluster.append(buffer)
    assert first_fit(buffers) == expected
    assert live_bytes(buffers, 14) == [
        sum(b.nbytes for b in buffers if b.start <= i < b.end) for i in range(14)
    ]


@given(buffer_sets(25))
def test_the_skyline_is_the_same_in_groups_of_any_size(buffers):
    spans = [(b.start, b.end, b.nbytes + 1) for b in buffers]
    order = list(range(len(spans)))
    whole = skyline.fill_lowest(spans, order, 14)
    with mock.patch.object(skyline, "_GROUP", 3):
        assert skyline.fill_lowest(spans, order, 14) == whole
    grown = [Buffer(str(at), *span) for at, span in enumerate(spans)]
    assert not collides(grown, {str(at): offset for at, offset in enumerate(whole)})


def test_many_buffers_of_one_size_are_packed_to_the_floor():
    chance = random.Random(0)
    buffers = [Buffer(str(at), at, at + chance.randrange(200), 3) for at in range(600)]
    offsets = pack(buffers)
    assert not collides(buffers, offsets)
    assert height(buffers, offsets) == max(live_bytes(buffers, 800))


@pytest.mark.slow
def test_twenty_thousand_buffers_are_packed_soundly():
    chance = random.Random(0)
    buffers = [
        Buffer(str(at), at, at + chance.choice([2, 2, 3, 9]), 64 << chance.randrange(4))
        for at in range(20_000)
    ]
    offsets = pack(buffers)
    assert find_overlap(buffers, offsets) is None
    assert height(buffers, offsets) <= 1.15 * max(live_bytes(buffers, 20_010))


@pytest.mark.parametrize(
    "buffers",
    [
        [Buffer("a", 2, 1, 1)],
        [Buffer("a", 0, 1, -1)],
        [Buffer("a", 0, 1, None)],
        [Buffer("a", 0, 1, 1)] * 2,
        [3],
    ],
)
def test_impossible_buffers_are_refused(buffers):
    with pytest.raises(gdebug.UsageError):
        pack(buffers)
