"""Scopes and source lines, from what exporters leave on a node."""

import ast
from functools import lru_cache

from onnx import NodeProto

from gdebug.backends.frames import relative_scope, source_from
from gdebug.graph.model import Source


def scope_and_source(node: NodeProto) -> tuple[tuple[str, ...], Source | None]:
    found = {entry.key: entry.value for entry in node.metadata_props}
    source = source_from(found.get("pkg.torch.onnx.stack_trace") or node.doc_string)
    if scopes := found.get("pkg.torch.onnx.name_scopes"):
        return _module_scope(scopes.rpartition(",")[0] + "]"), source  # the last is the op's own
    result = next(iter(node.output), "")
    path = result if "/" not in node.name and result.startswith("/") else node.name
    return tuple(part for part in path.split("/")[:-1] if part), source


@lru_cache(maxsize=4096)
def _module_scope(text: str) -> tuple[str, ...]:
    try:
        return relative_scope(map(str, ast.literal_eval(text)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ()
