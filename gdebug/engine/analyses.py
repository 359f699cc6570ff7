"""The kinds of result. One row drives computing, storing, the page's request and saving."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gdebug.backend.capabilities import Unavailable, require
from gdebug.backend.optimized import Optimized
from gdebug.backend.subject import Subject
from gdebug.check.checking import check
from gdebug.check.report import CheckReport
from gdebug.engine.settings import checked_dims, with_changes
from gdebug.engine.snapshot import Snapshot
from gdebug.errors import GdebugError, InputError
from gdebug.execution.profile import Profile, profile, runs_within
from gdebug.execution.shapes import measure_sizes
from gdebug.faster.choice import FasterChoice
from gdebug.faster.search import FasterSearch
from gdebug.files import SourceFiles
from gdebug.graph.model import Graph
from gdebug.graph.sizes import concrete, nbytes_of
from gdebug.memory.report import MEASURING_ERRORS, Memory, MemoryRecord
from gdebug.recompute.step import Frontier
from gdebug.tuning.result import Tuning
from gdebug.tuning.tune import tune
from gdebug.verdicts.blame import Blame
from gdebug.verdicts.blaming import blame
from gdebug.verdicts.compare import compare
from gdebug.verdicts.comparison import Comparison
from gdebug.verdicts.compiler.comparing import compare_compiled
from gdebug.verdicts.compiler.ladder import blame_compiler
from gdebug.verdicts.criterion import Criterion

V1_MARKER = "output_gradient"
"""An op of the training steps in files of version 1. Their profiles are kept whole, and time it."""
_PATIENCE_SECONDS = 4.0


@dataclass(frozen=True)
class Question:
    """What an analysis is asked about."""

    snapshot: Snapshot
    graph_name: str
    on_change: Callable[[], None]
    """For a result that grows after it was stored."""
    sources: SourceFiles
    """For a result that writes files."""

    @property
    def graph(self) -> Graph:
        return self.snapshot.graph(self.graph_name)


def _once(ask: Callable[..., Any]) -> Iterator[Any]:
    yield ask()


@dataclass(frozen=True)
class Analysis:
    label: str
    """What the page shows while it runs."""
    run: Callable[..., Any]
    """It is given a `Question` and the caller's parameters."""
    needs: str | None
    """The capability without which only a stored result can be had."""
    record: type | None
    """The dataclass that a file holds. None if it follows from what else the file holds."""
    to_record: Callable[[Any], Any] = lambda result: result
    restore: Callable[[Question, Any], Any] = lambda _question, record: record
    """From its record, or None if that does not fit the graph."""
    keyed_by: tuple[str, ...] = ()
    """The parameters that make it another result, and not a better one."""
    is_per_graph: bool = False
    """Else it is about the whole pipeline, and is stored under "optimized"."""
    is_repeatable: bool = False
    """Asking again gives the stored result, with all that was added to it."""
    depends_on_plan: bool = True
    depends_on_inputs: bool = True
    """Else it brings its own, and stays when one of them becomes the session's."""
    depends_on_tuning: bool = True
    """Else it stays when the quantizer's settings or the blocked nodes change."""
    refine: Callable[[Callable[..., Any]], Iterator[Any]] = _once
    """For someone who waits: given the way to ask, it yields ever better results."""

    @property
    def is_verdict(self) -> bool:
        return self.record is not None and not self.is_per_graph


def _compare(asked: Question, **bounds: Any) -> Comparison:
    snapshot = asked.snapshot
    find = compare if isinstance(snapshot.can.compiler, Unavailable) else compare_compiled
    return find(snapshot.subject, Criterion(**bounds), lambda: snapshot.optimize().result)


def _blame(asked: Question, **bounds: Any) -> Blame:
    snapshot = asked.snapshot
    find = blame if isinstance(snapshot.can.compiler, Unavailable) else blame_compiler
    found = find(snapshot.subject, Criterion(**bounds), lambda: snapshot.optimize().result)
    return replace(found, _sources=asked.sources)


def _check(
    asked: Question, samples: Any = None, dims: Any = None, steps: int = 1, **bounds: Any
) -> CheckReport:
    now = asked.snapshot
    criterion = Criterion(**bounds)
    return check(now.subject, criterion, lambda: now.optimize().result, samples, dims, steps)


def _faster(asked: Question, repeats: int = 10, samples: Any = None, **bounds: Any) -> FasterChoice:
    optimizer = asked.snapshot.opened.optimizer
    return FasterSearch(
        asked.snapshot.subject,
        lambda config: optimizer.get(config).result,
        lambda config: optimizer.get(config).attribution.all_fired(),
        Criterion(**bounds),
        samples,
        repeats,
    ).run()


def _tune(asked: Question, samples: Any = None, **bounds: Any) -> Tuning:
    def under(changes: Mapping[str, Any]) -> tuple[Subject, Callable[[], Optimized]]:
        now = asked.snapshot
        other = replace(now, base=now.backend.resolve(with_changes(now.base, changes)))
        return other.subject, lambda: other.optimize().result

    earlier = [stored.value for stored in asked.snapshot.results.all() if stored.name == "tune"]
    return tune(asked.snapshot.subject, Criterion(**bounds), samples, under, earlier)


def _restore_blame(asked: Question, found: Blame) -> Blame:
    try:
        graph = asked.snapshot.exported.graph if found.node_graph == "exported" else asked.graph
    except GdebugError:  # blame has an answer for that too
        graph = asked.snapshot.exported.graph
    return replace(found, node=found.node and graph.by_name.get(found.node.name, found.node))


def _profile(asked: Question, warmup: int = 2, repeats: int = 10) -> Profile:
    found = profile(asked.snapshot.subject, asked.graph, warmup, repeats)
    return replace(found, _sources=asked.sources)


def _restore_profile(asked: Question, found: Profile) -> Profile | None:
    graph = asked.graph
    timed = (timing.name for timing in found.nodes if not timing.name.startswith(V1_MARKER))
    fits = all(name in graph.by_name for name in timed)
    return replace(found, graph=graph, _sources=asked.sources) if fits else None


def _rough_then_full(ask: Callable[..., Profile]) -> Iterator[Profile]:
    yield (rough := ask(warmup=0, repeats=1))
    if counts := runs_within(_PATIENCE_SECONDS, rough):
        yield ask(warmup=counts[0], repeats=counts[1])


def _memory(asked: Question, record: MemoryRecord | None = None) -> Memory:
    subject, graph = asked.snapshot.subject, asked.graph
    can, inputs = subject.can, subject.exported.inputs
    shaped, sizes = (graph, record.all_sizes(graph)) if record else measure_sizes(subject, graph)
    watch, place = can.measure_memory, can.arena
    return Memory(
        shaped,
        sizes,
        watch if isinstance(watch, Unavailable) else partial(watch, graph, inputs),
        place if isinstance(place, Unavailable) else partial(place, graph, inputs),
        record,
        asked.on_change,
    )


def _predicted_then_measured(ask: Callable[..., Memory]) -> Iterator[Memory]:
    yield (memory := ask())
    for reuse in (False, True):
        with suppress(*MEASURING_ERRORS):
            memory.measured(reuse)
    yield memory


def forecast_memory(graph: Graph, dims: Mapping[str, int]) -> Memory:
    """For other sizes than the inputs have. It is not stored."""
    asked = dict(checked_dims(dims))
    if name := min(asked.keys() - graph.dims.keys(), default=None):
        known = ", ".join(graph.dims) or "none: name some with debug(..., dims=)"
        raise InputError(f'There is no dimension "{name}". The model has {known}.')
    sizes = {**graph.dims, **asked}
    forecast = Unavailable("A forecast for other sizes cannot be run.")
    nbytes = {n: nbytes_of(v.dtype, concrete(v.shape, sizes)) for n, v in graph.values.items()}
    return Memory(graph, nbytes, forecast, forecast)


def _frontier(asked: Question) -> Frontier:
    require(asked.snapshot.can.recompute)
    return Frontier.of(asked.snapshot.step.planner)


_TOLERANCES = ("atol", "rtol", "metric", "limit")
ANALYSES = {
    "compare": Analysis("Comparing", _compare, "run", Comparison, keyed_by=_TOLERANCES),
    "blame": Analysis(
        "Looking for the cause", _blame, "run", Blame, restore=_restore_blame, keyed_by=_TOLERANCES
    ),
    "check": Analysis("Checking", _check, "run", CheckReport, depends_on_inputs=False),
    "faster": Analysis("Timing the switches", _faster, "run", FasterChoice),
    "tune": Analysis(
        "Tuning", _tune, "tune", Tuning, depends_on_inputs=False, depends_on_tuning=False
    ),
    "memory": Analysis(
        "Planning memory",
        _memory,
        None,
        MemoryRecord,
        MemoryRecord.of,
        restore=_memory,
        is_per_graph=True,
        is_repeatable=True,
        refine=_predicted_then_measured,
    ),
    "profile": Analysis(
        "Profiling",
        _profile,
        "profile",
        Profile,
        restore=_restore_profile,
        is_per_graph=True,
        refine=_rough_then_full,
    ),
    "frontier": Analysis(
        "Searching for plans", _frontier, "recompute", None, depends_on_plan=False
    ),
}
