"""Turning routines, whose variables are written to, into a graph of values that never change.

A step that writes to a storage gives a new value for each live variable in it, and runs on a copy.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gdebug.backends.compile.worker.graphs.routines import Instruction, Routine, Variable
from gdebug.graph.model import Kind, Node, Value
from gdebug.graph.sizes import nbytes_of


@dataclass(frozen=True)
class BoundStep:
    """How one node runs."""

    run: Callable[[dict[str, Any]], None]
    reads: Mapping[str, str]
    """variable → value"""
    gives: Mapping[str, str]
    copies: Sequence[str] = ()
    """The variables whose storage it writes to."""
    is_pure: bool = False


@dataclass
class Draft:
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    steps: dict[str, BoundStep] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    def node_name(self, wanted: str) -> str:
        while wanted in self.steps:
            wanted += "_"
        return wanted

    def add(
        self, wanted: str, variable: Variable, kind: Kind = "activation", alias: str | None = None
    ) -> str:
        while wanted in self.values:
            wanted += "_"
        dtype, shape, strides = variable.dtype, variable.shape, variable.strides
        value = Value(wanted, dtype, shape, kind, shape, "model", alias)
        if shape and strides and math.prod(shape) > 1:
            extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            is_padded = alias is None and extent > math.prod(shape)
            expected = (math.prod(shape[at + 1 :]) for at in range(len(shape)))
            is_plain = all(
                n == 1 or a == b for n, a, b in zip(shape, strides, expected, strict=True)
            )
            value = replace(
                value,
                strides=None if is_plain else strides,
                storage_bytes=nbytes_of(dtype, (extent,)) if is_padded else None,
            )
        self.values[wanted] = value
        return wanted

    def constant(self, wanted: str, variable: Variable, data: Any) -> str:
        name = self.add(wanted, variable, "constant")
        self.constants[name] = data
        if isinstance(data, int | float):
            self.values[name] = replace(self.values[name], literal=str(data))
        return name


class Renamer:
    """Follows one call of a routine. `now` has the present value of each variable."""

    def __init__(self, draft: Draft, routine: Routine, prefix: str, now: dict[str, str]) -> None:
        self._draft, self._routine, self._prefix, self.now = draft, routine, prefix, now
        self.wanted: dict[str, str] = {}
        """variable → a better name than its own"""
        steps = routine.instructions
        self._last = {name: at for at, step in enumerate(steps) for name in step.reads}
        ends = (name for name in routine.outputs if isinstance(name, str))
        joined = (name for name, it in routine.variables.items() if it.is_in_parts)
        self._last |= dict.fromkeys((*ends, *joined, *routine.inputs), len(steps))
        self._members: dict[str, list[str]] = {}
        """root → the variables in its storage"""
        for name in now:
            self._members.setdefault(self._root(name), []).append(name)

    def _root(self, name: str) -> str:
        """Two arguments may be views of one tensor."""
        root = self._routine.root(name)
        if root not in self._routine.inputs:
            return root
        value = self._draft.values[self.now[root]]
        while value.alias_of:
            value = self._draft.values[value.alias_of]
        return f"the value {value.name}"

    def _alias(self, name: str) -> str | None:
        """A variable that lasts only within a step has no value, so its own base is taken."""
        variables = self._routine.variables
        while base := variables[name].view_of or variables[name].reuses:
            if base in self.now:
                return self.now[base]
            name = base
        return None

    def bind(self, at: int, step: Instruction, node: str) -> tuple[BoundStep, list[str]]:
        """With the values that are only read because they change with the others."""
        draft, roots = self._draft, dict.fromkeys(map(self._root, step.written))
        sharing = [name for root in roots for name in self._members.get(root, ())]
        renewed = [n for n in sharing if self._last.get(n, -1) > at and n not in step.gives]
        reads = {name: self.now[name] for name in (*step.reads, *renewed)}
        gives = {}
        for name in step.gives:
            alias = self.now.get(name) or self._alias(name)
            if name not in self.now:
                self._members.setdefault(self._root(name), []).append(name)
            variable = self._routine.variables[name]
            gives[name] = self.now[name] = draft.add(
                self.wanted.get(name, self._prefix + name), variable, alias=alias
            )
        for name in renewed:
            old = draft.values[self.now[name]]
            variable, wanted = (
                Variable(old.dtype, old.sizes, old.strides),
                old.name.partition("@")[0],
            )
            gives[name] = self.now[name] = draft.add(f"{wanted}@{node}", variable, alias=old.name)
        copies = [name for name in sharing if name in reads]
        unread = [reads[name] for name in renewed if name not in step.reads]
        return BoundStep(step.run, reads, gives, copies, step.is_pure), unread
