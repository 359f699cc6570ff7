"""What an `ExportedProgram` holds for: its constraints on sizes, and its own result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backends.pytorch.eager import EagerRun, tried_eagerly
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.private import size_conditions, size_expression
from gdebug.backends.quiet import quiet


@dataclass(frozen=True)
class Constraints:
    """Sizes and conditions are sympy expressions over the exporter's symbols."""

    shapes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """By input, in the order of the call's tensors."""
    conditions: Sequence[Any] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    """The user's names for symbols."""

    @staticmethod
    def of(program: Any, names: Mapping[str, str] | None = None) -> "Constraints":
        own = set(program.graph_signature.user_inputs)
        tensors = {
            node.name: node.meta["val"]
            for node in program.graph.find_nodes(op="placeholder")
            if node.name in own and isinstance(node.meta.get("val"), torch.Tensor)
        }
        shapes = {name: tuple(map(size_expression, t.shape)) for name, t in tensors.items()}
        conditions = size_conditions([size for t in tensors.values() for size in t.shape])
        for size, bounds in program.range_constraints.items():
            # The exporter assumes 2 or more of every size, and mostly holds for 0 and 1 too.
            conditions += [size >= bounds.lower] if bounds.lower > 2 else []
            conditions += [size <= bounds.upper] if bounds.upper.is_Integer else []
        return Constraints(shapes, conditions, names or {})

    def broken_by(self, shapes: Sequence[Sequence[int]]) -> str:
        """A sentence, if inputs of these shapes are outside the constraints."""
        if list(map(len, shapes)) != list(map(len, self.shapes.values())):
            return ""
        axes = [
            (f'axis {axis} of "{name}"', wanted, size)
            for (name, dims), shape in zip(self.shapes.items(), shapes, strict=True)
            for axis, (wanted, size) in enumerate(zip(dims, shape, strict=True))
        ]
        sizes, names = {}, {}
        for place, wanted, size in axes:
            if getattr(wanted, "is_Symbol", False) and wanted not in sizes:
                sizes[wanted], names[str(wanted)] = size, self.names.get(str(wanted), place)

        def worded(expression: Any) -> str:
            text = re.sub(r"^Eq\((.*), (.*?)\)$", r"\1 == \2", str(expression))
            text = re.sub(r"^Ne\((.*), (.*?)\)$", r"\1 != \2", text)
            return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), text)

        def sentence(had: str, needed: str) -> str:
            return f"The size {had} is outside the export's constraints, which need {needed}."

        for place, wanted, size in axes:
            needed = wanted if isinstance(wanted, int) else wanted.subs(sizes)
            if needed != size and not getattr(needed, "free_symbols", None):
                return sentence(f"{size} of {place}", worded(wanted))
        for condition in self.conditions:
            if condition.free_symbols <= sizes.keys() and not _holds(condition, sizes):
                symbols = sorted(condition.free_symbols, key=str)
                had = ", ".join(f"{names[str(s)]} = {sizes[s]}" for s in symbols)
                return sentence(had, worded(condition))
        return ""


def _holds(condition: Any, sizes: Mapping[Any, int]) -> bool:
    try:
        return bool(condition.subs(sizes))
    except ZeroDivisionError:
        return False


class ProgramReference:
    """An `ExportedProgram` run by PyTorch."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self.constraints = Constraints.of(program)
        namespaces = {getattr(node.target, "namespace", "") for node in program.graph.nodes}
        self._has_stand_ins = "onnx_symbolic" in namespaces

    @cached_property
    def module(self) -> torch.nn.Module:
        with quiet("torch"):
            module: torch.nn.Module = self._program.module()
        return module

    def name_sizes(self, shapes: Sequence[Sequence[int | str]]) -> None:
        """As these shapes of its inputs do, where they have more than the exporter's symbols."""
        names = {
            str(symbol): name
            for own, named in zip(self.constraints.shapes.values(), shapes, strict=False)
            for symbol, name in zip(own, named, strict=False)
            if isinstance(name, str) and name != str(symbol)
        }
        self.constraints = replace(self.constraints, names=names)

    def outside(self, call: Call) -> str:
        return self.constraints.broken_by([tensor.shape for tensor in call.tensors()])

    def run(
        self, call: Call, after: EagerRun | None = None, keeps_state: bool = False
    ) -> EagerRun | Unavailable:
        """Outside its constraints a program may run, and give what its model would not."""
        if self._has_stand_ins:
            return Unavailable("The program holds ONNX ops that PyTorch only stands in for.")
        if self.outside(call):
            return Unavailable("A program says nothing of its model outside its constraints.")
        run = tried_eagerly(self.module, call, after, keeps_state)
        if isinstance(run, Unavailable):
            return run
        return replace(run, record=replace(run.record, modules=[]))
