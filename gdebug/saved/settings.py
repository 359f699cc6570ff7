"""The settings that a file or a page holds, so that its pass switches work without the model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gdebug.backend.config import Config
from gdebug.backend.optimized import PRECISION
from gdebug.engine.analyses import ANALYSES
from gdebug.engine.optimizer import Optimization
from gdebug.engine.results import Stored
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import Cancelled, GdebugError
from gdebug.progress import report
from gdebug.verdicts.trials import repeated

_MOST_NODES = 60_000
Attempt = Optimization | GdebugError


def attempt(snapshot: Snapshot) -> Attempt:
    try:
        return repeated(snapshot.optimize)
    except Cancelled:
        raise
    except GdebugError as error:
        return error


def stored_settings(
    now: Snapshot, is_live: bool, other_plans: bool
) -> Iterator[tuple[Snapshot, Attempt]]:
    """The present one and each that has a result. Then, up to a total of nodes, those that the
    user has seen and each pass that fired switched off."""
    config, first = now.config, attempt(now)
    yield now, first

    def near(
        others: Iterable[Config], any_plan: bool
    ) -> list[tuple[frozenset[str], frozenset[str]]]:
        return [
            (other.disabled, other.recompute)
            for other in others
            if replace(other, disabled=config.disabled, recompute=config.recompute) == config
            and (any_plan or other.recompute == config.recompute)
        ]

    results = (s for s in now.results.all() if s.graph != "exported" and ANALYSES[s.name].record)
    needed = dict.fromkeys(near((stored.config for stored in results), other_plans))
    wanted = near(now.results.visited, any_plan=False)
    if is_live:
        blamed = [s.value.passes for s in now.results.under(config) if s.name == "blame"]
        offs = [*blamed, *([name] for name in _switchable(now, first))]
        wanted += [(config.disabled.union(off), config.recompute) for off in offs]
    budget = _MOST_NODES
    for key in dict.fromkeys([*needed, *wanted]):
        if key != (config.disabled, config.recompute):
            budget -= len(now.exported.graph.nodes)
            if budget < 0 and key not in needed:
                return
            report("Optimizing the settings to store")
            yield (other := now.under(*key)), attempt(other)


def _switchable(now: Snapshot, first: Attempt) -> list[str]:
    if isinstance(first, GdebugError) or now.backend.info.optimizes_by_running:
        return []
    if first.result.handed is not first.result.graph:  # each would be compiled
        return []
    required = {info.name for info in now.passes if info.required}
    names = [stage.name for stage in now.subject.stages]
    earlier = names[: names.index(PRECISION)] if PRECISION in names else []
    costly = {info.name for info in now.passes if info.stage in earlier}  # each would quantize anew
    return [name for name in first.attribution.all_fired() if name not in required | costly]


def omissions(now: Snapshot, held: Iterable[Stored]) -> list[str]:
    """A sentence about the results that are not among those held, if there are any."""
    kept = set(held)
    lost = {s.name: None for s in now.results.all() if s not in kept and ANALYSES[s.name].record}
    if not lost:
        return []
    return [
        f"Results of {', '.join(f'{name}()' for name in lost)} that were computed under other "
        "settings, inputs, weights or tolerances are left out. Go back to those and save again to "
        "keep them."
    ]
