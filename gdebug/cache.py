"""A bounded cache that computes each entry once, however many threads ask."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from gdebug.progress import holding

Key = TypeVar("Key", bound=Hashable)
Entry = TypeVar("Entry")


class Cache(Generic[Key, Entry]):
    """Drops the least recently used entries once their weights exceed `limit`."""

    def __init__(self, limit: int, weigh: Callable[[Entry], int] = lambda _: 1) -> None:
        self._limit, self._weigh = limit, weigh
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self._guard = threading.Lock()
        self._making = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def peek(self, key: Key) -> Entry | None:
        """The entry if it is there. Never waits for one that is being made."""
        with self._guard:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def get(self, key: Key, make: Callable[[], Entry], keep: Key | None = None) -> Entry:
        """The entry of `keep` is not dropped to make room for this one."""
        if (entry := self.peek(key)) is not None:
            return entry
        with holding(self._making):
            if (entry := self.peek(key)) is not None:
                return entry
            entry = make()
            with self._guard:
                self._entries[key] = entry
                total = sum(map(self._weigh, self._entries.values()))
                for old in [old for old in self._entries if old not in (key, keep)]:
                    if total > self._limit:
                        total -= self._weigh(self._entries.pop(old))
            return entry

    def values(self) -> list[Entry]:
        """The most recently used first."""
        with self._guard:
            return list(reversed(self._entries.values()))

    def clear(self) -> None:
        with self._guard:
            self._entries.clear()


class Caches:
    """The caches of one session that can be emptied at any time."""

    def __init__(self) -> None:
        self._clears: list[Callable[[], None]] = []

    def new(self, limit: int) -> Cache[Any, Any]:
        cache: Cache[Any, Any] = Cache(limit)
        self.on_clear(cache.clear)
        return cache

    def on_clear(self, clear: Callable[[], None]) -> None:
        self._clears.append(clear)

    def clear(self) -> None:
        for clear in self._clears:
            clear()
