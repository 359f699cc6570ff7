"""Why a fusion of the transformer optimizer gave up at a node.

A fusion is a function that walks paths of ops and returns at the first thing amiss, mostly without
a word. So its walks are recorded, and the `if` that it returned from is read from its source.
"""

import ast
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from onnx import NodeProto

_LONGEST_CHECK = 120


@dataclass(frozen=True)
class PathWalk:
    """One look for a path of ops."""

    matched: tuple[NodeProto, ...]
    stop: NodeProto | None = None
    """None if the whole path is there."""
    reason: str = ""
    beyond: int = 0
    """The ops of the path that are there behind `stop`."""


@dataclass(frozen=True)
class GivingUp:
    node: NodeProto
    reason: str
    matched: int
    checks: int
    """Those that were passed before this one."""
    is_on_a_path: bool = False

    @property
    def progress(self) -> int:
        return self.matched + self.checks


def walk(
    start: NodeProto,
    ops: Sequence[str],
    inputs: Sequence[int | None] | None,
    producers: Mapping[str, NodeProto],
    may_skip: bool = True,
) -> PathWalk:
    """Up from `start`, through the given input of each node, or any where that is None."""
    inputs, node, matched = inputs or [None] * len(ops), start, list[NodeProto]()
    for at, (op, index) in enumerate(zip(ops, inputs, strict=True)):
        names = node.input[:] if index is None else node.input[index : index + 1]
        parents = [p for n in names if (p := producers.get(n)) and p.op_type != "Constant"]
        if found := next((parent for parent in parents if parent.op_type == op), None):
            matched.append(node := found)
            continue
        if not parents:
            what = "a constant or an input" if any(names) else "no input"
            return PathWalk(tuple(matched), node, f"wanted {op}, found {what}")
        ways = [(ops[at:], [None, *inputs[at + 1 :]]), (ops[at + 1 :], inputs[at + 1 :])]
        beyond = [  # with the parent skipped, or taken for the op that is wanted
            max(len(walk(parent, *way, producers, False).matched) for way in ways)
            if may_skip
            else 0
            for parent in parents
        ]
        stop = parents[beyond.index(max(beyond))]
        return PathWalk(tuple(matched), stop, f"wanted {op}, found {stop.op_type}", max(beyond))
    return PathWalk(tuple(matched))


@dataclass
class FusionAttempt:
    """One call of a fusion, at one node."""

    anchor: NodeProto
    walks: dict[FrameType, list[PathWalk]] = field(default_factory=dict)
    """By the call of the fusion's own code that made them. A frame keeps its last line."""

    @property
    def matched(self) -> int:
        return self._matched([each for walks in self.walks.values() for each in walks])

    def _matched(self, walks: Sequence[PathWalk]) -> int:
        return len({self.anchor.name, *(node.name for each in walks for node in each.matched)})

    def ending(self) -> GivingUp | None:
        """Of the functions that it tried, the one that got furthest."""
        found = [stop for frame in self.walks if (stop := self._stop_of(frame))]
        return max(found, key=lambda stop: stop.progress, default=None)

    def _stop_of(self, frame: FrameType) -> GivingUp | None:
        guard = _guards(frame.f_code).get(frame.f_lineno)
        if guard is None:
            return None
        walks = self.walks[frame]
        whole = [each for each in walks if each.stop is None]
        after = list(takewhile(lambda each: each.stop is not None, reversed(walks)))
        if after and guard.is_for_none:
            best = max(after, key=lambda each: len(each.matched) + each.beyond)
            matched = self._matched([*whole, best]) + best.beyond
            reason = best.reason + (guard.context if not best.matched else "")
            return GivingUp(best.stop or self.anchor, reason, matched, guard.passed, True)
        matched = self._matched(whole)
        node, reason = next(_wrong_ops(guard.test, frame), (self.anchor, guard.text))
        return GivingUp(node, reason, matched, guard.passed)


@dataclass(frozen=True)
class _Guard:
    """A condition under which a function returns with nothing."""

    test: ast.expr
    passed: int
    """How many come before it."""
    logged: str
    within: ast.expr | None
    """The condition of the branch that it stands in."""

    @property
    def is_for_none(self) -> bool:
        last = self.test.values[-1] if isinstance(self.test, ast.BoolOp) else self.test
        text = ast.unparse(last).removesuffix(" is None").removeprefix("not ")
        return text.isidentifier() or text.startswith("self.model.match_parent")

    @property
    def text(self) -> str:
        if self.logged:
            return f"the fusion says: {self.logged}"
        return f"the fusion gives up if {_quoted(self.test)}"

    @property
    def context(self) -> str:
        return f"; it looks there because {_quoted(self.within)}" if self.within else ""


def _quoted(test: ast.expr) -> str:
    text = ast.unparse(test).replace("self.model.", "").replace("self.", "")
    return f"`{text}`" if len(text) <= _LONGEST_CHECK else f"`{text[:_LONGEST_CHECK]}…`"


@cache
def _functions(filename: str) -> dict[tuple[str, int], ast.FunctionDef]:
    nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    return {(n.name, n.lineno): n for n in nodes if isinstance(n, ast.FunctionDef)}


@cache
def _guards(code: CodeType) -> dict[int, _Guard]:
    """By the line of the `return`."""
    function = _functions(code.co_filename).get((code.co_name, code.co_firstlineno))
    tests, within = {}, dict[ast.stmt, ast.expr]()
    for branch in ast.walk(function) if function else ():
        if isinstance(branch, ast.If):
            for body, test in ((branch.body, branch.test), (branch.orelse, _negated(branch.test))):
                within |= dict.fromkeys(body, test)
                if body and isinstance(last := body[-1], ast.Return) and _is_nothing(last.value):
                    tests[last.lineno] = test, _logged(body), within.get(branch)
    return {
        line: _Guard(tests[line][0], at, *tests[line][1:]) for at, line in enumerate(sorted(tests))
    }


def _logged(body: Sequence[ast.stmt]) -> str:
    for statement in body:
        match statement:
            case ast.Expr(
                ast.Call(ast.Attribute(ast.Name("logger")), [ast.Constant(str(text)), *_])
            ):
                return re.sub(r"%[sd]", "…", text)
    return ""


def _is_nothing(result: ast.expr | None) -> bool:
    parts = result.elts if isinstance(result, ast.Tuple) else [result] if result else []
    return all(isinstance(part, ast.Constant) and not part.value for part in parts)


def _negated(test: ast.expr) -> ast.expr:
    opposites: dict[type, ast.cmpop] = {
        ast.IsNot: ast.Is(),
        ast.Eq: ast.NotEq(),
        ast.In: ast.NotIn(),
    }
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in opposites:
        return ast.Compare(test.left, [opposites[type(test.ops[0])]], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def _wrong_ops(test: ast.expr, frame: FrameType) -> Iterator[tuple[NodeProto, str]]:
    """From a condition such as `children[0].op_type != "Add"`."""
    for part in ast.walk(test):
        match part:
            case ast.Compare(ast.Attribute(subject, "op_type"), [ast.NotEq() | ast.NotIn()], [ops]):
                node = _looked_up(subject, frame.f_locals)
                wanted = [str(op.value) for op in ast.walk(ops) if isinstance(op, ast.Constant)]
                if isinstance(node, NodeProto) and wanted and node.op_type not in wanted:
                    yield node, f"wanted {' or '.join(wanted)}, found {node.op_type}"


def _looked_up(subject: ast.expr, variables: Mapping[str, Any]) -> Any:
    match subject:
        case ast.Name(name):
            return variables.get(name)
        case ast.Subscript(ast.Name(name), ast.Constant(int(at))):
            items = variables.get(name)
            return items[at] if isinstance(items, list) and at < len(items) else None
    return None
