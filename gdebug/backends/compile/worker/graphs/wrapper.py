"""Inductor's wrapper, cut at its calls. It is Python on every device, whatever the kernels are."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gdebug.backends.compile.private.generated import Generated, MarkedCall
from gdebug.backends.compile.private.scheduling import BEGINS, ENDS
from gdebug.errors import OptimizerError


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    contexts: tuple[ast.withitem, ...] = ()
    """Those of the `with` blocks around it, such as a device guard."""
    call: int | None = None
    """The marked call that it belongs to."""

    def _names(self, kind: type) -> list[str]:
        names = (n for n in ast.walk(self.node) if isinstance(n, ast.Name))
        return list(dict.fromkeys(n.id for n in names if isinstance(n.ctx, kind)))

    @property
    def loads(self) -> list[str]:
        return self._names(ast.Load)

    @property
    def stores(self) -> list[str]:
        return self._names(ast.Store)

    @property
    def deletes(self) -> list[str]:
        return self._names(ast.Del) if isinstance(self.node, ast.Delete) else []

    @property
    def is_check(self) -> bool:
        return isinstance(self.node, ast.Expr) and self.callee.startswith("assert_")

    @property
    def callee(self) -> str:
        call = getattr(self.node, "value", None)
        return ast.unparse(call.func).removesuffix(".run") if isinstance(call, ast.Call) else ""

    def replaced(self, text: str) -> "Statement":
        return Statement(ast.parse(text).body[0], self.contexts, self.call)

    def whole(self) -> ast.stmt:
        return ast.With(list(self.contexts), [self.node]) if self.contexts else self.node


@dataclass(eq=False)
class Section:
    """A call, with the allocations and views before it."""

    statements: list[Statement] = field(default_factory=list)
    calls: list[int] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)
    """After it."""


class Wrapper:
    def __init__(self, generated: Generated) -> None:
        self.generated, tree = generated, ast.parse(generated.source)
        functions = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef))
        body = next(function for function in functions if function.name == "call").body
        lines = generated.source.split("\n")
        begins, ends = (
            [at for at, line in enumerate(lines, 1) if line.strip() == mark]
            for mark in (BEGINS, ENDS)
        )
        if not len(begins) == len(ends) == len(generated.calls):
            raise OptimizerError("gdebug cannot follow the wrapper that Inductor wrote.")
        spans = zip(begins, ends, strict=True)
        owners = {line: at for at, span in enumerate(spans) for line in range(*span)}
        *self.statements, last = (
            Statement(node, contexts, owners.get(node.lineno)) for node, contexts in _flat(body, ())
        )
        assert isinstance(last.node, ast.Return) and isinstance(last.node.value, ast.Tuple)
        self.returned, self._return = last.node.value.elts, last
        is_unpacking = (s for s in self.statements if s.loads == ["args"] and s.stores)
        self.inputs = next((s.stores for s in is_unpacking), [])
        self.sources = dict(_kernel_sources(tree))

    def reuse_in(self, statement: Statement) -> str:
        """An allocation that can stand for the statement, if that only takes over storage."""
        buffer = self.generated.buffers.get(next(iter(statement.stores), ""))
        is_reuse = buffer and statement.call is None and not buffer.is_in_place
        return buffer.allocation if buffer and is_reuse else ""

    def sections(self) -> list[Section]:
        """The last is what follows the last call."""
        found, calls = [Section()], self.generated.calls
        for statement, after in zip(self.statements, [*self.statements[1:], None], strict=True):
            if statement.loads == ["args"] or statement.is_check:
                pass
            elif statement.deletes:
                is_between = not found[-1].calls and len(found) > 1
                found[-2 if is_between else -1].freed += statement.deletes
            else:
                found[-1].statements.append(statement)
            if statement.call is not None and (after is None or after.call != statement.call):
                found[-1].calls.append(statement.call)
                if not _joins(found, calls[statement.call]):
                    found.append(Section())
        return found

    def compiled(self, statements: Iterable[Statement]) -> Callable[[dict[str, Any]], None]:
        module = ast.fix_missing_locations(ast.Module([s.whole() for s in statements], []))
        code, namespace = compile(module, "<wrapper>", "exec"), self.generated.namespace
        return lambda variables: exec(code, namespace, variables)

    def marked(
        self, marks: dict[int, int], reuse: bool, mark: Callable[[int, bool], None]
    ) -> Callable[[list[Any]], Any]:
        """The wrapper itself, calling `mark` before and after the calls that `marks` has."""
        body: list[ast.stmt] = []
        calls = [None, *(statement.call for statement in self.statements), None]
        for at, statement in enumerate(self.statements):
            number = marks.get(-1 if statement.call is None else statement.call)
            if not reuse and (allocation := self.reuse_in(statement)):
                body += ast.parse("\n".join(f"{n} = None" for n in self._buffers(statement))).body
                statement = statement.replaced(allocation)
            if number is not None and calls[at] != statement.call:
                body += ast.parse(f"_mark({number}, True)").body
            body.append(statement.whole())
            if number is not None and calls[at + 2] != statement.call:
                body += ast.parse(f"_mark({number}, False)").body
        module = ast.parse("def call(args, _mark): pass")
        assert isinstance(module.body[0], ast.FunctionDef)
        module.body[0].body = [*body, self._return.whole()]
        made: dict[str, Any] = {}
        code = compile(ast.fix_missing_locations(module), "<wrapper>", "exec")
        exec(code, self.generated.namespace, made)
        return lambda args: made["call"](args, mark)

    def _buffers(self, statement: Statement) -> list[str]:
        return [n for n in statement.loads if n in self.generated.buffers or n in self.inputs][:1]


def _joins(sections: list[Section], call: MarkedCall) -> bool:
    """Picking a result of the call before belongs to that call."""
    made = {n for section in sections[-2:-1] for s in section.statements for n in s.stores}
    own = sections[-1]
    if not call.is_unpacking or not all(made & set(s.loads) for s in own.statements):
        return False
    sections[-2].statements += own.statements
    sections[-2].calls += own.calls
    sections[-2].freed += own.freed
    sections[-1] = Section()
    return True


def _flat(
    body: Sequence[ast.stmt], contexts: tuple[ast.withitem, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.withitem, ...]]]:
    for node in body:
        if isinstance(node, ast.With):
            yield from _flat(node.body, (*contexts, *node.items))
        else:
            yield node, contexts


def _kernel_sources(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """A kernel is defined as `name = async_compile.language(…, '''source''')`."""
    for statement in map(Statement, tree.body):
        if statement.callee.startswith("async_compile.") and statement.stores:
            constants = (n.value for n in ast.walk(statement.node) if isinstance(n, ast.Constant))
            texts = [text for text in constants if isinstance(text, str)]
            yield statement.stores[0], max(texts, key=len, default="").strip("\n")
