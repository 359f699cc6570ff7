"""Reading what users write: `id:strategy:count` lists, and sizes such as `24 GiB`."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

from gdebug.errors import UsageError

_MEANINGS = {0: "0 (off)", 1: "1 (recompute)", 2: "2 (compromised recompute)"}
_SIZE = re.compile(r"\s*(\d{1,24}(?:\.\d{0,24})?|\.\d{1,24})\s*(?:([kmgt])(i?))?b?\s*", re.I | re.A)
_WHOLE = re.compile(r"[+-]?\d{1,18}", re.A)


@dataclass(frozen=True)
class Entry:
    text: str
    id: str
    strategy: int
    count: int


def parse_config(text: Any, strategies: Collection[int]) -> list[Entry]:
    if not isinstance(text, str):
        raise UsageError(f'A configuration is text such as "Gelu+:1:-1", not {text!r}.')
    entries = []
    for item in filter(None, (item.strip() for item in text.split(","))):
        parts = [part.strip() for part in item.split(":")]
        if len(parts) != 3 or not parts[0]:
            raise UsageError(f'The entry "{item}" is not id:strategy:count, as in "Gelu+:1:-1".')
        name, strategy, count = parts
        if not _WHOLE.fullmatch(strategy) or int(strategy) not in strategies:
            known = " or ".join(_MEANINGS[number] for number in strategies)
            raise UsageError(
                f'The entry "{item}" has the strategy "{strategy}". Here it is {known}.'
            )
        if not _WHOLE.fullmatch(count) or int(count) < -1:
            raise UsageError(
                f'The entry "{item}" has the count "{count}". It is a whole number, or -1 for all.'
            )
        entries.append(Entry(item, name, int(strategy), int(count)))
    return entries


def parse_size(size: Any) -> int:
    """Bytes, from a number or from text. `GiB` is 2³⁰ and `GB` is 10⁹."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " kmgt".index((found[2] or " ").lower())
        return int(Fraction(found[1]) * (1024 if found[3] else 1000) ** power)
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(math.floor(size))  # noqa: RUF046 (numpy's own integers would overflow)
    raise UsageError(f'{size!r} is no size. Give bytes, or text such as "24 GiB" or "500 MB".')
