"""Scopes and source lines, from what exporters leave on a node."""

import ast
import re
from functools import lru_cache

from onnx import NodeProto

from gdebug.graph.model import Source

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")\s*(.*))?')
_OLD_FRAME = re.compile(r"^(.+\.py)\((\d+)\): ()\w+$", re.MULTILINE)
_FRAMEWORK = re.compile(r"[/\\]torch[/\\]|[/\\]gdebug[/\\]backends[/\\]|^<eval_with_key>")


def scope_and_source(node: NodeProto) -> tuple[tuple[str, ...], Source | None]:
    found = {entry.key: entry.value for entry in node.metadata_props}
    source = _source(found.get("pkg.torch.onnx.stack_trace") or node.doc_string)
    if scopes := found.get("pkg.torch.onnx.name_scopes"):
        return _module_scope(scopes.rpartition(",")[0] + "]"), source  # the last is the op's own
    result = next(iter(node.output), "")
    path = result if "/" not in node.name and result.startswith("/") else node.name
    return tuple(part for part in path.split("/")[:-1] if part), source


@lru_cache(maxsize=4096)
def _module_scope(text: str) -> tuple[str, ...]:
    """`['', 'encoder', 'encoder.layer.0']` → `('encoder', 'layer.0')`"""
    try:
        paths = [str(path) for path in ast.literal_eval(text) if path]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ()
    parents = ["", *paths]
    return tuple(path.removeprefix(f"{up}.") for up, path in zip(parents, paths, strict=False))


@lru_cache(maxsize=4096)
def _source(trace: str) -> Source | None:
    """The innermost frame outside the framework; the innermost of all if there is none."""
    found = _FRAME.findall(trace) or _OLD_FRAME.findall(trace)[::-1]
    frames = [Source(file, int(line), code.strip()) for file, line, code in found]
    frames = [frame for frame in frames if not _FRAMEWORK.search(frame.file)] or frames
    if not frames:
        return None
    return Source(frames[-1].file, frames[-1].line, frames[-1].code, tuple(frames[:-1]))
