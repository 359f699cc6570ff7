"""The engine's config at one moment. A job takes one, and reads nothing else."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from gdebug.backend.capabilities import Capabilities, require
from gdebug.backend.config import Config
from gdebug.backend.executor import KERNEL_STATE
from gdebug.backend.optimized import PassInfo
from gdebug.backend.planner import Plan, Planner
from gdebug.backend.protocol import Backend, Exported
from gdebug.backend.subject import Subject
from gdebug.cache import Cache
from gdebug.engine.optimizer import Optimization, Optimizer
from gdebug.engine.results import Results
from gdebug.errors import UsageError, suggestion
from gdebug.graph.model import Graph
from gdebug.progress import holding
from gdebug.recompute.step import PlannedStep


@dataclass(frozen=True)
class OpenBackend:
    """A backend, with what the engine caches of it."""

    backend: Backend
    optimizer: Optimizer
    planners: Cache[Graph, Planner] = field(default_factory=lambda: Cache(4))


@dataclass(frozen=True, eq=False)
class Snapshot:
    opened: OpenBackend
    base: Config
    """As it was configured. It lacks the switches, since listing passes waits for the runtime."""
    switches: Mapping[str, bool]
    """Those that the user set, on any target."""
    generation: int
    """Goes up with each change."""
    results: Results

    @property
    def backend(self) -> Backend:
        return self.opened.backend

    @property
    def can(self) -> Capabilities:
        return self.backend.can

    @cached_property
    def _resolved(self) -> Config:
        return self.backend.resolve(self.base)

    @property
    def context(self) -> Hashable:
        return self._resolved.context

    @property
    def exported(self) -> Exported:
        return self.backend.export(self._resolved)

    @property
    def passes(self) -> list[PassInfo]:
        return Subject(self.backend, self.base).passes

    @cached_property
    def disabled(self) -> frozenset[str]:
        return frozenset(p.name for p in self.passes if not self.switches.get(p.name, p.default))

    @cached_property
    def config(self) -> Config:
        return replace(self._resolved, disabled=self.disabled)

    @property
    def subject(self) -> Subject:
        return Subject(self.backend, self.config)

    def under(self, disabled: frozenset[str], plan: Plan | None = None) -> "Snapshot":
        """The same moment, with other passes off or with another plan."""
        plan = self.base.recompute if plan is None else plan
        switches = {info.name: info.name not in disabled for info in self.passes}
        return replace(self, base=replace(self.base, recompute=plan), switches=switches)

    def optimize(self) -> Optimization:
        """On speculation: unlike `optimized`, this does not count as looking at it."""
        return self.opened.optimizer.get(self.config)

    @property
    def optimized(self) -> Optimization:
        self.results.visit(self.config)
        return self.optimize()

    @property
    def graphs(self) -> dict[str, Graph]:
        """The last stage's graph is there twice: under its own name, and as "optimized"."""
        now = self.optimized
        *earlier, last = now.graphs.items()
        return dict([*earlier, *([(now.last_stage, last[1])] if now.last_stage else []), last])

    def graph_name(self, name: str) -> str:
        """The one name of a graph, or an error that lists them."""
        if name in ("exported", "optimized"):
            return name
        known = self.graphs
        if not isinstance(name, str) or name not in known:
            listed = ", ".join(f'"{graph}"' for graph in known)
            is_stage = any(stage.name == name for stage in self.subject.stages)
            hint = " That stage is off." if is_stage else suggestion(name, known)
            raise UsageError(f"graph= is one of {listed}, not {name!r}.{hint}")
        return name if name in self.optimized.graphs else "optimized"

    def graph(self, name: str) -> Graph:
        if name == "exported":
            return self.exported.graph
        name = self.graph_name(name)
        return self.optimized.graphs[name]

    @property
    def step(self) -> PlannedStep:
        can = require(self.can.recompute)
        config, optimizer = self.config, self.opened.optimizer

        def under(plan: Plan) -> Graph:
            return optimizer.get(replace(config, recompute=plan)).result.graph

        planner = self.opened.planners.get(under(Plan()), lambda: can.planner(config, under))
        return PlannedStep(config, can, planner, under, self._step_at)

    def _step_at(self, axis: str, size: int) -> PlannedStep:
        dims = tuple(sorted({**dict(self.base.dims), axis: size}.items()))
        with holding(KERNEL_STATE):
            return replace(self, base=replace(self.base, dims=dims)).step
