"""Where a call can leave something behind: containers, and the attributes of plain objects."""

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gdebug.backends.compile.users_code import is_users
from gdebug.backends.pytorch.private import pytree, storage_id
from gdebug.backends.pytorch.state import is_plain

_MANY, _SMALL_BYTES = 10_000, 16 << 20
_NO_HOLDERS = (torch.nn.Module, torch.Tensor, type, types.ModuleType, types.FunctionType)


def _attributes(item: Any) -> dict[str, Any]:
    return {} if isinstance(item, _NO_HOLDERS) else getattr(item, "__dict__", {})


def _is_table(item: Any) -> bool:
    """Many plain items, such as a vocabulary, which are too slow to follow on each call."""
    if type(item) not in (list, tuple, dict, set) or len(item) < _MANY:
        return False
    return set(map(type, item.values() if isinstance(item, dict) else item)) <= {str, int, float}


def _is_users(item: Any) -> bool:
    return type(item) is types.SimpleNamespace or is_users(type(item).__module__)


def held_in(holder: Any, path: str, around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Its tensors and arrays by path, and the numbers that are not inside an object."""
    for at, leaf in enumerate(() if _is_table(holder) else pytree.tree_leaves(holder)):
        own = path + f"[{at}]" * (leaf is not holder)
        if isinstance(leaf, torch.Tensor) or (type(leaf) in (int, float) and not around):
            yield own, leaf
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            yield own, leaf.copy() if leaf.nbytes < _SMALL_BYTES else leaf
        elif (inside := _attributes(leaf)) and id(leaf) not in around and _may_hold(leaf, around):
            for name, inner in inside.items():
                yield from held_in(inner, f"{own}.{name}", (*around, id(leaf)))


def _may_hold(item: Any, around: tuple[int, ...]) -> bool:
    """A library's object, such as a cache, counts near the top. Deeper, a logger leads anywhere."""
    return len(around) < (4 if _is_users(item) else 2)


def is_renewed(old: Any, new: Any) -> bool:
    """Of what `held_in` gave for one path, before and after a call."""
    if new is old or torch.is_tensor(old) or torch.is_tensor(new):
        return new is not old
    return old is None or not np.array_equal(old, new, equal_nan=True)


def containers_in(roots: Iterable[Any]) -> list[Any]:
    """The lists, dicts and sets among them and in the user's objects, whose `__dict__` is one."""
    found, queue = dict[int, Any](), list(roots)
    for item in queue:
        inside = item if type(item) in (list, dict, set) else None
        if inside is None and hasattr(item, "__dict__") and not isinstance(item, _NO_HOLDERS):
            inside = vars(item) if _is_users(item) else None
        if inside is not None and id(inside) not in found and not _is_table(inside):
            found[id(inside)] = inside
            queue += inside.values() if isinstance(inside, dict) else inside
    return list(found.values())


def sharing(outputs: Mapping[str, Any], others: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """Each output, with each other one and each of `others` that is in its storage."""
    users: dict[int, list[str]] = {}
    for name, item in {**outputs, **others}.items():
        if isinstance(item, torch.Tensor) and is_plain(item) and item.numel():
            users.setdefault(storage_id(item), []).append(name)
    return frozenset(
        (name, other)
        for names in users.values()
        for at, name in enumerate(names)
        if name in outputs
        for other in names[at + 1 :]
    )
