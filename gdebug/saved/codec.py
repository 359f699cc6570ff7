"""Dataclasses as JSON and back. The expected type leads the reading, never a name in the file."""

import dataclasses
import hashlib
import types
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, Flag
from functools import cache
from typing import Any, Literal, TypeVar

from gdebug.graph.model import LIVE_ONLY
from gdebug.tables import plain

Decoded = TypeVar("Decoded")


@cache
def stored_fields(kind: Any) -> dict[str, Any]:
    """name → type, without the fields that only a live object has"""
    hints = typing.get_type_hints(kind)
    return {f.name: hints[f.name] for f in dataclasses.fields(kind) if f.metadata != LIVE_ONLY}


@cache
def _live_fields(kind: Any) -> dict[str, None]:
    return {f.name: None for f in dataclasses.fields(kind) if f.metadata == LIVE_ONLY}


def encode(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        kind: Any = type(item)
        fields = stored_fields(kind)
        return {
            name: _token(getattr(item, name)) if hint is Hashable else encode(getattr(item, name))
            for name, hint in fields.items()
        }
    if isinstance(item, Flag):
        return [member.name for member in item]
    if isinstance(item, Enum):
        return item.name
    if isinstance(item, Mapping):
        return {key: encode(inner) for key, inner in item.items()}
    if isinstance(item, list | tuple | frozenset):
        return list(map(encode, sorted(item) if isinstance(item, frozenset) else item))
    return plain(item.item() if hasattr(item, "item") else item)


def _token(item: Hashable) -> str:
    """All that matters of a signature is which ones are equal."""
    if isinstance(item, str):
        return item
    return hashlib.sha1(repr(item).encode(), usedforsecurity=False).hexdigest()[:16]


def decode(kind: type[Decoded], data: Any) -> Decoded:
    """Raises TypeError, ValueError or KeyError if the data is not of that type."""
    return typing.cast(Decoded, _reader(typing.cast(Any, kind))(data))


def _checked(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"{str(data)[:40]!r} is no {kinds[0].__name__}")
    return data


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return lambda data: _build(kind, _checked(data, dict))
    if kind is float:
        return lambda data: float(_checked(data, float, int, str))
    if kind in (int, bool, str, types.NoneType):
        return lambda data: _checked(data, kind)
    if kind is Hashable:
        return _reader(str)
    if isinstance(kind, type) and issubclass(kind, Flag):
        return lambda data: kind(sum(kind[name].value for name in _checked(data, list, tuple)))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return lambda data: kind[_checked(data, str)]
    if origin is Literal:
        return lambda data: arguments[arguments.index(data)]
    if origin in (types.UnionType, typing.Union):
        return lambda data: _first_fit(arguments, data)
    if origin in (Mapping, dict):
        read = _reader(arguments[1])
        return lambda data: {key: read(item) for key, item in _checked(data, dict).items()}
    if origin is tuple and arguments[-1] is not Ellipsis:
        return lambda data: tuple(
            _reader(a)(i) for a, i in zip(arguments, _checked(data, list, tuple), strict=True)
        )
    if origin in (tuple, list, frozenset, Sequence):
        read, collect = _reader(arguments[0]), list if origin is Sequence else origin
        return lambda data: collect(map(read, _checked(data, list, tuple)))
    assert kind is Any, f"{kind} cannot be stored"
    return lambda data: data


def _build(kind: Any, data: dict[str, Any]) -> Any:
    """A field that the file lacks takes its default. One that the class lacks is an error."""
    fields = stored_fields(kind)
    given = {name: _reader(fields[name])(item) for name, item in data.items()}
    return kind(**given, **_live_fields(kind))


def _first_fit(kinds: Sequence[Any], data: Any) -> Any:
    if data is None and types.NoneType in kinds:
        return None
    *others, last = (kind for kind in kinds if kind is not types.NoneType)
    return data if type(data) in others else _reader(last)(data)
