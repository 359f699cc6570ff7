"""`session.profile()`: where the time of a run goes."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from gdebug.backend.capabilities import require
from gdebug.backend.measurements import Measurement, Sample
from gdebug.backend.subject import Subject
from gdebug.errors import UsageError
from gdebug.execution.machine import Machine
from gdebug.files import SourceFiles, write_whole
from gdebug.graph.model import LIVE_ONLY, Graph, Node
from gdebug.progress import report
from gdebug.tables import Result, Row, Table, counted, format_seconds

_FEWEST_FOR_A_SPREAD = 3


@dataclass(frozen=True)
class Timing:
    """The time of a node, an op type or a scope in one run."""

    name: str
    seconds: float
    """The median over the runs."""
    spread: float
    """The interquartile range, in seconds."""
    share: float
    """Of the time of all nodes."""
    count: int
    """How many nodes it covers."""


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """Timings, slowest first. A scope includes the scopes inside it, and a Loop its body."""

    graph: Graph = field(metadata=LIVE_ONLY)
    nodes: tuple[Timing, ...]
    ops: tuple[Timing, ...]
    scopes: tuple[Timing, ...]
    total: Timing
    """A whole run, with the profiler off."""
    setup_seconds: float
    first_run_seconds: float
    allocation_seconds: float | None
    """What a run would lose if the runtime asked the system for each buffer. CPU only."""
    samples: tuple[Sample, ...]
    """The last run, node by node."""
    repeats: int | None = None
    """How many runs were timed. None if a file did not record it."""
    warmup: int | None = None
    notes: tuple[str, ...] = ()
    """Where less was timed than was asked for."""
    _sources: SourceFiles | None = field(default=None, metadata=LIVE_ONLY, compare=False)

    @property
    def seconds(self) -> float:
        """The median time of a whole run."""
        return self.total.seconds

    @property
    def is_rough(self) -> bool:
        """Too few runs were timed to tell the spread."""
        return self.repeats is not None and self.repeats < _FEWEST_FOR_A_SPREAD

    def table(self, by: str = "ops") -> Table:
        """Rows for `"ops"` (each with its slowest nodes), `"nodes"` or `"scopes"`."""
        if by not in ("ops", "nodes", "scopes"):
            raise UsageError(f'A profile is by "ops", "nodes" or "scopes", not "{by}".')

        def row(timing: Timing, nested: bool = False) -> Row:
            known = (t for t in self.nodes if nested and t.name in self.graph.by_name)
            mine = (t for t in known if self.graph.by_name[t.name].op == timing.name)
            return Row(tuple(vars(timing).values()), [row(t) for t in list(mine)[:3]])

        apart = f"Set-up {format_seconds(self.setup_seconds)}"
        apart += f", first run {format_seconds(self.first_run_seconds)}"
        if self.allocation_seconds is not None:
            apart += f", allocation without the arena +{format_seconds(self.allocation_seconds)}"
        spread = f" ± {format_seconds(self.total.spread / 2)}"
        if self.is_rough:
            spread = f", roughly: {counted(self.repeats or 1, 'run')} timed"
            spread += "" if self.warmup else ", with no warm-up"
        spreads = (lambda _: "") if self.is_rough else format_seconds
        return Table(
            f"One run: {format_seconds(self.seconds)}{spread}",
            ("name", "seconds", "spread", "share", "count"),
            [row(timing, by == "ops") for timing in getattr(self, by)],
            {"seconds": format_seconds, "spread": spreads, "share": "{:.1%}".format},
            [apart + ".", *self.notes],
        )

    def to_dict(self) -> dict[str, Any]:
        apart = ("setup_seconds", "first_run_seconds", "allocation_seconds")
        return {
            **{key: list(map(asdict, getattr(self, key))) for key in ("nodes", "ops", "scopes")},
            **{key: getattr(self, key) for key in (*apart, "repeats", "warmup", "is_rough")},
            "total": asdict(self.total),
            "notes": list(self.notes),
        }

    def trace(self) -> dict[str, Any]:
        """The last run in Chrome's trace format."""
        begin = min((sample.start for sample in self.samples), default=0.0)
        events = []
        for sample in self.samples:
            node = self.graph.by_name.get(sample.node or "")
            details = {"device": sample.device, "scope": ".".join(node.scope) if node else ""}
            events.append(
                {"name": sample.node or sample.op, "cat": sample.op, "ph": "X", "pid": 1, "tid": 1}
                | {"ts": (sample.start - begin) * 1e6, "dur": sample.seconds * 1e6, "args": details}
            )
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that chrome://tracing and Perfetto open."""
        write_whole(path, json.dumps(self.trace()).encode(), self._sources)


def profile(subject: Subject, graph: Graph, warmup: int, repeats: int) -> Profile:
    if not isinstance(warmup, int) or not isinstance(repeats, int) or warmup < 0 or repeats < 1:
        raise UsageError(
            f"warmup must be 0 or more and repeats 1 or more, not {warmup!r} and {repeats!r}."
        )
    measured = require(subject.can.profile)(graph, subject.exported.inputs, warmup, repeats)
    if not measured.runs or (subject.config.device != "cpu" and not measured.has_waited):
        measured = replace(measured, runs=_waited_runs(subject, graph, repeats))
    found = _summarize(graph, measured)
    return replace(found, repeats=repeats, warmup=warmup, notes=measured.notes)


def runs_within(seconds: float, rough: Profile) -> tuple[int, int] | None:
    """The warm-up and timed runs of a better profile that takes about this long, if any does."""
    runs = int(seconds / max(rough.seconds, 1e-9)) - 1  # the first run stands apart
    return (2, 10) if runs >= 12 else (0, runs) if runs >= 3 else None


def _waited_runs(subject: Subject, graph: Graph, repeats: int) -> tuple[tuple[Sample, ...], ...]:
    """A device queues its work, so a profiler sees only the queueing. Wait after each node."""
    executor = subject.executor(graph)
    machine, runs = Machine(graph, executor), []
    for at in range(repeats + 1):  # the first compiles the kernels
        report(f"Timing each node on the device: run {at + 1} of {repeats + 1}")
        state, samples, clock = machine.start, [], 0.0
        machine.draws.clear()
        for node in graph.nodes:
            if subject.config.device.startswith("cuda"):  # its kernel may have to be built anew
                machine.advance(state, enter=False)
                machine.draws.clear()
                executor.wait()
            marks = [time.perf_counter()]
            state = machine.advance(state, enter=False)
            for _ in range(2):  # the second shows what waiting itself costs
                executor.wait()
                marks.append(time.perf_counter())
            seconds = max(0.0, 2 * marks[1] - marks[0] - marks[2])
            samples.append(
                Sample(node.name, node.op, clock, seconds, executor.placement(node).device)
            )
            clock += seconds
        runs.append(tuple(samples))
    return tuple(runs[1:])


def _summarize(graph: Graph, measured: Measurement) -> Profile:
    times: dict[str, Any] = defaultdict(lambda: np.zeros(len(measured.runs)))
    for at, run in enumerate(measured.runs):
        for sample in run:
            if sample.node is not None:
                times[sample.node][at] += sample.seconds
    top = [node for node in graph.nodes if node.name in times]
    medians = {name: float(np.median(seconds)) for name, seconds in times.items()}
    whole = sum(medians[node.name] for node in top) or 1.0

    def timings(nodes: Iterable[Node], keys: Callable[[Node], Iterable[str]]) -> tuple[Timing, ...]:
        groups: dict[str, list[str]] = defaultdict(list)
        for node in nodes:
            for key in keys(node):
                groups[key].append(node.name)
        rows = []
        for key, names in groups.items():
            seconds = sum(medians[name] for name in names)  # so that the parts add up
            spread = _spread(np.sum([times[name] for name in names], axis=0))
            rows.append(Timing(key, seconds, spread, seconds / whole, len(names)))
        return tuple(sorted(rows, key=lambda row: -row.seconds))

    def scopes(node: Node) -> list[str]:
        return [".".join(node.scope[: end + 1]) for end in range(len(node.scope))] or [
            "(top level)"
        ]

    runs = measured.run_seconds
    return Profile(
        graph,
        timings((node for node in graph.walk() if node.name in times), lambda node: [node.name]),
        timings(top, lambda node: [node.op]),
        timings(top, scopes),
        Timing("run", float(np.median(runs)), _spread(runs), 1.0, len(top)),
        measured.setup_seconds,
        measured.first_run_seconds,
        measured.allocation_seconds,
        measured.runs[-1],
    )


def _spread(seconds: Sequence[float]) -> float:
    ordered = sorted(seconds)
    quarter = (len(ordered) - 1) // 4
    return float(ordered[-1 - quarter] - ordered[quarter])
