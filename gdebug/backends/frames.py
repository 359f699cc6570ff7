"""Scopes and source lines, from the module paths and stack traces that PyTorch records."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from gdebug.graph.model import Source

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n(?!\s*File ")\s*(.*))?')
_OLD_FRAME = re.compile(r"^(.+\.py)\((\d+)\): ()\w+$", re.MULTILINE)
_GENERATED = "<eval_with_key>"
_FRAMEWORK = re.compile(rf"[/\\]torch[/\\]|[/\\]gdebug[/\\]backends[/\\]|^{_GENERATED}")


@lru_cache(maxsize=1024)
def is_framework(file: str) -> bool:
    return bool(_FRAMEWORK.search(file))


def relative_scope(paths: Iterable[str]) -> tuple[str, ...]:
    """`['', 'encoder', 'encoder.layer.0']` → `('encoder', 'layer.0')`"""
    return tuple(path.removeprefix(f"{up}.") for up, path in pairwise(["", *filter(None, paths)]))


@lru_cache(maxsize=4096)
def source_from(trace: str) -> Source | None:
    """The innermost frame outside the framework; the innermost of all if there is none."""
    found = _FRAME.findall(trace) or _OLD_FRAME.findall(trace)[::-1]
    frames = [
        Source(file, int(line), code.strip())
        for file, line, code in found
        if not file.startswith(_GENERATED)
    ]
    frames = [frame for frame in frames if not is_framework(frame.file)] or frames
    if not frames:
        return None
    return Source(frames[-1].file, frames[-1].line, frames[-1].code, tuple(frames[:-1]))
