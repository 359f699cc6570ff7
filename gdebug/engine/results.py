"""Every result that the user has computed, each with the config that it belongs to."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gdebug.backend.config import Config

_MOST_VISITED = 64


@dataclass(frozen=True, eq=False)
class Stored:
    name: str
    graph: str
    config: Config
    value: Any
    parameters: Mapping[str, Any] | None = None
    """Those that its verdict depends on. None if a file did not record them."""
    depends_on_plan: bool = True
    depends_on_inputs: bool = True
    depends_on_tuning: bool = True

    def holds_for(self, config: Config) -> bool:
        """What is found of the exported graph holds for every switch and plan."""
        if self.graph == "exported":
            config = replace(config, disabled=self.config.disabled)
        if self.graph == "exported" or not self.depends_on_plan:
            config = replace(config, recompute=self.config.recompute)
        if not self.depends_on_inputs:
            config = replace(config, inputs=self.config.inputs, dims=self.config.dims)
        if not self.depends_on_tuning and config.options.untuned() == self.config.options.untuned():
            config = replace(config, options=self.config.options)
        return config == self.config


class Results:
    def __init__(self) -> None:
        self._stored: list[Stored] = []
        self._visited: dict[Config, None] = {}
        self._lock = threading.Lock()

    def store(self, new: Stored) -> None:
        """It takes the place of the same analysis with the same parameters."""

        def is_replaced(old: Stored) -> bool:
            is_same = (old.name, old.graph) == (new.name, new.graph) and old.holds_for(new.config)
            return is_same and old.parameters in (None, new.parameters)

        with self._lock:
            self._stored = [*(old for old in self._stored if not is_replaced(old)), new]

    def all(self) -> list[Stored]:
        """The oldest first."""
        return self._stored

    def under(self, config: Config) -> list[Stored]:
        return [stored for stored in self._stored if stored.holds_for(config)]

    def latest(self, config: Config) -> dict[tuple[str, str], Stored]:
        """By analysis and graph."""
        return {(stored.name, stored.graph): stored for stored in self.under(config)}

    def visit(self, config: Config) -> None:
        """Note that the user has looked at this config, so that a saved file holds it."""
        with self._lock:
            self._visited = dict.fromkeys([*self._visited, config][-_MOST_VISITED:])

    @property
    def visited(self) -> list[Config]:
        """The latest first."""
        return list(reversed(self._visited))

    def discard(self, target: str, train: bool) -> None:
        """All that was found of one backend's optimized graphs."""
        with self._lock:
            self._stored = [
                s for s in self._stored if s.config.mode != (target, train) or s.graph == "exported"
            ]

    def clear(self) -> None:
        with self._lock:
            self._stored, self._visited = [], {}
