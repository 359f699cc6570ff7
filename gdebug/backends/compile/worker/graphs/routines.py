"""A graph or a wrapper as a list of steps on named variables, which may alias and be written to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gdebug.backends.pytorch.private import pytree, storage_id
from gdebug.graph.model import Trait


@dataclass(frozen=True)
class Variable:
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    view_of: str | None = None
    """The variable whose content it shares."""
    reuses: str | None = None
    """The dead variable whose storage it takes over."""
    equals: str | None = None
    """The Dynamo node whose result it holds."""
    reshaped: tuple[int, ...] | None = None
    """The shape of that result, if it is another."""
    is_in_parts: bool = False
    """It holds that result only after the last write to it."""


@dataclass
class Instruction:
    name: str
    op: str
    reads: list[str]
    gives: list[str]
    run: Callable[[dict[str, Any]], None]
    """It adds what it gives to the variables that it reads."""
    written: Sequence[str] = ()
    origins: tuple[str, ...] = ()
    traits: Trait = Trait.NONE
    attributes: dict[str, Any] = field(default_factory=dict)
    code: str | None = None
    holds: list[str] = field(default_factory=list)
    apart: Sequence[tuple[int, str]] = ()
    """An instruction, with why it is not fused with this one."""
    flops: int = 0
    is_pure: bool = False
    """It runs none of the user's code, so it may run before its step is asked for."""


@dataclass(frozen=True)
class Fixed:
    """An output that is no variable."""

    value: Any


@dataclass
class Routine:
    inputs: list[str]
    instructions: list[Instruction]
    outputs: list[str | Fixed]
    variables: dict[str, Variable]
    constants: dict[str, Any] = field(default_factory=dict)
    undeclared: list[str] = field(default_factory=list)
    """The custom ops that were seen to write to an argument, though their schemas deny it."""

    def root(self, name: str) -> str:
        while name in self.variables and (base := self.variables[name].view_of):
            name = base
        return name


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def variable_for(data: Any) -> Variable:
    if isinstance(data, torch.Tensor) and not data.is_nested:
        strides = data.stride() if data.layout == torch.strided else None
        return Variable(dtype_name(data.dtype), tuple(data.shape), strides)
    names: Mapping[type, str] = {bool: "bool", int: "int64", float: "float64"}
    return Variable(names[type(data)], ()) if type(data) in names else Variable()


def plain_tensors(data: Any) -> Iterator[torch.Tensor]:
    for leaf in [data] if isinstance(data, torch.Tensor) else pytree.tree_leaves(data):
        if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided:
            yield leaf


def with_own_storage(data: Any, of: Any) -> Any:
    """`data` with the same views, over copies of the storages that `of` uses."""
    storages: dict[int, Any] = {
        storage_id(tensor): tensor.untyped_storage() for tensor in plain_tensors(of)
    }
    copies = {key: storage.clone() for key, storage in storages.items()}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not any(True for _ in plain_tensors(tensor)) or storage_id(tensor) not in copies:
            return tensor
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        own: torch.Tensor = tensor.detach().new_empty(0).set_(copies[storage_id(tensor)], *place)
        return own.conj() if tensor.is_conj() else own

    return pytree.tree_map_only(torch.Tensor, moved, data)
