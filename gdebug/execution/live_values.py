"""The table of a run's live values. Each step makes a new one, and the old one stays as it was."""

import sys
from collections.abc import Collection, Iterator, Mapping
from itertools import chain

from gdebug.backend.executor import Handle

_SHARDS = 128
_MANY = 256


class _Sharded(Mapping[str, Handle]):
    """A wide graph's. A step copies only the shards that it changes, and shares the rest."""

    def __init__(self, shards: list[dict[str, Handle]], own_bytes: int) -> None:
        self.shards, self.own_bytes = shards, own_bytes

    def __getitem__(self, name: str) -> Handle:
        return self.shards[hash(name) % _SHARDS][name]

    def __contains__(self, name: object) -> bool:
        return name in self.shards[hash(name) % _SHARDS]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.shards)

    def __len__(self) -> int:
        return sum(map(len, self.shards))


def updated(
    values: Mapping[str, Handle], made: Mapping[str, Handle], drops: Collection[str] = ()
) -> Mapping[str, Handle]:
    if isinstance(values, _Sharded):
        shards = values.shards.copy()
    elif len(values) > _MANY:
        shards, made = [{} for _ in range(_SHARDS)], {**values, **made}
    else:
        table = {**values, **made}
        for name in drops:
            table.pop(name, None)
        return table
    changed = {hash(name) % _SHARDS for name in (*made, *drops)}
    for at in changed:
        shards[at] = shards[at].copy()
    for name, handle in made.items():
        shards[hash(name) % _SHARDS][name] = handle
    for name in drops:
        shards[hash(name) % _SHARDS].pop(name, None)
    return _Sharded(shards, sum(map(sys.getsizeof, (shards, *(shards[at] for at in changed)))))


def table_bytes(values: Mapping[str, Handle]) -> int:
    """What it takes beyond the table that it was made from."""
    return values.own_bytes if isinstance(values, _Sharded) else sys.getsizeof(values)
