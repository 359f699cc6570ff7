"""Cutting a failing model down to the few nodes that still fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from gdebug.backend.capabilities import require
from gdebug.backend.config import NO_INPUTS
from gdebug.backend.optimized import PROVIDER
from gdebug.backend.subject import Subject
from gdebug.execution.evaluation import Evaluation, ancestors
from gdebug.files import SourceFiles, output_path
from gdebug.graph.model import Node, Trait, Value
from gdebug.progress import report
from gdebug.tables import Result, Row, Table, counted
from gdebug.verdicts.repro.folder import as_code, as_text, check_free, write_folder
from gdebug.verdicts.trials import FAILURES, Outcome, Trials

_NOT_SHOWN = "The fault did not show in this copy of the model, so its script may find nothing."
_WITHOUT = (
    'The whole model first goes wrong at {} "{}". The nodes below fail in the same way without it, '
    "and may show another fault."
)


@dataclass(frozen=True, repr=False)
class Repro(Result):
    """A folder with a small model, its inputs, a script and a report."""

    folder: Path
    nodes: tuple[Node, ...]
    weights: tuple[str, ...]
    """The model's own weights that are in it. Scalars and shapes do not count."""
    caveat: str = ""
    """A sentence, if the fault did not show in it."""

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def privacy(self) -> str:
        names = ", ".join(self.weights[:8]) + (", …" if len(self.weights) > 8 else "")
        held = f"holds {counted(len(self.weights), 'weight')} of the original model: {names}"
        none = "holds no weights of the original model, only scalars and shapes"
        return (
            f"The model {held if self.weights else none}. "
            "Its inputs are values that the original model was given or computed."
        )

    def table(self) -> Table:
        rows = [Row((node.name, node.op, node.source and str(node.source))) for node in self.nodes]
        title = f"{counted(len(self.nodes), 'node')} in {self.folder}"
        return Table(
            title,
            ("node", "op", "source"),
            rows,
            notes=[*filter(None, [self.caveat]), self.privacy],
        )

    def to_dict(self) -> dict[str, Any]:
        nodes = [node.name for node in self.nodes]
        return {"folder": str(self.folder), "nodes": nodes, "weights": list(self.weights)}


class Reproducible(Protocol):
    def save(
        self, folder: Any, value: str | None, findings: Sequence[str], sources: SourceFiles | None
    ) -> Repro: ...


def minimize(items: list[Node], fails: Callable[[list[Node]], bool]) -> list[Node]:
    """Drop ever smaller runs of items for as long as the rest fails."""
    size = max(1, len(items) // 2)
    while True:
        before, at = len(items), 0
        while at < len(items):
            rest = items[:at] + items[at + size :]
            if rest and fails(rest):
                items = rest
            else:
                at += size
        if size == 1 and len(items) == before:
            return items
        size = max(1, min(size, len(items)) // 2)


class Reduction:
    """What a cut-away node gave becomes an input, with the value from the unoptimized run."""

    def __init__(self, whole: Trials, outcome: Outcome, guilty: Sequence[str]) -> None:
        self.whole, self.outcome, self.guilty = whole, outcome, guilty
        self._can = require(whole.subject.can.reduce)
        self.graph = graph = whole.exported
        self._values = Evaluation(graph, whole.subject.executor(graph), list(graph.values))
        self._order = {node.name: at for at, node in enumerate(graph.nodes)}

    def _cut(self, nodes: Sequence[Node]) -> Trials:
        made = {name for node in nodes for name in node.writes}
        outside = {name for node in nodes for name in node.reads} - made
        values = {
            name: self._values.executor.fetch(self._values.peek(name))
            for name in outside
            if self.graph.values[name].kind != "weight"
        }
        config = self.whole.subject.config
        part = self._can.extract(config, nodes, values)
        return Trials(
            Subject(part, replace(config, dims=(), inputs=NO_INPUTS)), self.whole.criterion
        )

    def fails(self, nodes: list[Node]) -> bool:
        report(f"Reducing: trying {counted(len(nodes), 'node')}")
        try:
            trials = self._cut(nodes)
        except FAILURES:  # a value that it needs lies behind the failing node
            return False
        if not self.guilty and self.whole.unoptimized.is_error:
            return trials.unoptimized.symptom == self.outcome.symptom
        return (
            not trials.unoptimized.is_error
            and trials.without().symptom == self.outcome.symptom
            and (not self.guilty or trials.without(self.guilty).symptom == "none")
        )

    def smallest(self, value: str | None) -> list[Node]:
        """Begin just behind the wrong value, and widen until the fault is inside."""
        behind = [n for n in ancestors(self.graph, [value or ""]) if Trait.CONSTANT not in n.traits]
        starts = [behind[: 2**power] for power in range(1, len(behind).bit_length() + 1)]
        starts += [
            [n for n in self.graph.nodes if Trait.CONSTANT not in n.traits],
            list(self.graph.nodes),
        ]
        for start in starts:
            nodes = sorted(start, key=lambda node: self._order[node.name])
            if nodes and self.fails(nodes):
                return minimize(nodes, self.fails)
        return list(self.graph.nodes)

    def save(
        self, folder: Any, value: str | None, findings: Sequence[str], sources: SourceFiles | None
    ) -> Repro:
        check_free(output_path(folder))
        nodes = self.smallest(value)
        if (maker := self.graph.producers.get(value or "")) and maker not in nodes:
            findings = [*findings, _WITHOUT.format(maker.op, maker.name)]
        trials = self._cut(nodes)
        # Running it also settles the tolerances.
        outcome = trials.unoptimized if trials.unoptimized.is_error else trials.without()
        caveat = _NOT_SHOWN * (outcome.symptom == "none")
        graph = trials.exported
        bodies = [body for node in graph.walk() for body in node.subgraphs.values()]
        weights = [
            value.name
            for part in (graph, *bodies)
            for value in part.values.values()
            if value.is_constant and (value.literal is None or _is_small_weight(value))
        ]
        repro = Repro(
            Path(folder).expanduser(), tuple(nodes), tuple(dict.fromkeys(weights)), caveat
        )
        bounds = {
            name: tolerance.bounds(trials.expected.get(name))
            for name, tolerance in trials.tolerances.items()
        }
        write, config = require(trials.subject.can.reduce).write, trials.subject.config
        guilty = [PROVIDER] if _is_against_cpu(trials) else []
        write_folder(
            output_path(folder),
            lambda scratch: write(config, scratch, [*guilty, *self.guilty], bounds),
            self._report(repro, trials, outcome, findings),
            sources,
        )
        return repro

    def _report(
        self, repro: Repro, trials: Trials, outcome: Outcome, findings: Sequence[str]
    ) -> str:
        graph = trials.exported
        listing = [f"{name}: {graph.values[name].type}" for name in graph.inputs]
        listing += [
            f"{', '.join(node.writes)} = {node.op}({', '.join(node.inputs)})"
            + (f" {dict(node.attributes)}" if node.attributes else "")
            for node in graph.nodes
        ]
        versions = [
            f"- {name}: {text}" for name, text in trials.subject.backend.info.versions().items()
        ]
        device = trials.subject.config.device
        how = f"without and with optimization, on {device}"
        how = f"on the CPU and on {device}" if _is_against_cpu(trials) else how
        parts = [
            f"# {as_text(findings[0])}",
            *map(as_text, (repro.caveat, outcome.detail, *findings[1:])),
            "## To reproduce",
            f"Run `python repro.py`. It runs the model {how}. The model is:",
            as_code(listing),
            as_text(repro.privacy),
            "## Versions",
            "\n".join(versions),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"


def _is_against_cpu(trials: Trials) -> bool:
    return trials.judge.is_delegated or bool(trials.judgement and trials.judgement.is_device_wrong)


def _is_small_weight(value: Value) -> bool:
    return "float" in (value.dtype or "") and "," in (value.literal or "")
