"""A backend that answers from a file. What needs the model says so."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace

from gdebug.backend.capabilities import Capabilities, Inputs, Recomputing, Unavailable
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, StageInfo, with_repeats
from gdebug.backend.planner import Plan, Planner
from gdebug.backend.protocol import BackendInfo, Exported
from gdebug.errors import OptimizerError, SetupError
from gdebug.graph.model import Graph, Provenance
from gdebug.graph.recompute import recomputed
from gdebug.recompute.budget_planner import BUDGET, BudgetPlanner
from gdebug.recompute.graph_planner import GraphPlanner
from gdebug.recompute.runtime_planner import RuntimePlanner
from gdebug.saved.archive import Archive
from gdebug.saved.contents import EXPORTED, Contents, SavedRecompute

NEEDS_MODEL = "needs the model. Give it to gdebug.load(path, model)."
_NO_MODEL = Unavailable(f"This session was loaded from a file, and that {NEEDS_MODEL}", SetupError)


class SavedBackend:
    def __init__(self, archive: Archive, contents: Contents, config: Config) -> None:
        self._archive, self._contents, self._config = archive, contents, config
        graph = self._checked(archive.read(Graph, EXPORTED))
        self._exported = Exported(
            graph,
            Inputs({}),
            lambda: contents.model_digest,
            contents.notices,
            constants_digest=lambda: contents.constants_digest,
        )
        self._settings = {(s.disabled, s.recompute): s for s in contents.settings}
        self._recompute = recompute = contents.recompute or SavedRecompute()
        self.info = BackendInfo(contents.title, lambda: contents.versions)
        planning = Recomputing(
            self._planner,
            _NO_MODEL,
            checkpoint_caveats=lambda: recompute.caveats,
            optimizer_step=lambda _graph, name: recompute.optimizer_steps.get(str(name)),
        )
        self.can = replace(
            Capabilities(**{field.name: _NO_MODEL for field in fields(Capabilities)}),
            recompute=planning if config.train else Capabilities.recompute,
        )

    def _checked(self, graph: Graph) -> Graph:
        used = [name for node in graph.nodes for name in node.reads + node.writes]
        used += filter(None, (value.alias_of for value in graph.values.values()))
        for name in (*used, *graph.inputs, *graph.outputs):
            if name not in graph.values or graph.values[name].name != name:
                raise self._archive.damaged(f'a graph lacks its value "{name}"')
        for body in (body for node in graph.nodes for body in node.subgraphs.values()):
            self._checked(body)
        return graph

    def resolve(self, config: Config) -> Config:
        if replace(config, disabled=frozenset(), recompute=self._config.recompute) != self._config:
            raise SetupError(f"The file holds one target and mode. Another setting {NEEDS_MODEL}")
        return config

    def stages(self, config: Config) -> Sequence[StageInfo]:
        return self._contents.stages

    def export(self, config: Config) -> Exported:
        return self._exported

    def optimize(self, config: Config) -> Optimized:
        if config.recompute and self._recompute.clusters is None:
            plain = self.optimize(replace(config, recompute=Plan()))
            return with_repeats(plain, recomputed(plain.graph, config.recompute)[0])
        setting = self._settings.get((config.disabled, config.recompute))
        if setting is None:
            raise SetupError(f"The file does not hold this setting. Optimizing it {NEEDS_MODEL}")
        if setting.member is None:
            raise OptimizerError(setting.error)
        result, provenance = self._archive.read(Optimized, setting.member), Provenance()
        graph = _with_provenance(self._checked(result.graph), provenance)
        earlier = {name: self._checked(graph) for name, graph in result.earlier.items()}
        return replace(result, graph=graph, provenance=provenance, earlier=earlier)

    def _planner(self, config: Config, under: Callable[[Plan], Graph]) -> Planner:
        saved = self._recompute
        if saved.clusters is None:
            return GraphPlanner(under(Plan()), lambda: saved.formulas)
        if any(cluster.id.startswith(BUDGET) for cluster in saved.clusters):
            return BudgetPlanner(under)
        offers = {False: saved.clusters, True: saved.clusters_within_layers or ()}
        return RuntimePlanner(offers.__getitem__, under)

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
