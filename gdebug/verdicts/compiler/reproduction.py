"""A folder that shows a compiler's fault without gdebug."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.files import SourceFiles, output_path
from gdebug.graph.model import Node
from gdebug.progress import report
from gdebug.verdicts.repro.folder import as_code, as_text, check_free, write_folder
from gdebug.verdicts.repro.reduce import Repro
from gdebug.verdicts.trials import Outcome, Trials


@dataclass(frozen=True)
class CompiledRepro:
    trials: Trials
    outcome: Outcome
    node: Node | None

    def save(
        self, folder: Any, value: str | None, findings: Sequence[str], sources: SourceFiles | None
    ) -> Repro:
        check_free(path := output_path(folder))
        subject, graph = self.trials.subject, self.trials.exported
        report("Cutting the graph down to the nodes that still fail")
        given = self.trials.criterion
        bounds = (given.atol or 0.0, given.rtol or 0.0) if given.is_elementwise else None
        with TemporaryDirectory() as scratch:
            nodes, weights = require(subject.can.compiler).reproduce(
                subject.config, self.node.name if self.node else None, bounds, Path(scratch)
            )
            found = Repro(path, tuple(map(graph.node, nodes)), tuple(weights))
            versions = subject.backend.info.versions().items()
            parts = (
                "# A fault of torch.compile",
                as_text(" ".join(filter(None, findings))),
                as_code([self.outcome.detail]),
                "`python repro.py` runs these ops eagerly and compiled, and fails if they differ.",
                as_text(found.privacy),
                as_code(f"{name} {version}" for name, version in versions),
            )

            def write(target: Path) -> None:
                for file in Path(scratch).iterdir():
                    (target / file.name).write_bytes(file.read_bytes())

            write_folder(path, write, "\n\n".join(parts) + "\n", sources)
        return found
