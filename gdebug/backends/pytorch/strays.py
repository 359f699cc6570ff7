"""Taking back the fake tensors that a run without data leaves outside the model's modules.

One in a cache or a global would make all that is computed from it fake, and so let a later
training loop run without an error and without learning.
"""

import contextlib
import functools
import gc
import sys
import threading
import types
import weakref
from collections import ChainMap, UserDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain, islice
from typing import Any

import torch

from gdebug.backends.pytorch.private import drop_tracing_hooks, is_fake

_MEMO = type(functools.cache(len))
_WRAPPERS = (
    *(types.CellType, _MEMO, ContextVar, UserDict, ChainMap),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_FOREIGN = sys.stdlib_module_names | {"torch", "numpy", "gdebug"}
_LEAVES = str, bytes, int, float, type(None), torch.Tensor
_DATA = *_LEAVES, tuple, torch.device, torch.dtype
_SEQUENCES = list, tuple, deque
_MOST_ITEMS, _DEEPEST = 256, 4
_UNSET = object()


@contextlib.contextmanager
def without_strays(*roots: Any) -> Iterator[None]:
    """If a place that the roots' code can reach gets a fake, the data in all of them is put back:
    a table's length is kept beside the table."""
    reach = _Reach(roots)
    before = [(holder, _entries(holder)) for holder in reach.holders()]
    try:
        yield
    finally:
        drop_tracing_hooks()
        for holder, _ in before:
            if type(holder) is _MEMO and _holds_fake(holder):
                holder.cache_clear()
        changes = [(holder, old, new) for holder, old in before if (new := _changed(holder, old))]
        if any(_holds_fake(item) for *_, new in changes for item in new.values()):
            for holder, old, new in changes:
                data = (k for k, it in new.items() if issubclass(type(it), _DATA))
                fakes = [key for key, item in new.items() if _holds_fake(item)]
                _put_back(holder, old, {*fakes, *(k for k in data if reach.has(holder, k))})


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

    def has(self, holder: Any, key: Any) -> bool:
        """What no function names is another thread's."""
        return id(holder) not in self._namespaces or key in self._names

    def _open(self, item: Any) -> Iterator[Any]:
        kind = type(item)  # `isinstance` would ask a lazy proxy for its class
        if issubclass(kind, (dict, *_SEQUENCES)):
            self._pending += islice(_items_of(item), _MOST_ITEMS)
            yield from [item] * (not issubclass(kind, tuple))
        elif issubclass(kind, _WRAPPERS):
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
        elif _is_users(kind.__module__) or issubclass(
            kind, (types.SimpleNamespace, threading.local)
        ):
            self._pending.append(kind)
            yield from self._namespace(item)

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
    if isinstance(holder, ContextVar):
        with contextlib.suppress(LookupError):
            return {0: holder.get()}
        return {0: None}
    if isinstance(holder, dict | type):
        return dict(dict.items(holder) if isinstance(holder, dict) else vars(holder))
    entries: dict[Any, Any] = {}
    slotted = (vars(kind).values() for kind in type(holder).__mro__ if "__slots__" in vars(kind))
    for slot in chain.from_iterable(slotted):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # it is empty
                entries[slot.__name__] = slot.__get__(holder)
    has_dict = type(holder).__dictoffset__ or isinstance(holder, threading.local)
    return entries | (vars(holder) if has_dict else {})


def _holds_fake(item: Any, depth: int = _DEEPEST) -> bool:
    kind = type(item)
    if issubclass(kind, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        return not isinstance(item, torch.Tensor) or is_fake(item)
    is_code = issubclass(kind, (type, types.FunctionType, types.ModuleType))
    inside = gc.get_referents(item) if depth and not is_code else ()
    return any(_holds_fake(inner, depth - 1) for inner in inside)


def _changed(holder: Any, old: dict[Any, Any]) -> dict[Any, Any]:
    """An entry that is gone counts as None."""
    now = _entries(holder)
    new = {key: item for key, item in now.items() if item is not old.get(key, _UNSET)}
    return dict.fromkeys(old.keys() - now.keys()) | new


def _put_back(holder: Any, old: dict[Any, Any], keys: Iterable[Any]) -> None:
    for key in keys:
        if isinstance(holder, list | deque):
            holder.clear()
            holder.extend(old.values())
            return
        if isinstance(holder, dict):
            holder.update({key: old[key]}) if key in old else holder.pop(key)
        elif isinstance(holder, ContextVar):
            holder.set(old.get(key))
        else:
            name = "cell_contents" if isinstance(holder, types.CellType) else key
            setattr(holder, name, old[key]) if key in old else delattr(holder, name)
