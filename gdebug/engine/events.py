"""What the engine tells those who follow it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ConfigChanged:
    """A setting, a switch or the recompute plan changed."""


@dataclass(frozen=True)
class SelectionChanged:
    """Another node is selected, or none."""


@dataclass(frozen=True)
class RunChanged:
    """A run began or moved, or its breakpoints changed. A move selects the node that ran."""


@dataclass(frozen=True)
class ResultStored:
    """A result was computed or added to. It need not be of the present config."""

    name: str


@dataclass(frozen=True)
class Closed:
    """The last event."""


Event = ConfigChanged | SelectionChanged | RunChanged | ResultStored | Closed
Listener = Callable[[Event], None]


class Events:
    """A listener is called on the thread that made the change, so it must only queue its work."""

    def __init__(self) -> None:
        self._listeners: dict[Listener, None] = {}

    def subscribe(self, listener: Listener) -> None:
        self._listeners[listener] = None

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)

    def emit(self, event: Event) -> None:
        for listener in list(self._listeners):
            listener(event)
        if isinstance(event, Closed):
            self._listeners.clear()
