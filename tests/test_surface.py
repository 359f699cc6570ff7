"""What programs may rely on. Additions pass; a removal, a rename or another default fails.

`surface.json` is the first release's (commit ad29c52). After a release, `python
tests/test_surface.py` pins that one.
"""

import dataclasses
import inspect
import json
import re
import tempfile
import typing
from importlib import import_module
from pathlib import Path

import click
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell

import gdebug
from gdebug import cli, examples

PINNED = Path(__file__).with_name("surface.json")
SAVED = Path(__file__).parent / "saved" / "v1"
NEVER_CONSTRUCTED = ("Session", "Run", "Memory", "Recompute", "Pass")
PROTOCOLS = ("__iter__", "__len__", "__getitem__", "__contains__", "__bool__", "__enter__")
PROTOCOLS += ("__exit__", "_repr_html_", "_repr_mimebundle_")
EXAMPLES = {"training": "small_language_model", "transformer": "small_transformer"}
SENTINEL = "<sentinel>"


def parameters(function):
    """Each as its name, its kind and its default."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return SENTINEL if repr(value).startswith("<") else repr(value)

    found = inspect.signature(function).parameters.values()
    shown = (p for p in found if p.name != "self" and not p.name.startswith("_"))
    return [[p.name, p.kind.name, default(p.default)] for p in shown]


def members(thing):
    """Of a class or an instance. A method has its parameters; no property is evaluated."""
    kind = thing if isinstance(thing, type) else type(thing)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    fields = [f.name for f in fields] or getattr(kind, "_fields", [])
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    found = {}
    for name in sorted({*dir(thing), *fields} - set(dir(builtin))):
        if not name.startswith("_") or name in PROTOCOLS:
            member = inspect.getattr_static(kind, name, None)
            if inspect.isfunction(member) and name not in fields:
                found[name] = "read" if name in PROTOCOLS else parameters(member)
            else:
                found[name] = "write" if getattr(member, "fset", None) else "read"
    return {"members": found, "fields": [name for name in fields if not name.startswith("_")]}


def results():
    """One of each kind of object that a session hands out, by the way to it."""
    x = np.random.default_rng(1).standard_normal((4, 16), np.float32)
    with (
        gdebug.debug(examples.faulty_fusion(), x) as s,
        gdebug.load(SAVED / "aten_training.gdebug") as step,
        gdebug.load(SAVED / "pair.gdebug") as pair,
        tempfile.TemporaryDirectory() as folder,
    ):
        s.passes.enable("onnxscript")
        run = s.run().break_on(nonfinite=True).resume()
        value, compare, memory = run.node.outputs[0], s.compare(), s.memory()
        profile, blame, recompute = step.profile(), s.blame(), step.recompute
        return {
            "Session": s,
            "Session.passes": s.passes,
            "Pass": s.passes["add_0_rule"],
            "Pass.effect": s.passes["add_0_rule"].effect,
            "Graph.training": step.exported.training,
            "Graph.table()": s.exported.table(),
            "Graph.table().rows": s.exported.table().rows[0],
            "Node.source": next(node.source for node in step.exported.nodes if node.source),
            "Run": run,
            "Run.breakpoints": run.breakpoints[0],
            "Run.summary()": run.summary(value),
            "Run.window()": run.window(value),
            "Run.placement()": run.placement(run.node),
            "Comparison.rows": compare.rows[0],
            "Comparison.layers": pair.compare().layers[0],
            "Comparison.export": step.compare().export,
            "Comparison.tolerances": next(iter(compare.tolerances.values())),
            "Blame.save_repro()": blame.save_repro(Path(folder, "repro")),
            "Profile.nodes": profile.nodes[0],
            "Profile.samples": profile.samples[0],
            "Memory": memory,
            "Memory.managed": memory.managed,
            "Memory.measured()": step.memory().measured(),
            "Memory.can_share()": memory.can_share(*(b.name for b in memory.buffers[:2])),
            "Memory.check()": typing.get_type_hints(gdebug.Memory.check)["return"],
            "Recompute.footprint()": recompute.footprint(),
            "Recompute.frontier()": recompute.frontier()[0],
            "RecomputeOption.occurrences": recompute[0].occurrences[0],
            "BudgetError": gdebug.BudgetError("too little"),
        }


def command_line(command, path="gdebug"):
    """By subcommand: its arguments in order, and each flag with its default."""
    found = {"arguments": [p.name for p in command.params if isinstance(p, click.Argument)]}
    for option in (p for p in command.params if isinstance(p, click.Option)):
        info = option.to_info_dict()
        default = info["default"] if isinstance(info["default"], str | int | float) else None
        for flag in (*option.opts, *option.secondary_opts):
            found[flag] = [info["is_flag"], info["multiple"], default or None]
    yield path, found
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{path} {name}")


def magic_flags():
    shell = InteractiveShell.instance()
    try:
        gdebug.load_ipython_extension(shell)
        text = shell.find_line_magic("gdebug").__doc__
        gdebug.unload_ipython_extension(shell)
    finally:
        InteractiveShell.clear_instance()
    listed = re.findall(r"^  (--[a-z-]+)( [A-Z{])?", text, re.MULTILINE)
    return {flag: "takes a value" if value else "is a switch" for flag, value in listed}


def page_hooks():
    text = (Path(gdebug.__file__).parents[1] / "docs" / "page.md").read_text(encoding="utf-8")
    table = text.partition("## Hooks for scripts")[2].partition("\n## ")[0]
    return dict.fromkeys(re.findall("`(.+?)`", table), "documented")


def surface():
    named = {name: getattr(gdebug, name) for name in gdebug.__all__}
    classes = {name: thing for name, thing in named.items() if isinstance(thing, type)}
    errors = {name: kind for name, kind in classes.items() if issubclass(kind, Exception)}
    functions = {
        name: thing
        for name, thing in named.items()
        if name not in NEVER_CONSTRUCTED and (name not in errors or name == "BudgetError")
    }
    functions |= {f"examples.{name}": getattr(examples, name) for name in examples.__all__}
    for module, name in EXAMPLES.items():
        functions[f"examples.{module}.{name}"] = getattr(
            import_module(f"gdebug.examples.{module}"), name
        )
    return {
        "names": dict.fromkeys(gdebug.__all__, "exported"),
        "calls": {name: parameters(function) for name, function in functions.items()},
        "objects": {name: members(thing) for name, thing in (classes | results()).items()},
        "errors": {
            name: {base: "catches it" for base in errors if issubclass(kind, errors[base])}
            for name, kind in errors.items()
        },
        "command": dict(command_line(cli.command)),
        "magic": magic_flags(),
        "page": page_hooks(),
    }


def broken_calls(old, new):
    """Why a call that fitted the `old` parameters may not fit the `new`."""
    now = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    kinds = [kind for _, kind, _ in new]
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"no longer takes *{name}"
        elif name not in now:
            yield f"no longer takes {name}"
        else:
            at, new_kind, new_default = now[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} is now {new_kind}"
            if kind != "KEYWORD_ONLY" and at != place:
                yield f"{name} has moved"
            is_free = default is None or (default == SENTINEL and new_default is not None)
            if new_default != default and not is_free:
                yield f"the default of {name} was {default} and is {new_default}"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR_") and all(name != p[0] for p in old):
            yield f"now needs {name}"


def breaks(old, new, path=()):
    where = " › ".join(path)
    if isinstance(old, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], (*path, key))
            else:
                yield f"{where} › {key} is gone"
    elif path[-1] in ("fields", "arguments") and path[-2] != "members":
        if new[: len(old)] != old:
            yield f"{where} began {old} and are {new}"
    elif isinstance(old, list) and isinstance(new, list) and path[0] != "command":
        yield from (f"{where}: {problem}" for problem in broken_calls(old, new))
    elif old != new and (old, new) != ("read", "write"):
        yield f"{where} was {old} and is {new}"


def test_nothing_that_was_released_is_gone_or_changed():
    assert list(breaks(json.loads(PINNED.read_text(encoding="utf-8")), surface())) == []


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=1, d=0, *, e=3, c=2, **more: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda z, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_a_signature_that_takes_every_old_call_passes(function, fits):
    old = {"calls": {"f": parameters(lambda a, b=1, *, c=2: 0)}}
    assert (not list(breaks(old, {"calls": {"f": parameters(function)}}))) == fits


if __name__ == "__main__":
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(one)}" for name, one in entries.items())
        + "\n }"
        for part, entries in surface().items()
    )
    PINNED.write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")
