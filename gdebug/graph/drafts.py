"""Making many nodes and values.

A frozen dataclass sets each field through a call. Filling a twin that is not frozen, and then
changing its class, is three times as fast.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import fields, make_dataclass
from operator import attrgetter
from typing import Any, TypeVar

from gdebug.graph.model import Node, Value

_Item = TypeVar("_Item", Node, Value)


def _twin(frozen: type[Node | Value]) -> tuple[type, Callable[[Any], tuple[Any, ...]]]:
    listed = fields(frozen)
    own: list[Any] = [(each.name, each.type, copy(each)) for each in listed]
    return make_dataclass(frozen.__name__, own, slots=True), attrgetter(*(f.name for f in listed))


_TWINS = {frozen: _twin(frozen) for frozen in (Node, Value)}


def made(frozen: type[_Item], *items: Any) -> _Item:
    """`frozen(*items)`"""
    draft: _Item = _TWINS[frozen][0](*items)
    draft.__class__ = frozen
    return draft


def changed(item: _Item, **changes: Any) -> _Item:
    """`dataclasses.replace`"""
    twin, items_of = _TWINS[type(item)]
    draft: _Item = twin(*items_of(item))
    for name, new in changes.items():
        setattr(draft, name, new)
    draft.__class__ = type(item)
    return draft
