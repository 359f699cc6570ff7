"""The precision stage as code that needs no gdebug."""

import re
from collections.abc import Collection, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.precision.converting import RECIPES

_LARGEST_SINGLE_FILE = 1_900_000_000
_NODES = [
    "nodes = list(model.graph.node)",
    "for node in nodes:",
    "    nodes += [inner for attribute in node.attribute for inner in attribute.g.node]",
]


def recipe(precision: str) -> list[str]:
    """The imports, and the function `convert`."""
    return [_source(RECIPES[precision]), "", ""]


def _source(name: str) -> str:
    """With the source of another recipe in place of its import."""
    text = files(f"{__package__}.recipes").joinpath(f"{name}.py").read_text("utf-8")
    code = text.partition('"""\n\n')[2].rstrip()
    return re.sub(r"\nfrom gdebug\S+\.(\w+) import .*", lambda found: _source(found[1]), code)


def call(file: ModelFile, arguments: Mapping[str, Any], target: str) -> list[str]:
    """Statements that convert `model`, which is what `file` holds."""
    given = {**arguments, "external_data": file.weight_bytes > _LARGEST_SINGLE_FILE}
    named = {node.name for node in protos.nodes(file.model)}  # a function's nodes go by its call
    keep = _literal("keep = ", [name for name in given.pop("keep") if name in named], "")
    if arguments["keep"]:  # the tools pass over a name that they do not find
        keep += [
            *_NODES,
            "if missing := set(keep) - {node.name for node in nodes}:",
            '    raise ValueError(f"This is another model: it has no node {min(missing)}.")',
        ]
    rest = [line for name, value in given.items() for line in _literal(f"{name}=", value, "    ")]
    return [*keep, "convert(", "    model,", f"    {target!r},", "    keep,", *rest, ")"]


def _literal(start: str, value: Any, indent: str) -> list[str]:
    if isinstance(value, dict):
        rows = [f"    {key!r}: ({_real(a)}, {_real(b)})," for key, (a, b) in value.items()]
        lines = [f"{start}{{", *rows, "}"]
    elif isinstance(value, list) and len(repr(value)) > 70:
        lines = [f"{start}[", *(f"    {item!r}," for item in value), "]"]
    else:
        lines = [f"{start}{value!r}"]
    lines[-1] += "," * bool(indent)
    return [indent + line for line in lines]


def _real(number: float) -> str:
    return repr(number) if repr(number)[-1].isdigit() else f"float({repr(number)!r})"


def loading(path: Path | None, model: ModelProto, made_up: Collection[str]) -> Sequence[str]:
    """Statements that read the exported `model`. The tools go by names, so a node that has none, or
    another's, gets the one that gdebug made up."""
    if path is None:
        saving = '# The export, as save_model("model.onnx", graph="exported") writes it.'
        return [saving, 'model = onnx.load("model.onnx")']
    nodes = (node for graph in protos.graphs(model.graph) for node in graph.node)
    names = [f"    {n.output[0]!r}: {n.name!r}," for n in nodes if n.name in made_up and n.output]
    naming = [
        "names = {",
        *names,
        "}",
        *_NODES,
        "    node.name = names.get(node.output[0], node.name)",
    ]
    return [f"model = onnx.load({str(path)!r})", *(naming if names else [])]
