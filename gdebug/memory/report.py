"""`session.memory()`: what is alive at the peak, why, and how small it could be."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from gdebug.backend.capabilities import Unavailable, require
from gdebug.backend.measurements import Sample
from gdebug.errors import CrashError, OptimizerError, RunError, SetupError, UsageError, suggestion
from gdebug.graph.model import SCRATCH, Graph, Trait
from gdebug.memory.buffers import Buffer, arena_size, live_bytes
from gdebug.memory.checked import CheckedRun, Place, check
from gdebug.memory.clusters import first_fit
from gdebug.memory.liveness import formula, liveness
from gdebug.memory.packing import pack
from gdebug.memory.validation import find_overlap
from gdebug.tables import Result, Row, Table, counted, format_bytes

_GOOD_ENOUGH = 0.005
_SILENT = {
    False: "The runtime's allocator reported nothing here.",
    True: "This runtime has no reuse of its own to switch on.",
}
_PARTITIONS = "What a provider holds inside a partition is not counted: it does not tell."
_BODIES = (
    "Values inside the body of a loop, a branch or a function are measured, but not predicted."
)
_LISTED = 5
MEASURING_ERRORS = (OptimizerError, RunError, CrashError, SetupError)
_REUSE = {False: "reuse_off", True: "reuse_on"}


@dataclass(frozen=True)
class Measured:
    """What the runtime's allocator held at each node of one run."""

    peak_bytes: int
    curve: tuple[int | None, ...]
    """By step, the most that it held, in a body too. None where it did not report the node."""

    @staticmethod
    def of(graph: Graph, samples: Sequence[Sample]) -> "Measured | None":
        """Work that the graph does not show counts with the next node that it does."""
        steps = {node.name: step for step, node in enumerate(graph.nodes)}
        for step, node in enumerate(graph.nodes):
            for body in node.subgraphs.values():
                steps.update(dict.fromkeys(body.by_name, step))
        held: dict[int, int] = {}
        step = len(graph.nodes) - 1
        for sample in reversed(samples):
            step = steps.get(sample.node or "", step)
            if sample.bytes_in_use is not None:
                held[step] = max(held.get(step, 0), sample.bytes_in_use)
        peak = max(held.values(), default=0)
        return Measured(peak, tuple(map(held.get, range(len(graph.nodes))))) if peak else None


@dataclass(frozen=True)
class Tally:
    count: int
    nbytes: int


@dataclass(frozen=True)
class Sharing:
    """Whether two values can use the same storage. It is true or false as they can."""

    possible: bool
    reason: str

    def __bool__(self) -> bool:
        return self.possible

    def __str__(self) -> str:
        return self.reason


class Memory(Result):
    """The storage that one run allocates, outputs included. Weights and inputs are counted apart.

    Every figure is predicted, except those of `measured`.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, int | None],
        watch: Callable[[bool], Sequence[Sample]] | Unavailable,
        place: Place | Unavailable,
        record: "MemoryRecord | None" = None,
        on_measured: Callable[[], None] = lambda: None,
    ) -> None:
        self.graph, self._sizes, self._watch, self._place = graph, sizes, watch, place
        self._on_measured = on_measured
        self._lives = liveness(graph, sizes)
        known = {False: record.reuse_off, True: record.reuse_on} if record else {}
        self._measured: dict[bool, Measured | None] = {k: m for k, m in known.items() if m}
        self._failures: dict[str, str] = dict(record.failures) if record else {}
        self.buffers: tuple[Buffer, ...] = self._lives.buffers
        self.unknown = tuple(buffer.name for buffer in self._lives.unknown)
        """Buffers of unknown size. With any, every figure is a lower bound."""
        self.live_bytes = live_bytes(self.buffers, len(graph.nodes))
        self.peak_bytes = max(self.live_bytes, default=0)
        """The floor: no plan for this order of nodes needs less."""
        self.peak_step = self.live_bytes.index(self.peak_bytes) if self.live_bytes else 0
        self.total_bytes = sum(buffer.nbytes for buffer in self.buffers)
        """With no reuse at all."""
        self.weight_bytes = sum(sizes[n] or 0 for n, v in graph.values.items() if v.is_constant)
        self.input_bytes = sum(sizes[name] or 0 for name in graph.inputs)
        self.notes: tuple[str, ...] = (
            (_BODIES,) if any(node.subgraphs for node in graph.nodes) else ()
        )
        self.notes += (_PARTITIONS,) * any(Trait.DELEGATED in node.traits for node in graph.nodes)
        """What the predicted figures leave out."""
        self._outputs = {self._base(name) for name in graph.outputs}

    def _base(self, name: str) -> str:
        return self._lives.bases.get(name, name)

    @cached_property
    def _shared(self) -> list[list[Buffer]]:
        return first_fit(buffer for buffer in self.buffers if buffer.name not in self._outputs)

    @cached_property
    def _groups(self) -> list[list[Buffer]]:
        return self._shared + [[buffer] for buffer in self.buffers if buffer.name in self._outputs]

    @cached_property
    def clusters(self) -> list[tuple[str, ...]]:
        """Buffers that take turns in one block of storage. Each output has a block of its own."""
        return [tuple(buffer.name for buffer in group) for group in self._groups]

    @property
    def cluster_bytes(self) -> int:
        """Each cluster is as large as its largest member."""
        return sum(map(_largest, self._groups))

    @property
    def managed(self) -> Tally:
        """The buffers that clusters may share, and the size of those clusters."""
        return Tally(sum(map(len, self._shared)), sum(map(_largest, self._shared)))

    @property
    def reused(self) -> Tally:
        """The buffers that found a cluster to join, and the bytes that this saves."""
        managed, alone = self.managed, sum(b.nbytes for group in self._shared for b in group)
        return Tally(managed.count - len(self._shared), alone - managed.nbytes)

    @property
    def unmanaged(self) -> Tally:
        """Outputs, which the caller keeps, and buffers of unknown size."""
        outputs = self._groups[len(self._shared) :]
        return Tally(len(outputs) + len(self.unknown), sum(map(_largest, outputs)))

    @cached_property
    def offsets(self) -> dict[str, int]:
        """Each buffer's place in one arena."""
        starts = accumulate(map(_largest, self._groups), initial=0)
        stacked = {
            b.name: at for group, at in zip(self._groups, starts, strict=False) for b in group
        }
        plans = pack(self.buffers, slack=_GOOD_ENOUGH), stacked
        plan = min(plans, key=lambda plan: arena_size(self.buffers, plan))
        assert find_overlap(self.buffers, plan) is None
        return plan

    @property
    def arena_bytes(self) -> int:
        """The size of the arena that `offsets` needs."""
        return arena_size(self.buffers, self.offsets)

    def measured(self, reuse: bool = False) -> Measured | None:
        """Run the model once, with the runtime's own reuse on or off.

        None if this is a forecast for other sizes, or the runtime's allocator does not report.
        `why_unmeasured` says which.
        """
        if reuse not in self._measured and not isinstance(self._watch, Unavailable):
            try:
                samples = self._watch(reuse)
            except MEASURING_ERRORS as error:
                self._failures[_REUSE[reuse]] = f"The run failed: {error}"
                self._on_measured()
                raise
            self._measured[reuse] = found = Measured.of(self.graph, samples)
            self._failures[_REUSE[reuse]] = (
                "" if found else _SILENT[reuse and bool(self._measured.get(False))]
            )
            self._on_measured()
        return self._measured.get(reuse)

    def why_unmeasured(self, reuse: bool = False) -> str | None:
        """Why there is no measured figure. None if there is one."""
        if self._measured.get(reuse):
            return None
        lacking = self._watch.reason if isinstance(self._watch, Unavailable) else None
        return self._failures.get(_REUSE[reuse]) or lacking or "No run has been made yet."

    def check(self, offsets: Mapping[str, int] | None = None) -> CheckedRun:
        """Run with results written into an arena: an aligned plan of ours, or your `offsets`."""
        return check(self.buffers, offsets, require(self._place))

    def live_at(self, step: int | None = None) -> list[Buffer]:
        """The buffers that are live at a step, largest first. The default is the peak."""
        step = self.peak_step if step is None else step
        live = (buffer for buffer in self.buffers if buffer.start <= step < buffer.end)
        return sorted(live, key=lambda buffer: -buffer.nbytes)

    def formula(self, name: str) -> str:
        """A value's size in terms of the symbolic dimensions: `batch × seq × 3072 × 4`."""
        self._check(name)
        values = self.graph.values
        return formula(values[name]) if name in values else "the kernel's scratch space"

    def _check(self, name: str) -> None:
        is_scratch = str(name).endswith(SCRATCH) and any(b.name == name for b in self.buffers)
        if name not in self.graph.values and not is_scratch:
            raise UsageError(
                f'This graph has no value "{name}".' + suggestion(name, self.graph.values)
            )

    def can_share(self, first: str, second: str) -> Sharing:
        """Whether two values can use the same storage, and why."""
        for name in (first, second):
            self._check(name)
        lives = {buffer.name: buffer for buffer in self.buffers + self._lives.unknown}
        bases = self._base(first), self._base(second)
        if bases[0] == bases[1]:
            return Sharing(True, f'They already do: both are stored in "{bases[0]}".')
        for name, base in zip((first, second), bases, strict=True):
            what = f'"{name}"' + ("" if name == base else f' is stored in "{base}", which')
            if base not in lives:
                kind = "an input" if base in self.graph.inputs else "a weight"
                return Sharing(False, f"{what} is {kind}, alive through the whole run.")
            if base in self._outputs:
                return Sharing(False, f"{what} is an output, which the caller keeps.")
        early, late = sorted((lives[base] for base in bases), key=lambda buffer: buffer.start)
        last, birth = self.graph.nodes[early.end - 1].name, self.graph.nodes[late.start].name
        needed = f'"{early.name}" is needed until step {early.end - 1} ({last})'
        made = f'"{late.name}" is made at step {late.start} ({birth})'
        if early.overlaps(late):
            return Sharing(False, f"Their lives overlap: {needed}, and {made}.")
        together = any(early.name in names and late.name in names for names in self.clusters)
        where = (
            "They are in one cluster" if together else "First fit put them in different clusters"
        )
        return Sharing(True, f"Their lives are apart: {needed}, and {made}. {where}.")

    def table(self) -> Table:
        def buffer_row(buffer: Buffer) -> Row:
            source = self.graph.nodes[buffer.start].source
            return Row((buffer.name, buffer.nbytes, f"{self.formula(buffer.name)}  {source or ''}"))

        def measured_row(name: str, reuse: bool) -> Row:
            with suppress(*MEASURING_ERRORS):
                if found := self.measured(reuse):
                    return Row((name, found.peak_bytes, "measured"))
            return Row((name, None, f"not measured. {self.why_unmeasured(reuse)}"))

        live = self.live_at()
        largest = list(map(buffer_row, live[:_LISTED]))
        if rest := live[_LISTED:]:
            more = f"{len(rest):,} more", sum(b.nbytes for b in rest), "live_at() lists them all"
            largest.append(Row(more))
        tallies = (
            Row((name, tally.nbytes, counted(tally.count, "buffer")))
            for name in ("managed", "reused", "unmanaged")
            for tally in [getattr(self, name)]
        )
        rows = [
            Row(("no reuse", self.total_bytes, "predicted")),
            Row(("clusters", self.cluster_bytes, "predicted"), list(tallies)),
            Row(("arena", self.arena_bytes, "predicted")),
            Row(("floor", self.peak_bytes, "predicted"), largest),
            measured_row("runtime, reuse off", False),
            measured_row("runtime, reuse on", True),
            Row(("weights", self.weight_bytes, "apart")),
            Row(("inputs", self.input_bytes, "apart")),
        ]
        unknown = f"Lower bounds: the size of {', '.join(self.unknown[:5])} is unknown."
        return Table(
            f"Peak: {format_bytes(self.peak_bytes)} at step {self.peak_step:,}",
            ("plan", "bytes", "note"),
            rows,
            {"bytes": format_bytes},
            [unknown, *self.notes] if self.unknown else list(self.notes),
        )

    def to_dict(self) -> dict[str, Any]:
        """Measurements that were not yet made are left out."""
        sums = ("peak", "total", "cluster", "arena", "weight", "input", "live")
        return {
            **{f"{name}_bytes": getattr(self, f"{name}_bytes") for name in sums},
            **{name: asdict(getattr(self, name)) for name in ("managed", "reused", "unmanaged")},
            "peak_step": self.peak_step,
            "buffers": [
                {"name": b.name, "start": b.start, "end": b.end, "nbytes": b.nbytes}
                for b in self.buffers
            ],
            "unknown": list(self.unknown),
            "notes": list(self.notes),
            "clusters": list(map(list, self.clusters)),
            "offsets": self.offsets,
            "measured": {
                _REUSE[reuse]: {
                    "peak_bytes": found.peak_bytes,
                    "curve": list(found.curve),
                }
                for reuse, found in self._measured.items()
                if found
            },
            "unmeasured": {
                key: why for r, key in _REUSE.items() if (why := self.why_unmeasured(r))
            },
        }


@dataclass(frozen=True)
class MemoryRecord:
    """What a file holds of a `Memory`. The rest follows from the graph."""

    sizes: Mapping[str, int]
    """Bytes that only a run showed."""
    reuse_off: Measured | None = None
    reuse_on: Measured | None = None
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why "reuse_off" or "reuse_on" was tried in vain."""

    @staticmethod
    def of(memory: Memory) -> "MemoryRecord":
        values = memory.graph.values
        sizes = {
            name: size
            for name, size in memory._sizes.items()
            if size is not None
            and (
                name not in values
                or values[name].nbytes is None
                or values[name].shape_from == "measured"
            )
        }
        off, on = memory._measured.get(False), memory._measured.get(True)
        return MemoryRecord(sizes, off, on, dict(memory._failures))

    def all_sizes(self, graph: Graph) -> dict[str, int | None]:
        return {name: value.nbytes for name, value in graph.values.items()} | dict(self.sizes)


def _largest(group: Sequence[Buffer]) -> int:
    return max(buffer.nbytes for buffer in group)
