"""Tensors that share their storage."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch

from gdebug.backends.pytorch.private import storage_id
from gdebug.backends.pytorch.state import is_plain
from gdebug.backends.strides import span, strided_copy


def over_copied_storage(values: Mapping[str, Any], written: Iterable[str]) -> dict[str, Any]:
    """The same views, over copies of the storages of those that are written to."""
    holders = {storage_id(values[name]): values[name] for name in written}
    copies = {key: tensor.untyped_storage().clone() for key, tensor in holders.items()}
    return {
        name: data.new_empty(0).set_(
            copies[storage_id(data)], data.storage_offset(), data.shape, data.stride()
        )
        if isinstance(data, torch.Tensor) and storage_id(data) in copies
        else data
        for name, data in values.items()
    }


def cloned(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that share a storage share its copy."""
    users = Counter(map(storage_id, tensors.values()))
    shared = {name: t for name, t in tensors.items() if users[storage_id(t)] > 1}
    alone = {name: strided_copy(t) for name, t in tensors.items() if name not in shared}
    return alone | over_copied_storage(shared, shared)


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The positions of those that have an element in common with another."""
    by_storage: dict[int, list[int]] = {}
    for at, tensor in enumerate(tensors):
        if is_plain(tensor) and tensor.numel():
            by_storage.setdefault(storage_id(tensor), []).append(at)
    pairs = (pair for group in by_storage.values() for pair in combinations(group, 2))
    return {at for a, b in pairs if _overlap(tensors[a], tensors[b]) for at in (a, b)}


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    starts = [int(t.storage_offset()) for t in (one, other)]
    ends = [int(t.storage_offset()) + span(t.shape, t.stride()) for t in (one, other)]
    if one.itemsize != other.itemsize or starts[0] == starts[1]:
        return True
    if max(starts) >= min(ends):
        return False
    marks, first = torch.zeros(max(ends) - min(starts), dtype=torch.bool), min(starts)
    marks.as_strided(one.shape, one.stride(), starts[0] - first).fill_(True)
    return bool(marks.as_strided(other.shape, other.stride(), starts[1] - first).any())
