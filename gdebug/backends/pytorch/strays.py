"""Taking back the fake tensors that a run without data leaves outside the model's modules.

One in a cache or a global would make all that is computed from it fake, and so let a later
training loop run without an error and without learning.
"""

import contextlib
import functools
import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from gdebug.backends.pytorch.private import is_fake

_MEMO = type(functools.cache(len))
_FOREIGN = sys.stdlib_module_names | {"torch", "numpy"}
_LEAVES = str, bytes, int, float, type(None), torch.Tensor
_SEQUENCES = list, tuple, deque
_MOST_ITEMS, _DEEPEST = 256, 4
_UNSET = object()


@contextlib.contextmanager
def without_strays(*roots: Any) -> Iterator[None]:
    """Each place that the roots' code can reach gets its old value back if it now holds a fake."""
    before = [(holder, _entries(holder)) for holder in _Reach(roots).holders()]
    try:
        yield
    finally:
        for holder, old in before:
            _put_back(holder, old)


class _Reach:
    """Follows an attribute or a global once some function on the way has named it."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._pending, self._seen = list(roots), dict[int, Any]()
        self._names = {"forward", "__call__", "__getitem__", "__wrapped__"}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._namespaces: set[int] = set()

    def holders(self) -> Iterator[Any]:
        while self._pending:
            item = self._pending.pop()
            if not issubclass(type(item), _LEAVES) and id(item) not in self._seen:
                self._seen[id(item)] = item
                yield from self._open(item)

    def _open(self, item: Any) -> Iterator[Any]:
        kind = type(item)  # `isinstance` would ask a lazy proxy for its class
        if issubclass(kind, (dict, *_SEQUENCES)):
            self._pending += islice(_items_of(item), _MOST_ITEMS)
            yield from [item] * (not issubclass(kind, tuple))
        elif kind is types.CellType or kind is _MEMO:
            self._pending += _entries(item).values()
            yield item
        elif kind is types.FunctionType:
            self._pending += [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
            if _is_users(item.__globals__.get("__name__")):
                self._name(item.__code__)
                yield from self._namespace(item.__globals__)
        elif issubclass(kind, (types.MethodType, functools.partial, property, classmethod)):
            self._pending += gc.get_referents(item)
        elif kind is staticmethod:
            self._pending.append(item.__func__)
        elif issubclass(kind, torch.nn.Module):  # `borrowed` puts its own attributes back
            self._pending += [kind, *item.children(), *filter(_is_filled, vars(item).values())]
        elif issubclass(kind, type):
            self._pending += item.__bases__
            yield from self._namespace(item) if _is_users(item.__module__) else ()
        elif issubclass(kind, types.ModuleType):
            yield from self._namespace(vars(item)) if _is_users(vars(item).get("__name__")) else ()
        elif _is_users(kind.__module__) or kind is types.SimpleNamespace:
            self._pending.append(kind)
            yield from self._namespace(vars(item)) if kind.__dictoffset__ else ()

    def _namespace(self, holder: Any) -> Iterator[Any]:
        if id(holder) not in self._namespaces:
            self._namespaces.add(id(holder))
            for name, item in _entries(holder).items():
                (self._pending if name in self._names else self._unnamed[name]).append(item)
            yield holder

    def _name(self, code: types.CodeType) -> None:
        for name in code.co_names:
            self._names.add(name)
            self._pending += self._unnamed.pop(name, ())
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self._name(inner)


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _FOREIGN


def _is_filled(item: Any) -> bool:
    """A module has a dozen empty tables of hooks."""
    return not issubclass(type(item), dict) or dict.__len__(item) > 0


def _items_of(container: Any) -> list[Any]:
    """Without running a subclass's code, which may load what it lists."""
    base = next(kind for kind in (dict, *_SEQUENCES) if issubclass(type(container), kind))
    return list(dict.values(container) if base is dict else base.__iter__(container))


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        return dict(enumerate(gc.get_referents(holder)))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(_items_of(holder)))
    return dict(dict.items(holder) if isinstance(holder, dict) else vars(holder))


def _holds_fake(item: Any, depth: int = _DEEPEST) -> bool:
    kind = type(item)
    if issubclass(kind, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        return not isinstance(item, torch.Tensor) or is_fake(item)
    is_code = issubclass(kind, (type, types.FunctionType, types.ModuleType))
    inside = gc.get_referents(item) if depth and not is_code else ()
    return any(_holds_fake(inner, depth - 1) for inner in inside)


def _put_back(holder: Any, old: dict[Any, Any]) -> None:
    if type(holder) is _MEMO:
        if _holds_fake(holder):
            holder.cache_clear()
        return
    changed = ((key, it) for key, it in _entries(holder).items() if it is not old.get(key, _UNSET))
    for key in [key for key, item in changed if _holds_fake(item)]:
        if isinstance(holder, list | deque):
            holder.clear()
            holder.extend(old.values())
            return
        if isinstance(holder, dict):
            holder.update({key: old[key]}) if key in old else holder.pop(key)
        else:
            name = "cell_contents" if isinstance(holder, types.CellType) else key
            setattr(holder, name, old[key]) if key in old else delattr(holder, name)
