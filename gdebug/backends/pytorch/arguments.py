"""Arguments that are objects with state of their own, such as a cache of keys and values."""

import copy
import types
from collections.abc import Iterable
from enum import Enum
from itertools import islice
from typing import Any

import torch

from gdebug.backends.strides import strided_copy

_MOST_ITEMS, _DEEPEST = 256, 5
_SHARED = torch.nn.Parameter, torch.Generator, types.ModuleType, Enum


def _is_object(item: Any) -> bool:
    is_code = callable(item) or isinstance(item, (torch.Tensor, *_SHARED))
    return not is_code and hasattr(item, "__dict__")


def _inside(item: Any) -> Iterable[Any]:
    if type(item) in (list, tuple, dict):
        return islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS)
    return vars(item).values() if _is_object(item) else ()


def _reached(root: Any) -> list[Any]:
    found, level = {id(root): root}, [root]
    for _ in range(_DEEPEST):
        level = [it for item in level for it in _inside(item) if id(it) not in found]
        found |= {id(item): item for item in level}
    return list(found.values())


def objects_in(arguments: Iterable[Any]) -> list[Any]:
    return [
        item
        for root in filter(_is_object, arguments)
        for item in _reached(root)
        if _is_object(item)
    ]


def own_copy(argument: Any) -> Any:
    """Of an object that holds tensors. Weights, modules and functions stay the user's."""
    parts = _reached(argument) if _is_object(argument) else []
    shared = {id(part): part for part in parts if callable(part) or isinstance(part, _SHARED)}
    tensors = [p for p in parts if isinstance(p, torch.Tensor) and id(p) not in shared]
    try:
        memo = shared | {id(tensor): strided_copy(tensor.detach()) for tensor in tensors}
        return copy.deepcopy(argument, memo) if tensors else argument
    except (TypeError, RuntimeError):  # it holds a lock, say. Each call is undone all the same
        return argument
