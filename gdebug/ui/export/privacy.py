"""Taking weights, absolute paths and, if asked, source lines out of the documents of a page."""

import os
import re
import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any

from gdebug.graph.model import Graph

_PATH = re.compile(
    r"(?<![\w.:/\\])(?:/|[A-Za-z]:\\|\\\\)(?:[^\s/\\\"'<>:]+[/\\])+([^\s/\\\"'<>:]*)"
)
_SOURCE_LINE = re.compile(r"\n  at [^\n]*")
_FREE_TEXT = (
    "title",
    "notices",
    "error",
    "detail",
    "headline",
    "workaround",
    "description",
    "text",
)
_STRUCTURAL = ("int64", "bool")
"""Small tensors of these types are shapes, axes and flags, and no weights."""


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

    def text(self, text: str) -> str:
        for folder in self._spaced:
            text = text.replace(folder, "/folder")
        text = text if self._with_source else _SOURCE_LINE.sub("", text)
        return _PATH.sub(lambda found: found[0] if self._is_name(found[0]) else found[1], text)

    def _is_name(self, text: str) -> bool:
        """Nodes are often called /encoder/layer.0/Add."""
        is_rooted = text.startswith("/") and not Path("/", text.split("/")[1]).is_dir()
        return text.rstrip(".,)") in self._names or (
            is_rooted and "." not in text.rpartition("/")[2].rstrip(".")
        )

    def documents(self, documents: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._graph(document)
            if name in ("exported", "optimized")
            else self._other(document, name)
            for name, document in documents.items()
        }

    def _other(self, item: Any, key: str) -> Any:
        if key == "source" and item:
            return self._frame(item) if self._with_source else None
        if isinstance(item, dict):
            return {name: self._other(inner, name) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return [self._other(inner, key) for inner in item]
        return self.text(item) if isinstance(item, str) and key in _FREE_TEXT else item

    def _frame(self, frame: Any) -> Any:
        if not isinstance(frame, dict):
            return frame
        return frame | {
            "file": PureWindowsPath(frame["file"]).name,
            "code": self.text(frame["code"]),
        }

    def _graph(self, graph: dict[str, Any]) -> dict[str, Any]:
        """In place: each document is made for this page."""
        for value in graph["values"]:
            is_scalar_constant = value["kind"] == "constant" and not value["shape"]
            if value.get("dtype") not in _STRUCTURAL and not is_scalar_constant:
                value.pop("literal", None)
        for node in graph["nodes"]:
            holds_weights = node.get("constant") or node.get("domain") == "ai.onnx.ml"
            for name, text in node.get("attributes", {}).items():
                is_data = holds_weights or re.match(r"\[[^]]*\d\.\d.*,", text)
                node["attributes"][name] = "left out" if is_data else self.text(text)
            if not self._with_source:
                node.pop("source", None)
        kept = graph["sources"] if self._with_source else []
        return graph | {"sources": [list(map(self._frame, frames)) for frames in kept]}
