"""What one compilation is told to leave out, and what it was seen to do."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from gdebug.backends.compile.messages import Kind


@dataclass
class SwitchRecord:
    """Of one switch."""

    kind: Kind
    removed: Counter[str] = field(default_factory=Counter)
    added: Counter[str] = field(default_factory=Counter)
    variants: dict[str, None] = field(default_factory=dict)
    """The patterns of a family that matched."""
    places: list[tuple[str, ...]] = field(default_factory=list)
    """For each change, the Dynamo nodes that it touched."""


@dataclass
class Watch:
    disabled: frozenset[str] = frozenset()
    prefix: str = ""
    """Tells this graph's fusions from those of the model's other graphs."""
    forms: Any = None
    """Of the Dynamo nodes' results, until the ATen graph has been labelled with them."""
    seen: dict[str, SwitchRecord] = field(default_factory=dict)
    """In the order in which they first ran."""
    graph: fx.Graph | None = None
    """The one that passes are working on. Patterns are traced on graphs of their own."""
    is_required: bool = False
    """A pass that has no switch is running, so its patterns have none either."""
    is_early: bool = False
    root: fx.GraphModule | None = None
    """What Inductor was given."""
    stops_after_passes: bool = False
    post_grad: fx.GraphModule | None = None
    scheduling: Any = None
    generated: Any = None

    def changes(self, name: str, kind: Kind) -> SwitchRecord:
        return self.seen.setdefault(name, SwitchRecord(kind))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()


_active = [Watch()]


def current() -> Watch:
    return _active[-1]
