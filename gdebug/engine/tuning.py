"""Running `tune` on an engine and applying what it finds, and blocking nodes one by one."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.engine.engine import Engine
from gdebug.engine.settings import with_changes
from gdebug.tuning.result import Tuning

_OVERTAKEN = "The settings were changed during the search, so its plan was not applied."


def tune_and_apply(engine: Engine, samples: Any, **bounds: Any) -> Tuning:
    """A session without its model gives the saved result, if it is asked for no other."""
    now = engine.snapshot()
    if any(given is not None for given in (samples, *bounds.values())):
        require(now.can.tune)
    found: Tuning = engine.analyze("tune", now, samples=samples, **bounds)
    if not (found.ok and engine.is_live):
        return found
    if engine.snapshot().generation != now.generation:
        found = replace(found, warnings=(_OVERTAKEN, *found.warnings))
        engine.store("tune", now, "optimized", found, {})
        return found
    engine.configure(found.settings)
    engine.store("check", engine.snapshot(), "optimized", found.report, {})
    return found


def set_blocked(engine: Engine, entries: Collection[str], on: bool) -> None:
    """Add nodes, scopes or op types to `block`, or free them. A wider entry that would still hold
    them gives way to the nodes that remain of it."""
    now = engine.snapshot()
    block, can = set(now.base.options.to_dict()["block"]), require(now.can.tune)

    def nodes_of(names: Collection[str]) -> frozenset[str]:
        return can.blocked(with_changes(now.base, {"block": names}))

    if on:
        block.update(entries)
    else:
        freed = nodes_of(entries)
        for entry in list(block):
            if not freed.isdisjoint(held := nodes_of([entry])):
                block = (block - {entry}) | (held - freed)
    engine.configure({"block": block})
