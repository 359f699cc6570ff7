"""The latest results of a session, each with the setting that it belongs to."""

import threading
from dataclasses import replace
from typing import Any

from gdebug.backend.protocol import Spec

_MOST = 24


def _key(name: str, spec: Spec, side: str) -> tuple[str, Spec, str]:
    """What is found of the exported graph holds for every switch and plan."""
    if side == "exported":
        spec = replace(spec, disabled=frozenset(), recompute=frozenset())
    return name, spec, side


class Results:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, Spec, str], Any] = {}
        self._lock = threading.Lock()

    def keep(self, name: str, spec: Spec, side: str, result: Any) -> None:
        with self._lock:
            self._kept.pop(_key(name, spec, side), None)
            self._kept[_key(name, spec, side)] = result
            if len(self._kept) > _MOST:
                del self._kept[next(iter(self._kept))]

    def under(self, spec: Spec) -> dict[tuple[str, str], Any]:
        """By name and side."""
        with self._lock:
            return {
                (name, side): result
                for (name, own, side), result in self._kept.items()
                if _key(name, spec, side)[1] == own
            }

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
