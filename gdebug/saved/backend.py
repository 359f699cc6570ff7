"""A backend that answers from a file. What needs the model says so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from gdebug.backend.optimized import Optimized, PassInfo, with_repeats
from gdebug.backend.protocol import Cluster, Spec
from gdebug.errors import OptimizerError, SetupError
from gdebug.graph.model import Graph, Provenance
from gdebug.graph.recompute import recomputed
from gdebug.saved.archive import Archive
from gdebug.saved.contents import Contents, SavedRecompute
from gdebug.saved.saving import EXPORTED

NEEDS_MODEL = "needs the model. Give it to gdebug.load(path, model)."


class SavedBackend:
    runs_in_kernel = False

    def __init__(self, archive: Archive, contents: Contents) -> None:
        self._archive, self._contents, self.title = archive, contents, contents.title
        self._exported = self._checked(archive.read(Graph, EXPORTED))
        self._settings = {(s.disabled, s.recompute): s for s in contents.settings}
        self._recompute = contents.recompute or SavedRecompute()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Running, measuring and all else that a file cannot do."""
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*_arguments: Any, **_options: Any) -> NoReturn:
            raise SetupError(f"This session was loaded from a file, and that {NEEDS_MODEL}")

        return refuse

    def _checked(self, graph: Graph) -> Graph:
        used = (name for node in graph.nodes for name in node.inputs + node.outputs if name)
        for name in (name for name in (*used, *graph.inputs) if name not in graph.values):
            raise self._archive.damaged(f'a graph lacks its value "{name}"')
        return graph

    def notices(self) -> Sequence[str]:
        return self._contents.notices

    def choices(self) -> Mapping[str, Sequence[str]]:
        return {}

    def resolve(self, spec: Spec) -> Spec:
        if replace(spec, recompute=self._contents.spec.recompute) != self._contents.spec:
            raise SetupError(f"The file holds one target and mode. Another setting {NEEDS_MODEL}")
        return spec

    def specialize(self, spec: Spec) -> Spec:
        return spec

    def export(self, spec: Spec) -> Graph:
        return self._exported

    def passes(self) -> Sequence[PassInfo]:
        return self._contents.passes

    def optimize(self, spec: Spec) -> Optimized:
        if spec.recompute and self._recompute.clusters is None:
            plain = self.optimize(replace(spec, recompute=frozenset()))
            return with_repeats(plain, recomputed(plain.graph, spec.recompute)[0])
        setting = self._settings.get((spec.disabled, spec.recompute))
        if setting is None:
            raise SetupError(f"The file does not hold this setting. Optimizing it {NEEDS_MODEL}")
        if setting.member is None:
            raise OptimizerError(setting.error)
        result, provenance = self._archive.read(Optimized, setting.member), Provenance()
        graph = _with_provenance(self._checked(result.graph), provenance)
        return replace(result, graph=graph, provenance=provenance)

    def clusters(self, spec: Spec, within_layers: bool) -> Sequence[Cluster] | None:
        return self._recompute.clusters_within_layers if within_layers else self._recompute.clusters

    def formulas(self, spec: Spec) -> Mapping[str, str]:
        return self._recompute.formulas

    def checkpoint_caveats(self) -> Sequence[str]:
        return self._recompute.caveats

    def default_plan(self) -> tuple[str, int, str]:
        return "", 0, ""

    def digest(self, spec: Spec) -> str:
        return self._contents.model_digest

    def versions(self) -> Mapping[str, str]:
        return self._contents.versions

    def clear_cache(self) -> None:
        """Nothing is cached here."""

    def close(self) -> None:
        """The file was closed once it had been read."""


def _with_provenance(graph: Graph, provenance: Provenance) -> Graph:
    nodes = (
        replace(
            node,
            provenance=provenance,
            subgraphs={
                key: _with_provenance(body, provenance) for key, body in node.subgraphs.items()
            },
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
