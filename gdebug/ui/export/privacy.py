"""Taking weights, absolute paths and, if asked, source lines out of the documents of a page.

It follows the documents' types, and cleans every text that is not declared to be a `Name`.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar, cast

from msgspec import inspect

from gdebug.graph.model import Graph
from gdebug.graph.sizes import is_float
from gdebug.ui.protocol.graphs import FrameDoc, GraphDoc, NodeDoc, TypeDoc, ValueDoc
from gdebug.ui.protocol.names import SourceDoc
from gdebug.ui.protocol.state import NearMissDoc
from gdebug.ui.protocol.tracing import GuardDoc

Document = TypeVar("Document")
_PATH = re.compile(
    r"(?<![\w.:/\\])(?:/|[A-Za-z]:\\|\\\\)(?:[^\s/\\\"'<>:]+[/\\])+([^\s/\\\"'<>:]*)"
)
_SOURCE_LINE = re.compile(r"\n  at [^\n]*")
_FOUND_NUMBER = re.compile(
    r"(?<=found the constant )\S+|(?<![\w.-])(?<!constant )-?\d+\.\d[\de+-]*"
)
_FLOAT = re.compile(r"-?\d+(?:\.\d+(?:e[+-]\d+)?|e[+-]\d+)")
_INDEX = re.compile(r"(?<=\bidx=)-?\d+")
"""ONNX Runtime quotes an index that is out of bounds, which may be a sample's."""
_STRUCTURAL = ("int64", "bool")
"""Small tensors of these types are shapes, axes and flags, and no weights."""
_UNDECLARED = inspect.AnyType()
_type_of = cache(inspect.type_info)


class Scrubber:
    def __init__(self, exported: Graph, model_file: Path | None, with_source: bool) -> None:
        self._with_source = with_source
        frames = (f for n in exported.walk() if n.source for f in (n.source, *n.source.callers))
        folders = {os.path.dirname(frame.file) for frame in frames}
        folders |= {os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()}
        folders |= (
            {str(p.parent) for p in (model_file, model_file.resolve())} if model_file else set()
        )
        # By name, since a folder with a space in it cannot be told from the words around it.
        self._spaced = sorted((f for f in folders if " " in f), key=len, reverse=True)
        self._names = set(exported.by_name) | set(exported.values)
        self._weights = set(_small_weights(exported)) - {"0", "1"}
        self._fields: dict[Any, dict[str, inspect.Type]] = {}
        self._special: dict[Any, Callable[[Any], Any]] = {
            SourceDoc: self._source,
            FrameDoc: self._source,
            GraphDoc: self._graph,
            NodeDoc: self._node,
            GuardDoc: self._guard,
            NearMissDoc: _near_miss,
        }

    def text(self, text: str) -> str:
        for folder in self._spaced:
            text = text.replace(folder, "/folder")
        text = text if self._with_source else _SOURCE_LINE.sub("", text)
        text = _INDEX.sub("(left out)", text)
        return _PATH.sub(lambda found: found[0] if self._is_name(found[0]) else found[1], text)

    def _is_name(self, text: str) -> bool:
        """Nodes are often called /encoder/layer.0/Add."""
        is_rooted = text.startswith("/") and not Path("/", text.split("/")[1]).is_dir()
        return text.rstrip(".,)") in self._names or (
            is_rooted and "." not in text.rpartition("/")[2].rstrip(".")
        )

    def clean(self, document: Document, kind: type[Document]) -> Document:
        """A cleaned copy."""
        return cast(Document, self._clean(document, _type_of(cast(Any, kind))))

    def _clean(self, item: Any, kind: inspect.Type) -> Any:
        if isinstance(item, int | float) or item is None:
            return item
        kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
        if isinstance(item, str):
            return item if any(_keeps(each, item) for each in kinds) else self.text(item)
        if isinstance(item, list | tuple):
            inner = next(
                (k.item_type for k in kinds if isinstance(k, inspect.ListType)), _UNDECLARED
            )
            return [self._clean(each, inner) for each in item]
        for each in kinds:
            if isinstance(each, inspect.TypedDictType):
                return self._record(item, each)
        mapping = next((k for k in kinds if isinstance(k, inspect.DictType)), None)
        keys, values = (mapping.key_type, mapping.value_type) if mapping else (_UNDECLARED,) * 2
        return {self._clean(key, keys): self._clean(each, values) for key, each in item.items()}

    def _record(self, item: Any, kind: inspect.TypedDictType) -> Any:
        if kind.cls not in self._fields:
            self._fields[kind.cls] = {field.name: field.type for field in kind.fields}
        if special := self._special.get(kind.cls):
            item = special(item)
        fields = self._fields[kind.cls]
        return item and {k: self._clean(v, fields.get(k, _UNDECLARED)) for k, v in item.items()}

    def _source(self, source: SourceDoc) -> SourceDoc | None:
        return (
            source | {"file": PureWindowsPath(source["file"]).name} if self._with_source else None
        )

    def _graph(self, graph: GraphDoc) -> GraphDoc:
        graph = graph | {"values": [_value(v, graph["types"][v["type"]]) for v in graph["values"]]}
        if self._with_source:
            return graph
        return graph | {"sources": [], "codes": []} if "codes" in graph else graph | {"sources": []}

    def _guard(self, guard: GuardDoc) -> GuardDoc:
        """A condition quotes the user's code, and the values of its variables."""
        return guard if self._with_source else guard | {"text": "", "details": []}

    def _node(self, node: NodeDoc) -> NodeDoc:
        node = node.copy()
        if "attributes" in node:
            holds_weights = node.get("constant") or node.get("domain") == "ai.onnx.ml"
            is_new = node.get("origins") != [node["name"]]
            node["attributes"] = {
                name: "left out"
                if holds_weights
                or re.match(r"\[[^]]*\d\.\d.*,", text)
                or (is_new and self._quotes_a_weight(text))
                else text
                for name, text in node["attributes"].items()
            }
            if node["op"] == "FusedMatMul" and node["attributes"].get("alpha", "1.0") != "1.0":
                node["attributes"]["alpha"] = "left out"  # it was a weight
        if not self._with_source:
            node.pop("source", None)
        return node

    def _quotes_a_weight(self, text: str) -> bool:
        """A fusion can make a small one into an attribute."""
        return any(f"{float(number):.6g}" in self._weights for number in _FLOAT.findall(text))


def _small_weights(graph: Graph) -> Iterator[str]:
    for value in graph.values.values():
        if value.kind == "weight" and value.literal and is_float(value.dtype):
            yield from value.literal.strip("[]").split(", ")
    for body in (body for node in graph.nodes for body in node.subgraphs.values()):
        yield from _small_weights(body)


def _keeps(kind: inspect.Type, text: str) -> bool:
    if isinstance(kind, inspect.LiteralType):
        return text in kind.values
    return isinstance(kind, inspect.Metadata) and bool((kind.extra or {}).get("is_name"))


def _near_miss(miss: NearMissDoc) -> NearMissDoc:
    """What a pattern found in place of its own number may be a weight."""
    return miss | {"reason": _FOUND_NUMBER.sub("(left out)", miss["reason"])}


def _value(value: ValueDoc, of: TypeDoc) -> ValueDoc:
    is_scalar_constant = of["kind"] == "constant" and not of["shape"]
    if "literal" in value and of.get("dtype") not in _STRUCTURAL and not is_scalar_constant:
        value = value.copy()
        del value["literal"]
    return value
