"""Reading the flags that the magic and the command share."""

import re
from collections.abc import Sequence

from gdebug.errors import UsageError
from gdebug.limits import Limits, limits_from


def unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def parse_dims(texts: Sequence[str], example: str = "batch=8") -> dict[str, int]:
    dims = {}
    for entry in (entry for text in texts for entry in unquoted(text).split(",") if entry):
        name, _, size = entry.rpartition("=")
        if not name.strip() or not size.strip().isdecimal() or len(size) > 30:
            raise UsageError(f'"{entry}" is not a size. Write it as {example}.')
        dims[name.strip()] = int(size)
    return dims


def parse_limits(texts: Sequence[str]) -> Limits:
    return limits_from(parse_dims(texts, "nodes=900000"))


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def parse_sweep(texts: Sequence[str]) -> dict[str, list[int]]:
    """`seq=1,7,512`, or several in one: `seq=1,7,batch=2,4`."""
    sweep: dict[str, list[int]] = {}
    for text in texts:
        sizes = None
        for entry in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", unquoted(text)))):
            name, _, size = entry.rpartition("=")
            sizes = sweep.setdefault(name, []) if name else sizes
            if sizes is None or not size.isdecimal() or len(size) > 30:
                raise UsageError(f'"{text}" is not a sweep. Write it as seq=1,7,512.')
            sizes.append(int(size))
        if sizes is None:
            raise UsageError("The sweep is empty. Write it as seq=1,7,512.")
    return sweep
