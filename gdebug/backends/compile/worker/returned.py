"""What a call returns: its numbers, and the form around them."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gdebug.backends.pytorch.outputs import tensors_of
from gdebug.backends.pytorch.private import pytree
from gdebug.tables import counted

_LITERAL = (type(None), str, bytes, enum.Enum, torch.dtype, torch.device)


def leaves_of(output: Any) -> Iterator[Any]:
    """Its tensors and its numbers."""
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            yield torch.tensor(leaf)
        elif isinstance(leaf, int | float | complex):
            yield leaf
        else:
            yield from tensors_of(leaf)


def form_of(item: Any, path: str = "output") -> Iterator[tuple[str, str]]:
    """The path of each part, and what is there."""
    if isinstance(item, Mapping | list | tuple) and not item:
        yield path, "empty"
    elif isinstance(item, Mapping):
        for at, (key, inner) in enumerate(item.items()):
            yield from form_of(inner, f"{path}[{key if isinstance(key, str | int) else at!r}]")
    elif isinstance(item, list | tuple):
        for at, inner in enumerate(item):
            yield from form_of(inner, f"{path}[{at}]")
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        for each in dataclasses.fields(item):
            yield from form_of(getattr(item, each.name, None), f"{path}.{each.name}")
    elif isinstance(item, _LITERAL):
        yield path, repr(item)
    elif isinstance(item, torch.Tensor):
        yield path, "a tensor"
    elif isinstance(item, int | float | complex | np.ndarray | np.generic):
        yield path, "a number or an array"
    else:
        yield path, f"a {type(item).__name__} with {counted(len(tensors_of(item)), 'tensor')}"
