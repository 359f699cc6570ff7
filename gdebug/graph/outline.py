"""The boxes that a graph folds into: its scopes, its repeated blocks and, where scope names leave
too many nodes side by side, blocks that are found from its structure."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import Literal

import numpy as np

from gdebug.gc_pause import gc_paused
from gdebug.graph.lineage import main_origin
from gdebug.graph.model import Graph, Node, Trait

_MOST_SIDE_BY_SIDE = 48
_BLOCK_SIZES = 8, 32
_BLOCKS_IN_A_PART = 16


@dataclass(frozen=True)
class Box:
    id: str
    label: str
    kind: Literal["scope", "block", "repeat", "partition", "fallback"]
    repeats: int = 0


Paths = dict[str, tuple[Box, ...]]


@dataclass
class _Entry:
    """A node, or a box of entries."""

    node: Node | None = None
    label: str = ""
    kind: Literal["scope", "block", "repeat"] = "block"
    children: Sequence["_Entry"] = ()
    shape: int = field(init=False)

    def __post_init__(self) -> None:
        self.shape = hash(self.node.op if self.node else tuple(c.shape for c in self.children))

    def nodes(self) -> Iterator[Node]:
        if self.node:
            yield self.node
        for child in self.children:
            yield from child.nodes()


@gc_paused()
def outline(graph: Graph, prefix: str = "") -> Paths:
    """For each node but the constants, the boxes around it, outermost first."""
    paths: Paths = {}

    def visit(entries: Sequence[_Entry], path: tuple[Box, ...], stem: str) -> None:
        for entry in entries:
            if entry.node:
                paths[entry.node.name] = path
                continue
            repeats = len(entry.children) if entry.kind == "repeat" else 0
            box = Box(stem + entry.label, entry.label, entry.kind, repeats)
            visit(entry.children, (*path, box), f"{box.id}." if entry.kind == "scope" else stem)

    drawn = [node for node in graph.nodes if Trait.CONSTANT not in node.traits]
    visit(_arrange(graph, drawn, 0), (), prefix)
    return paths


@gc_paused()
def inherit_outline(graph: Graph, exported: Graph, paths: Paths) -> Paths:
    """The same boxes for an optimized graph, so that both sides fold alike."""
    found: Paths = {}
    for node in graph.nodes:
        origins = [exported.by_name[name] for name in node.origins if name in paths]
        if origins:
            found[node.name] = paths[main_origin(node, origins).name]
        else:
            makers = (graph.producers[name].name for name in node.reads if name in graph.producers)
            found[node.name] = next((found[name] for name in makers if found.get(name)), ())
    return found


def _arrange(graph: Graph, nodes: Sequence[Node], depth: int) -> list[_Entry]:
    members: dict[tuple[str, bool], list[Node]] = {}
    for node in nodes:
        inside = len(node.scope) > depth
        members.setdefault((node.scope[depth] if inside else node.name, inside), []).append(node)
    entries = [
        _Entry(None, label, "scope", _arrange(graph, inner, depth + 1))
        if inside
        else _Entry(inner[0])
        for (label, inside), inner in members.items()
    ]
    if len(entries) > _MOST_SIDE_BY_SIDE and sum(bool(e.node) for e in entries) > _BLOCK_SIZES[0]:
        entries = _blocks(graph, entries)
    return _fold(entries)


def _fold(entries: list[_Entry]) -> list[_Entry]:
    """Stack repeats behind their first, and keep each level small enough to lay out."""
    stacked: list[_Entry] = []
    for _, same in groupby(entries, lambda e: (e.shape, re.sub(r"\d+", "", e.label))):
        first, *rest = same
        if len(rest) < 2 or first.node:
            stacked += [first, *rest]
        else:
            stacked += [first, _Entry(None, _range_label(rest), "repeat", _parts(rest))]
    return _parts(stacked)


def _parts(entries: list[_Entry]) -> list[_Entry]:
    while len(entries) > _MOST_SIDE_BY_SIDE:
        runs = [
            entries[at : at + _BLOCKS_IN_A_PART] for at in range(0, len(entries), _BLOCKS_IN_A_PART)
        ]
        entries = [
            run[0] if len(run) == 1 else _Entry(None, _range_label(run), "block", run)
            for run in runs
        ]
    return entries


def _range_label(entries: Sequence[_Entry]) -> str:
    """`layer.1 … 11`"""
    first, last = (
        entry.label or str(entry.node and entry.node.name) for entry in (entries[0], entries[-1])
    )
    first, last = first.partition(" … ")[0], last.rpartition(" … ")[2]
    return f"{first} … {last.removeprefix(first.rstrip('0123456789'))}"


def _blocks(graph: Graph, entries: list[_Entry], stem: str = "auto group ") -> list[_Entry]:
    """Cut at the period of the sequence if it has one, and where the fewest values cross."""
    crossing = _crossings(graph, entries)
    begin, end, period = _periodic_stretch([entry.shape for entry in entries])
    cuts = [0]
    if period:
        period *= -(-_BLOCK_SIZES[0] // period)
        spare = (end - begin) % period
        # A phase that loses no whole period is better, unless its cut is wider.
        phase = min(
            range(period), key=lambda at: (crossing[min(begin + at + period, end)], at > spare)
        )
        cuts += _narrow_cuts(crossing, 0, begin + phase) + list(
            range(begin + phase, end + 1, period)
        )
    cuts += _narrow_cuts(crossing, cuts[-1], len(entries))
    sizes = [sum(1 for _ in entry.nodes()) for entry in entries]
    if 2 * max(sizes) > sum(sizes):  # the scope that holds the model must not hide in a block
        cuts += [sizes.index(max(sizes)), sizes.index(max(sizes)) + 1]
    cuts = sorted({*cuts, len(entries)})
    blocks: list[_Entry] = []
    number = 0
    for run in (entries[start:stop] for start, stop in pairwise(cuts)):
        if len(run) < 4:
            blocks += run
            continue
        label, number = f"{stem}{number}", number + 1
        inner = _blocks(graph, run, f"{label}.") if len(run) > _MOST_SIDE_BY_SIDE else run
        blocks.append(_Entry(None, label, "block", _fold(inner)))
    return blocks


def _crossings(graph: Graph, entries: Sequence[_Entry]) -> list[int]:
    """How many computed values cross the cut before each entry."""
    place = {node.name: at for at, entry in enumerate(entries) for node in entry.nodes()}
    changes = [0] * (len(entries) + 2)
    for name, at in place.items():
        for value in graph.by_name[name].writes:
            last = max(
                (place.get(user.name, at) for user in graph.consumers.get(value, [])), default=at
            )
            changes[at + 1] += 1
            changes[max(last, at) + 1] -= 1
    return list(accumulate(changes))


def _narrow_cuts(crossing: Sequence[int], start: int, stop: int) -> list[int]:
    least, most = _BLOCK_SIZES
    cuts = []
    while stop - start > most:
        choices = range(start + least, min(start + most, stop - least) + 1)
        start = min(choices, key=lambda at: (crossing[at], -at))
        cuts.append(start)
    return cuts


def _periodic_stretch(shapes: Sequence[int]) -> tuple[int, int, int]:
    """Begin, end and period of the longest stretch that repeats; a period of 0 if none is long."""
    gaps: Counter[int] = Counter()
    seen: dict[tuple[int, ...], int] = {}
    for at in range(len(shapes) - 3):
        gram = tuple(shapes[at : at + 4])
        if gram in seen:
            gaps[at - seen[gram]] += 1
        seen[gram] = at
    sequence, best = np.array(shapes), (0, 0, 0)
    for period in sorted(gap for gap, _ in gaps.most_common(16)):
        breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
        longest = int(np.diff(breaks).argmax())
        begin, end = int(breaks[longest]), int(breaks[longest + 1]) - 1 + period
        if end - begin >= 2 * period and end - begin > 1.1 * (best[1] - best[0]):
            best = begin, end, period
    return best if best[1] - best[0] >= len(shapes) / 3 else (0, 0, 0)
