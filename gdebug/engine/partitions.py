"""`session.partitions`: those of the optimized graph, with their times from its profile."""

from collections.abc import Callable, Mapping
from functools import cache

from gdebug.backend.capabilities import require
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import Cancelled, GdebugError
from gdebug.execution.profile import Profile
from gdebug.graph.partitions import Partitions


def partitions_of(now: Snapshot) -> Partitions:
    result = now.optimize().result
    if result.partitions is not None:
        return result.partitions
    return require(now.can.partitions)(result.graph)


def stored_profile(now: Snapshot) -> Profile | None:
    results = now.results.under(now.config)
    found = [s.value for s in results if (s.name, s.graph) == ("profile", "optimized")]
    return found[-1] if found else None


def timed_partitions(now: Snapshot, measure: Callable[[], Profile]) -> Partitions:
    """`measure` is called when a time is first asked for, unless there is a profile already."""
    partitions = partitions_of(now)

    @cache
    def timer() -> Mapping[str, float] | str:
        try:
            return seconds_of(partitions, stored_profile(now) or measure())
        except Cancelled:
            raise
        except GdebugError as error:
            return str(error)

    return partitions.timed_by(timer)


def seconds_of(partitions: Partitions, profile: Profile) -> dict[str, float]:
    """A node that the runtime made on the CPU after partitioning counts towards the fallback
    among which it ran."""
    medians = {timing.name: timing.seconds for timing in profile.nodes}
    found = {
        part.name: sum(medians.get(step, 0.0) for step in part.steps)
        for part in partitions
        if part.is_fallback or not medians.keys().isdisjoint(part.steps)
    }
    places, at = {step: at for at, part in enumerate(partitions) for step in part.steps}, 0
    for sample in profile.samples:
        at = places.get(sample.node or "", at)
        if sample.node is None and sample.device == "cpu":
            fallen = next((part for part in partitions[at:] if part.is_fallback), None)
            found |= {fallen.name: found[fallen.name] + sample.seconds} if fallen else {}
    return found
