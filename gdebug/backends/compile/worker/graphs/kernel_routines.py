"""Inductor's wrapper as a routine, with an instruction for each kernel and extern call."""

import ast
from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import or_

from torch import fx

from gdebug.backends.compile.private import lineage
from gdebug.backends.compile.private.generated import Generated
from gdebug.backends.compile.worker.graphs.fx_routines import (
    example_variable,
    flops_of,
    is_pure,
    is_random,
)
from gdebug.backends.compile.worker.graphs.routines import (
    Fixed,
    Instruction,
    Routine,
    Variable,
    dtype_name,
)
from gdebug.backends.compile.worker.graphs.wrapper import Section, Statement, Wrapper
from gdebug.backends.pytorch import ops
from gdebug.graph.model import Trait

_OF_ANY_PART = Trait.MULTIPLIES | Trait.CONVOLVES | Trait.SELECTS | Trait.FILLS | Trait.SOFTMAX


class KernelRoutine:
    def __init__(self, generated: Generated, post_grad: fx.GraphModule) -> None:
        self.wrapper, self._generated = Wrapper(generated), generated
        inputs = self.wrapper.inputs
        self.routine = Routine(inputs, [], [], dict.fromkeys(inputs, Variable()))
        self._defined = set(inputs)
        self._setup: dict[str, Statement] = {}
        """What defines a size or a stream. Each instruction that needs one repeats it."""
        sections = self.wrapper.sections()
        for section in sections:
            section.statements = [s for old in section.statements if (s := self._read(old))]
        self._return(sections, post_grad)
        sections = [section for section in sections if section.statements]
        self.marks = {call: at for at, section in enumerate(sections) for call in section.calls}
        """marked call → instruction"""
        uses = {n: at for at, it in enumerate(sections) for s in it.statements for n in s.loads}
        uses |= {name: len(sections) for name in self.routine.outputs if isinstance(name, str)}
        counts = Counter[str]()
        for at, section in enumerate(sections):
            step = self._instruction(section, {name for name, last in uses.items() if last > at})
            counts[step.op] += 1
            step.name += f"#{counts[step.op]}" * (counts[step.op] > 1)
            self.routine.instructions.append(step)
        freed = {name for section in sections for name in section.freed}
        for step in self.routine.instructions[-1:]:  # the wrapper leaves its last frees to Python
            step.holds += [name for name in self.routine.variables if name not in freed]

    def _read(self, statement: Statement) -> Statement | None:
        """Notes the variables that it defines, and gives what runs in its place."""
        variables, buffers = self.routine.variables, self._generated.buffers
        tensors = [name for name in statement.loads if name in variables]
        for name in (name for name in statement.stores if name not in variables):
            buffer = buffers.get(name)
            if buffer is None and (statement.call is None or statement.callee == "get_raw_stream"):
                self._setup[name] = statement
                return None
            found, base = Variable(), next(iter(tensors), None)
            if buffer is not None:
                found = Variable(dtype_name(buffer.dtype), buffer.shape, buffer.strides)
                if buffer.equals and (shape := example_variable(buffer.equals).shape) is not None:
                    found = replace(
                        found,
                        equals=buffer.equals.meta[lineage.EQUALS],
                        reshaped=None if shape == buffer.shape else shape,
                        is_in_parts=buffer.is_in_parts,
                    )
            if statement.call is not None:
                base = next((n for n in buffer.aliases if n in variables), None) if buffer else None
            elif allocation := self.wrapper.reuse_in(statement):
                variables[name] = replace(found, reuses=base)
                return statement.replaced(allocation)
            elif statement.callee.startswith("empty_strided"):
                base = None
            variables[name] = replace(found, view_of=base)
        return statement

    def _return(self, sections: list[Section], post_grad: fx.GraphModule) -> None:
        """An output that is a view is made right after the last write to its storage."""
        routine, ends = self.routine, post_grad.graph.output_node().args[0]
        assert isinstance(ends, tuple | list)
        for at, (expression, end) in enumerate(zip(self.wrapper.returned, ends, strict=True)):
            text = ast.unparse(expression)
            statement = Statement(ast.parse(f"output_{at} = {text}").body[0])
            read = [name for name in statement.loads if name in routine.variables]
            if text in routine.variables:
                routine.outputs.append(text)
            elif not read and self._setup.keys().isdisjoint(statement.loads):
                routine.outputs.append(Fixed(eval(text, self._generated.namespace)))
            else:
                found = example_variable(end) if isinstance(end, fx.Node) else Variable()
                base = read[0] if statement.callee and read else None
                routine.variables[f"output_{at}"] = replace(found, view_of=base)
                routine.outputs.append(f"output_{at}")
                roots = set(map(routine.root, read))
                makers = (s for s in reversed(sections) if roots & self._changes(s))
                is_plain = len(read) <= 1 or statement.callee == "reinterpret_tensor"
                home = next(makers, sections[-1]) if is_plain else sections[-1]
                home.statements.append(statement)

    def _written(self, section: Section) -> list[str]:
        names = {name for call in section.calls for name in self._generated.calls[call].written}
        return sorted(names & self.routine.variables.keys())

    def _changes(self, section: Section) -> set[str]:
        stored = (name for statement in section.statements for name in statement.stores)
        return set(map(self.routine.root, (*stored, *self._written(section))))

    def _with_setup(self, statements: list[Statement]) -> list[Statement]:
        ordered: dict[Statement, None] = {}

        def add(statement: Statement) -> None:
            for name in statement.loads:
                if name in self._setup and self._setup[name] not in ordered:
                    add(self._setup[name])
            ordered[statement] = None

        for statement in statements:
            add(statement)
        return list(ordered)

    def _instruction(self, section: Section, needed: set[str]) -> Instruction:
        variables, written = self.routine.variables, self._written(section)
        statements, buffers = self._with_setup(section.statements), self._generated.buffers
        reads, made = dict[str, None](), dict[str, None]()
        for at, statement in enumerate(statements):
            reads |= {n: None for n in statement.loads if n in self._defined and n not in made}
            made |= {name: None for name in statement.stores if name in variables}
            is_allocation = statement.call is None and statement.callee.startswith("empty_strided")
            if is_allocation and buffers[statement.stores[0]].is_in_parts:  # or it would show junk
                statements[at] = statement.replaced(f"{ast.unparse(statement.node)}.zero_()")
        self._defined.update(made)
        renamed = {variables[n].view_of for n in made if n in buffers and buffers[n].is_in_place}
        gives = [n for n in made if n in needed or (n in buffers and n not in renamed)]
        calls = [self._generated.calls[call] for call in section.calls]
        nodes = sorted({node for call in calls for node in call.nodes})
        main = [s for s in section.statements if s.call is not None] or section.statements
        calling = (s for s in main if s.callee and not s.callee.endswith(".item"))
        named = next((s for s in main if s.callee in self.wrapper.sources), next(calling, main[-1]))
        op = named.callee or (ops.name_of(nodes[-1].target) if nodes else "view")
        code, attributes = self.wrapper.sources.get(op), {"call": ast.unparse(named.node)}
        attributes |= {"ATen nodes": ", ".join(node.name for node in nodes)} if nodes else {}
        if loops := [loop for call in calls for loop in call.loops]:
            attributes["loops"] = ", ".join(loops)
        traits = reduce(or_, (ops.traits_of(ops.name_of(n.target)) for n in nodes), Trait.NONE)
        draws = code is None and any(map(is_random, nodes[-1:]))
        return Instruction(
            op.removeprefix("torch.ops."),
            op,
            list(reads),
            gives,
            self.wrapper.compiled(statements),
            written,
            lineage.origins_of(nodes),
            traits & _OF_ANY_PART | (Trait.RANDOM if draws else Trait.NONE),
            attributes,
            code,
            list(section.freed),
            [
                (self.marks[at], why)
                for call in calls
                for at, why in call.unfused
                if at in self.marks
            ],
            flops=sum(map(flops_of, nodes)),
            is_pure=all(map(is_pure, nodes)),
        )
