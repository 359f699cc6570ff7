"""Arguments that are objects with state of their own, such as a cache of keys and values.

They are borrowed, as weights are: a copy would differ in identity, views and gradients.
"""

import argparse
import sys
import types
from collections import UserDict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from typing import Any

import torch

from gdebug.backends.pytorch.private import version_of

_MOST_ITEMS, _DEEPEST = 256, 6
_CONTAINERS = list, dict, set, deque
_RECORDS = types.SimpleNamespace, argparse.Namespace, UserDict
_OPAQUE = torch.Tensor, type, types.ModuleType, Enum
_PLAIN = int, float, str, type(None)


def _is_data(item: Any) -> bool:
    """A logger or a queue is the whole process's, and is left alone."""
    is_standard = str(type(item).__module__).partition(".")[0] in sys.stdlib_module_names
    return isinstance(item, _RECORDS) or not (is_standard or isinstance(item, _OPAQUE))


def _slots(item: Any) -> Iterator[Any]:
    kinds = type(item).__mro__ if _is_data(item) else ()
    members = (m for kind in kinds if "__slots__" in vars(kind) for m in vars(kind).values())
    return (member for member in members if isinstance(member, types.MemberDescriptorType))


def _filled_slots(item: Any) -> dict[Any, Any]:
    found = {}
    for slot in _slots(item):
        with suppress(AttributeError):
            found[slot] = slot.__get__(item)
    return found


def _namespace(item: Any) -> dict[str, Any]:
    return vars(item) if type(item).__dictoffset__ and _is_data(item) else {}


def _inside(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, torch.nn.Module):
        return item.named_buffers()
    items: Iterable[tuple[Any, Any]] = dict.items(item) if isinstance(item, dict) else ()
    if isinstance(item, list | tuple | deque):
        items = enumerate(item)
    slots = ((slot.__name__, value) for slot, value in _filled_slots(item).items())
    return *islice(items, _MOST_ITEMS), *_namespace(item).items(), *slots


def _reached(arguments: Iterable[Any]) -> list[tuple[str, Any]]:
    """What lies in those that are no tensors, by path."""
    level = [
        (f"{type(item).__name__}_{at}", item)
        for at, item in enumerate(arguments)
        if not isinstance(item, (torch.Tensor, *_PLAIN))
    ]
    found, seen = list(level), {id(item) for _, item in level}
    for _ in range(_DEEPEST):
        below = [(f"{path}.{key}", it) for path, item in level for key, it in _inside(item)]
        level = []
        for path, item in below:
            if isinstance(item, _PLAIN) or id(item) not in seen:
                seen.add(id(item))
                level.append((path, item))
        found += level
    return found


def tensors_inside(arguments: Iterable[Any]) -> list[tuple[str, torch.Tensor]]:
    found = ((path, item) for path, item in _reached(arguments) if isinstance(item, torch.Tensor))
    return [(path, item) for path, item in found if not isinstance(item, torch.nn.Parameter)]


def stamp_of(arguments: Iterable[Any]) -> Hashable:
    """It changes when something inside them is set, added, or written to by PyTorch."""

    def mark(item: Any) -> Hashable:
        if isinstance(item, torch.Tensor):
            return id(item), version_of(item)
        return repr(item) if isinstance(item, _PLAIN) else None

    return tuple((path, mark(item)) for path, item in _reached(arguments))


class ArgumentState:
    """Their attributes and items at one moment, but not the content of their tensors."""

    def __init__(self, arguments: Iterable[Any]) -> None:
        reached = _reached(arguments)
        self.tensor_paths = {path for path, it in reached if isinstance(it, torch.Tensor)}
        parts = [it for _, it in reached if not isinstance(it, torch.nn.Module)]
        held = (*(part for part in parts if isinstance(part, _CONTAINERS)), *map(_namespace, parts))
        self._items = [(it, list(it.items() if isinstance(it, dict) else it)) for it in held]
        self._generators = [(it, it.get_state()) for it in parts if isinstance(it, torch.Generator)]
        self._slots = [(part, _filled_slots(part)) for part in parts]

    def restore(self) -> None:
        for holder, items in self._items:
            now = holder.items() if isinstance(holder, dict) else holder
            if _identities(now, holder) != _identities(items, holder):  # it may be frozen
                _refill(holder, items)
        for generator, state in self._generators:
            generator.set_state(state)
        for part, values in self._slots:
            for slot in _filled_slots(part).keys() - values.keys():
                slot.__delete__(part)
            for slot, value in values.items():
                slot.__set__(part, value)


def _refill(holder: Any, items: list[Any]) -> None:
    holder.clear()
    if isinstance(holder, dict):
        for key, item in items:
            holder[key] = item
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(items)


def _identities(items: Iterable[Any], holder: Any) -> list[Any]:
    return [(key, id(it)) for key, it in items] if isinstance(holder, dict) else [*map(id, items)]
