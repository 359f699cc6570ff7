"""Scopes and source lines, from what exporters leave on a node."""

import ast
from functools import lru_cache

from onnx import NodeProto

from gdebug.backends.frames import relative_scope, source_from
from gdebug.graph.model import Source

_DEEPEST_SCOPE = 32
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"


def scope_and_source(node: NodeProto) -> tuple[tuple[str, ...], Source | None]:
    found = {entry.key: entry.value for entry in node.metadata_props} if node.metadata_props else {}
    source = source_from(found.get("pkg.torch.onnx.stack_trace") or node.doc_string)
    if scopes := found.get("pkg.torch.onnx.name_scopes"):
        own = _module_scope(scopes.rpartition(",")[0] + "]")  # the last is the op's own
        return _bounded(own), source
    path = node.name
    if "/" not in path and node.output and node.output[0].startswith("/"):
        path = node.output[0]
    return _path_scope(path.rpartition("/")[0]), source


def _bounded(scope: tuple[str, ...]) -> tuple[str, ...]:
    if len(scope) <= _DEEPEST_SCOPE:
        return scope
    return (*scope[: _DEEPEST_SCOPE - 1], "/".join(scope[_DEEPEST_SCOPE - 1 :]))


@lru_cache(maxsize=4096)
def _path_scope(path: str) -> tuple[str, ...]:
    return _bounded(tuple(filter(None, path.split("/"))))


@lru_cache(maxsize=4096)
def _module_scope(text: str) -> tuple[str, ...]:
    try:
        paths = map(str, ast.literal_eval(text))
        return relative_scope(path for path in paths if path != _NO_MODULE)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ()
