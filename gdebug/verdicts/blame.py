"""The result of `session.blame()`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from gdebug.errors import UsageError
from gdebug.files import SourceFiles
from gdebug.graph.model import LIVE_ONLY, Node, Source
from gdebug.graph.partitions import Partition
from gdebug.tables import Result, Table, plain
from gdebug.verdicts.judgement import NOT_RECORDED
from gdebug.verdicts.repro.reduce import Repro, Reproducible
from gdebug.verdicts.trials import Symptom


@dataclass(frozen=True, repr=False)
class Blame(Result):
    """What is wrong, and which passes are at fault."""

    symptom: Symptom
    headline: str
    detail: str = ""
    passes: list[str] = field(default_factory=list)
    """A minimal set whose disabling was run and cures it. Empty if no pass is at fault."""
    enablers: list[str] = field(default_factory=list)
    """Passes that only set the fault up. Disabling one hides it."""
    value: str | None = None
    """The first wrong value that both graphs have; behind a lossy stage, the most harmful."""
    node: Node | None = None
    """The node that gives that value, or that fails."""
    workaround: str = ""
    """Code that avoids the fault without gdebug."""
    unoptimized: bool = False
    """The fault is there with no optimization at all."""
    trials: int = 0
    _reduction: Callable[[], Reproducible] | None = field(default=None, metadata=LIVE_ONLY)
    _sources: SourceFiles | None = field(default=None, metadata=LIVE_ONLY, compare=False)
    stage: str | None = None
    """Where the fault arose: "model", "export", or a stage's name. None if there is no fault."""
    error: float | None = None
    """As in `compare()`. None if the model gave no outputs."""
    skipped: list[str] = field(default_factory=lambda: [NOT_RECORDED])
    """A sentence for each check that could not run."""
    warnings: list[str] = field(default_factory=list)
    """What the headline says is amiss on both sides alike."""
    node_graph: Literal["exported", "optimized"] = "optimized"
    """The graph that has `node`."""
    basis: str = ""
    """The part of the headline that says what was compared with what, and on which inputs."""
    partition: Partition | None = None
    """The one in which a provider goes wrong."""
    _line: Source | None = None

    @property
    def source(self) -> Source | None:
        """The line of your code that the node came from, or that the export lacks."""
        return self._line or (self.node.source if self.node else None)

    @property
    def finding(self) -> str:
        """The first part of the headline."""
        return self.headline.partition(f" {self.basis}")[0] if self.basis else self.headline

    def _findings(self) -> list[str]:
        names = " and ".join(self.passes)
        hiders = " or ".join(self.enablers)
        rest = " with the unoptimized model, which is wrong itself" * self.unoptimized
        return [
            self.finding,
            names and f"With {names} off, the model was run again and agrees{rest}.",
            hiders and f"Switching {hiders} off hides the fault too, but that only sets it up.",
        ]

    def save_repro(self, folder: str | os.PathLike[str]) -> Repro:
        """Write the few nodes that still fail, their inputs, a script and a report to a folder."""
        if self._reduction is None and self._sources is None and self.symptom != "none":
            raise UsageError(
                "A saved finding cannot be reduced. Load the session with its model, and call "
                "blame() again."
            )
        if self._reduction is None:
            raise UsageError(
                f"There is no optimizer or runtime fault to reproduce. {self.headline}"
            )
        return self._reduction().save(folder, self.value, self._findings(), self._sources)

    def table(self) -> Table:
        _, *findings = self._findings()
        notes = [
            self.detail,
            self.value and f'The value at fault is "{self.value}".',
            self.node and f'The node is {self.node.op} "{self.node.name}".',
            self.source and f"  at {self.source}: {self.source.code}",
            *findings,
            *(f"Skipped: {sentence}" for sentence in self.skipped),
            self.workaround and f"To avoid it:\n\n{self.workaround}",
        ]
        return Table(self.headline, notes=[note for note in notes if note])

    def to_dict(self) -> dict[str, Any]:
        names = ("symptom", "headline", "detail", "passes", "enablers", "value", "workaround")
        more: tuple[str, ...] = (
            "unoptimized",
            "trials",
            "stage",
            "error",
            "skipped",
            "warnings",
            "node_graph",
        )
        more += ("finding", "basis")
        return {name: plain(getattr(self, name)) for name in (*names, *more)} | {
            "node": self.node and self.node.name,
            "source": self.source and self.source.to_dict(),
            "partition": self.partition and self.partition.name,
            "reproducible": self._reduction is not None,
        }
