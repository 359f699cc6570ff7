"""A folder that shows a compiler's fault without gdebug."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gdebug.backend.capabilities import require
from gdebug.backend.subject import Subject
from gdebug.files import SourceFiles, output_path
from gdebug.graph.model import Node
from gdebug.progress import report
from gdebug.verdicts.criterion import Criterion
from gdebug.verdicts.repro.folder import as_code, as_text, check_free, write_folder
from gdebug.verdicts.repro.reduce import Repro


@dataclass(frozen=True)
class CompiledRepro:
    subject: Subject
    criterion: Criterion
    detail: str
    node: Node | None
    is_tracers: bool = False
    """The fault lies in reading the Python, so no part of a graph shows it."""

    def save(
        self, folder: Any, value: str | None, findings: Sequence[str], sources: SourceFiles | None
    ) -> Repro:
        check_free(path := output_path(folder))
        subject, graph, given = self.subject, self.subject.exported.graph, self.criterion
        bounds = (given.atol or 0.0, given.rtol or 0.0) if given.is_elementwise else None
        can, what = require(subject.can.compiler), "these ops"
        with TemporaryDirectory() as scratch:
            if self.is_tracers:
                report("Writing out the model's source")
                can.reproduce_tracing(subject.config, bounds, Path(scratch))
                weights: Sequence[str] = [n for n, v in graph.values.items() if v.kind == "weight"]
                nodes: Sequence[str] = list(graph.by_name)
                what = "the whole model, whose source and state it has,"
            else:
                report("Cutting the graph down to the nodes that still fail")
                near = self.node.name if self.node else None
                nodes, weights = can.reproduce(subject.config, near, bounds, Path(scratch))
            found = Repro(path, tuple(map(graph.node, nodes)), tuple(weights))
            versions = subject.backend.info.versions().items()
            parts = (
                "# A fault of torch.compile",
                as_text(" ".join(filter(None, findings))),
                as_code([self.detail]),
                f"`python repro.py` runs {what} eagerly and compiled, and fails if they differ.",
                as_text(found.privacy),
                as_code(f"{name} {version}" for name, version in versions),
            )

            def write(target: Path) -> None:
                for file in Path(scratch).iterdir():
                    (target / file.name).write_bytes(file.read_bytes())

            write_folder(path, write, "\n\n".join(parts) + "\n", sources)
        return found
