"""The values whose range in float32 does not fit float16."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from gdebug.backend.executor import Executor
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.graph.model import Graph
from gdebug.tables import counted

LARGEST_HALF, SMALLEST_HALF = 65504.0, 2.0**-24


@dataclass(frozen=True)
class ValueRange:
    """The least and the greatest finite element of a value, in float32."""

    value: str
    node: str | None
    """The node of your model that gives it. None for an input or a weight."""
    low: float
    high: float

    @property
    def largest(self) -> float:
        """In magnitude."""
        return max(-self.low, self.high)

    @property
    def fits(self) -> bool:
        """It neither overflows float16, nor vanishes there as a whole."""
        is_lost = 0 < self.largest < SMALLEST_HALF and self.node is not None
        return self.largest <= LARGEST_HALF and not is_lost

    def __str__(self) -> str:
        return f'"{self.value}" ({max(self.low, self.high, key=abs):.3g})'


def ranges(graph: Graph, executor: Executor, among: Container[str]) -> dict[str, ValueRange]:
    """Of one run, for the float32 values among those. The keys are this graph's names."""
    needed = {node.name for node in ancestors(graph, graph.outputs)}
    used = (
        name for node in graph.nodes if node.name in needed for name in node.reads + node.writes
    )
    names = [n for n in dict.fromkeys(used) if n in among and graph.values[n].dtype == "float32"]
    evaluation, found = Evaluation(graph, executor, names), {}
    for name in names:
        summary, value = executor.summary(evaluation.take(name)), graph.values[name]
        maker = None if value.is_constant else graph.producers.get(name)
        if summary.min is not None and summary.max is not None:
            node = (maker.origins or (maker.name,))[-1] if maker else None
            found[name] = ValueRange(value.origin or name, node, summary.min, summary.max)
    return found


def widest(several: Iterable[ValueRange]) -> tuple[ValueRange, ...]:
    """Each value once, over all its ranges."""
    found: dict[str, ValueRange] = {}
    for new in several:
        old = found.get(new.value, new)
        found[new.value] = replace(new, low=min(old.low, new.low), high=max(old.high, new.high))
    return tuple(found.values())


def describe_ranges(unfit: Sequence[ValueRange]) -> str:
    """It lists them all."""
    if not unfit:
        return ""
    verb = "does" if len(unfit) == 1 else "do"
    return f"{counted(len(unfit), 'value')} {verb} not fit float16: {', '.join(map(str, unfit))}."
