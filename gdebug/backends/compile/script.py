"""A script that shows a fault of Dynamo's. That lies in the Python, so it has the user's source."""

import ast
import contextlib
import dis
import inspect
import linecache
import math
import pickle
import pkgutil
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from gdebug.backends.compile.private import state
from gdebug.backends.compile.users_code import is_users
from gdebug.backends.pytorch.modules import Call
from gdebug.errors import UsageError

DEFAULT_BOUNDS = """\
rtol = max(1e-4, 8 * torch.finfo(e.dtype).eps) if e.is_floating_point() else 0
        atol = rtol and e.numel() and rtol * e.detach().nan_to_num(0, 0, 0).abs().max().item()"""
_SCRIPT = '''\
"""Runs a model in eager mode and under Dynamo alone, and fails if they differ."""

from __future__ import annotations

{imports}

{definitions}


def _results(wrap):
    """The outputs, the arguments and the state after the call, and any gradients."""
    # It is a pickle of the model and its inputs, which names the classes above.
    path = Path(__file__).with_name("tensors.pt")
    model, args, kwargs, names = torch.load(path, weights_only=False)
    globals().update(names)
    parts = [it for it in (model, *names.values()) if isinstance(it, torch.nn.Module)]
    for part in parts:
        {mode}
    given = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    given += [it for part in parts for it in (*part.parameters(), *part.buffers())]
    torch.manual_seed(0)
    with torch.set_grad_enabled({differentiates}):
        outputs = tree_leaves(wrap(model)(*args, **kwargs))
    torch.manual_seed(0)
    for y in outputs:
        if getattr(y, "requires_grad", False):
            y.backward(torch.rand_like(y) + 0.5, retain_graph=True)
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in given]
    return [*outputs, *given, *gradients]


if __name__ == "__main__":
    with torch.compiler.set_stance("force_eager"):
        _expected = _results(lambda model: model)
    with torch._dynamo.config.patch({settings!r}):
        _actual = _results(lambda model: torch.compile(model, backend="eager", dynamic={dynamic!r}))
    assert len(_actual) == len(_expected), "The numbers of results differ."
    for a, e in zip(_actual, _expected):
        if not (isinstance(a, torch.Tensor) and isinstance(e, torch.Tensor)):
            is_plain = isinstance(e, (int, float, str))
            assert type(a) is type(e) and (not is_plain or a == e), f"{{a!r}} is not {{e!r}}"
            continue
        {bounds}
        torch.testing.assert_close(a, e, atol=atol, rtol=rtol, equal_nan=True)
    print("They agree.")
'''
_OP = """\
if not hasattr(torch.ops.{0}, "{1}"):
    _op = torch.library.custom_op("{0}::{1}", _parts[0], mutates_args={written}, schema={schema!r})
    if _parts[1]:
        _op.register_fake(_parts[1])
    if _parts[2]:
        _op.register_autograd(_parts[2], setup_context=_parts[3])"""
_IMPORTS = (
    "from pathlib import Path",
    "import torch",
    "from torch.utils._pytree import tree_leaves",
)


def _is_definition(item: Any) -> bool:
    return isinstance(item, type | types.FunctionType) and is_users(item.__module__)


def _is_finite(item: Any) -> bool:
    return type(item) is float and math.isfinite(item)


def _functions(item: Any) -> list[types.FunctionType]:
    members = vars(item).values() if isinstance(item, type) else [item]
    found = (inspect.unwrap(it) for it in members if isinstance(it, types.FunctionType))
    written = (it for it in found if isinstance(it, types.FunctionType) and is_users(it.__module__))
    return [it for it in written if linecache.getlines(it.__code__.co_filename)]


def _source_of(item: Any, is_bare: bool) -> str:
    """`inspect` finds no class of a notebook's cell, and takes a lambda for its whole line."""
    for code in (function.__code__ for function in _functions(item)):
        text = "".join(linecache.getlines(code.co_filename))
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" == item.__name__:
                names = {it.arg for it in node.args.args}
                if node.lineno == code.co_firstlineno and names <= set(code.co_varnames):
                    return ast.unparse(node)
            elif isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == item.__name__:
                first = min(it.lineno for it in (node, *node.decorator_list))
                if first <= code.co_firstlineno <= (node.end_lineno or 0):
                    first = node.lineno if is_bare else first
                    lines = text.split("\n")[first - 1 : node.end_lineno]
                    return textwrap.dedent("\n".join(lines))
    return textwrap.dedent(inspect.getsource(item))


def _globals_in(code: types.CodeType) -> Iterator[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (it.argval for it in dis.get_instructions(code) if it.opname in loads)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_in(inner)


def _visible_from(item: Any) -> dict[str, Any]:
    names = dict(getattr(sys.modules.get(item.__module__), "__dict__", {}))
    names |= {base.__name__: base for base in getattr(item, "__bases__", ())}
    for function in _functions(item):
        names |= function.__globals__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # it is empty
                names[name] = cell.cell_contents
    return names


class Sources:
    """The user's classes and functions, each after those that it names."""

    def __init__(self, imports: Iterable[str] = ()) -> None:
        self.imports, self.definitions = dict.fromkeys(imports), list[str]()
        self.objects: dict[str, Any] = {}
        """The globals that cannot be written as code."""
        self._defined: dict[Any, str] = {}
        self._bound: set[str] = set()

    def expression(self, item: Any) -> str:
        return self.define(item) if _is_definition(item) else repr(item)

    def define_op(self, target: Any) -> None:
        """If it is a custom op of the user's. Where that exists already, it is left alone."""
        found = state.custom_op_behind(target)
        if found is None or found[0] in self._bound or not _is_definition(found[2][0]):
            return
        name, schema, parts = found
        self._bound.add(name)
        self.definitions.append("_parts = []")
        for part in parts:  # two of them may have one name, such as `_`
            known = self.define(part, is_bare=True) if _is_definition(part) else None
            self.definitions.append(f"_parts.append({known})")
        written = state.written_by(name, schema)
        self.definitions.append(_OP.format(*name.split("::"), written=written, schema=schema))

    def define(self, item: Any, is_bare: bool = False) -> str:
        """Its name in the script. With `is_bare`, it has no decorators."""
        if item not in self._defined:
            source, is_lambda = _source_of(item, is_bare), item.__name__ == "<lambda>"
            name = f"function_{len(self._defined)}" if is_lambda else item.__name__
            self._defined[item], visible = name, _visible_from(item)
            self._bound.add(name)
            for used in _globals_in(compile(source, "<source>", "exec")):
                if used in visible and used not in self._bound and not used.startswith("__"):
                    self._bound.add(used)
                    self._bind(used, visible[used])
            self.definitions.append(f"{name} = {source}" if is_lambda else source.rstrip())
        return self._defined[item]

    def _bind(self, name: str, item: Any) -> None:
        home, own = getattr(item, "__module__", None), getattr(item, "__name__", "")
        alias = f" as {name}" * (name != own)
        if isinstance(item, types.ModuleType) and own.startswith("torch.ops"):
            self.definitions.append(f"{name} = {own}")
        elif isinstance(item, types.ModuleType):
            self.imports[f"import {own}{alias}" + "  # your own" * is_users(own)] = None
        elif _is_definition(item):
            if (defined := self.define(item)) != name:
                self.definitions.append(f"{name} = {defined}")
        elif callable(item) and getattr(sys.modules.get(str(home)), own, None) is item:
            self.imports[f"from {home} import {own}{alias}"] = None
        elif item is None or type(item) in (bool, int, str) or _is_finite(item):
            self.definitions.append(f"{name} = {item!r}")
        else:
            self.objects[name] = item


def write_script(
    folder: Path,
    model: Any,
    call: Call,
    train: bool,
    dynamic: bool | None,
    settings: Mapping[str, Any],
    bounds: tuple[float, float] | None,
) -> None:
    """`settings` are those of Dynamo's config."""
    sources = Sources(_IMPORTS)

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if _is_definition(item):
                return pkgutil.resolve_name, (f"__main__:{sources.define(item)}",)
            return NotImplemented

    pickling, count = types.SimpleNamespace(Pickler=Pickler, __name__="pickle"), -1
    try:
        while count != len(sources.objects):  # pickling an object finds its class, and so on
            count, content = len(sources.objects), (model, call.args, call.kwargs)
            torch.save((*content, dict(sources.objects)), folder / "tensors.pt", pickling)
    except (OSError, SyntaxError, TypeError, AttributeError, pickle.PickleError) as error:
        raise UsageError(
            f"A fault of Dynamo's needs your Python source, which cannot be written out: {error}."
        ) from None
    keeps_modes = train and isinstance(model, torch.nn.Module) and model.training
    text = _SCRIPT.format(
        imports="\n".join(sources.imports),
        definitions="\n" + "\n\n\n".join(sources.definitions),
        mode="part.zero_grad()" if keeps_modes else f"part.train({train}).zero_grad()",
        differentiates=train or any(tensor.requires_grad for tensor in call.tensors()),
        settings={n: it for n, it in settings.items() if isinstance(it, int | float | str)},
        dynamic=dynamic,
        bounds=f"atol, rtol = {bounds!r}" if bounds else DEFAULT_BOUNDS,
    )
    (folder / "repro.py").write_text(text, encoding="utf-8")
