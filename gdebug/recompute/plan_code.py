"""A plan in the terms of the user's own model, and as code that needs no gdebug."""

import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files

from gdebug.backend.planner import KeyedPlan, Point
from gdebug.errors import UsageError
from gdebug.graph.model import Graph, Node, Trait
from gdebug.recompute.layers import find_layers
from gdebug.tables import format_bytes, format_flops

_SOURCE = "backends/aten/training/runtime/{}.py"
_ANNOTATION = re.compile(
    r"  # type: ignore.*|^_Any: .*\n|(?<=\)) -> [^:]*(?=:)"
    r'|(?<=\w): (?:_Any|"?_Keys"?|_Saved|torch\.Tensor|list\[\w+\]|dict\[.*\](?= =)'
    r"|int|str|bool|type|object)(?=[,)\n]| =)",
    re.MULTILINE,
)
_SIGNATURE = re.compile(r"(def \w+\()\s*(.*?)\s*\):$", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import .*|from gdebug\S* import (?:\([^)]*\)|.*))\n", re.MULTILINE)
_NUMBERED = re.compile(r"((?:[A-Za-z_]\w*\.)*)(0|[1-9]\d*)((?:\.\w+)*)", re.ASCII)


def keyed(graph: Graph, plan: Collection[str], precision: str | None) -> KeyedPlan:
    assert graph.training is not None
    if any(name not in graph.training.keys for name in plan):
        raise UsageError(
            "This session was saved by an earlier release, without the keys that a plan needs. "
            "Open it with its model: gdebug.load(path, model)."
        )
    found: dict[str, list[str]] = {}
    for name, (module, key) in graph.training.keys.items():
        if name in plan:
            found.setdefault(module, []).append(key)
    within = {module.rsplit(".", up)[0] for module in found for up in range(module.count(".") + 1)}
    blocks = [layer for layer in find_layers(graph) if layer in within] or [""] * bool(found)
    return KeyedPlan({module: " ".join(keys) for module, keys in found.items()}, blocks, precision)


def plan_code(graph: Graph, plan: KeyedPlan, price: Point, compiled: bool) -> str:
    """The plan, and then the very source that `install()` runs, with the parts that it needs."""
    assert graph.training is not None
    makers = [graph.producers[name] for name in price.plan]
    needs = {
        "randomness": any(map(_may_draw, makers)),
        "distributed": graph.training.world_size > 1,
        "compiled": compiled,
    }
    parts = ("repeats", "tape", *(part for part in needs if needs[part]), "installed")
    autocast = f", autocast={plan.precision!r}" if plan.precision else ""
    lines = [
        "# Run this after `model` is built, and train as before. handle.remove() takes it off.",
        f"# Predicted: peak {format_bytes(price.peak_bytes)}, "
        f"{format_flops(price.extra_flops)} extra.",
        "# Between a forward pass and its backward pass, write to no weight through `.data`.",
        "def install_recompute_plan(model):",
        "    plan = {  # for each module, the results that the backward pass computes again",
        *(f"        {entry}," for entry in _entries(plan.modules)),
        "    }",
        textwrap.indent(f"blocks = {listing(plan.blocks)}", "    "),
        f"    return InstalledPlan(model, plan, blocks{autocast})",
        "",
        "",
        "# The mechanism. For a planned result, autograd saves the op and its inputs instead.",
        _runtime(parts),
        "",
        "",
        "handle = install_recompute_plan(model)",
    ]
    return "\n".join(lines)


def _may_draw(node: Node) -> bool:
    """A card's attention and dropout count as random even at a rate of zero."""
    is_seeded = Trait.RANDOM in node.traits or any(name.endswith(".state") for name in node.writes)
    return is_seeded or bool(re.search("dropout|empty|rrelu|attention$", node.op))


@cache
def _runtime(parts: Sequence[str]) -> str:
    """Its files as one, without what only gdebug and its type checker need."""
    texts = (files("gdebug").joinpath(_SOURCE.format(p)).read_text(encoding="utf-8") for p in parts)
    text = "\n".join(text.split('"""', 2)[2] for text in texts)
    imports = sorted({line[7:-1] for line in _IMPORT.findall(text) if line.startswith("import")})
    standard = ", ".join(name for name in imports if not name.startswith(("torch", "typing")))
    torch = ", ".join(name for name in imports if name.startswith("torch"))
    body = _ANNOTATION.sub("", _IMPORT.sub("", text)).strip()
    body = _SIGNATURE.sub(lambda found: f"{found[1]}{found[2].replace(' = ', '=')}):", body)
    body = re.sub(r"\n{3,}", "\n\n", body)
    return f"import {standard}\nimport {torch}\n\n_Error = RuntimeError\n{body}"


def _entries(modules: Mapping[str, str]) -> list[str]:
    """Modules that differ only in their layer's number share a line."""
    groups: dict[tuple[str, str | None, str], list[int]] = {}
    for name, keys in modules.items():
        if match := _NUMBERED.fullmatch(name):
            groups.setdefault((match[1], match[3], keys), []).append(int(match[2]))
        else:
            groups[name, None, keys] = []
    return [
        f"**{{f'{before}{{n}}{after}': {keys!r} for n in {_numbers(numbers)}}}"
        if len(numbers) > 1
        else f"{f'{before}{numbers[0]}{after}' if numbers else before!r}: {keys!r}"
        for (before, after, keys), numbers in groups.items()
    ]


def _numbers(numbers: Sequence[int]) -> str:
    first, end = numbers[0], numbers[-1] + 1
    if list(numbers) != list(range(first, end)):
        return repr(tuple(numbers))
    return f"range({first}, {end})" if first else f"range({end})"


def listing(names: Sequence[str]) -> str:
    """A list of module names as code. Only names made of plain words go into an f-string."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(matches) == len(names) > 2 and len({(m[1], m[3]) for m in matches}) == 1:
        numbers = _numbers([int(match[2]) for match in matches])
        return f"[f'{matches[0][1]}{{n}}{matches[0][3]}' for n in {numbers}]"
    if len(names) <= 2:
        return repr(list(names))
    return "[\n" + "".join(f"    {name!r},\n" for name in names) + "]"
