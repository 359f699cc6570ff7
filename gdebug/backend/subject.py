"""What an analysis works on: a backend under one config."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gdebug.backend.capabilities import Capabilities, Pipeline, require
from gdebug.backend.config import Config
from gdebug.backend.executor import Executor
from gdebug.backend.optimized import PassInfo, PrecisionLoss, StageInfo
from gdebug.backend.protocol import Backend, Exported
from gdebug.graph.model import Graph


@dataclass(frozen=True)
class Subject:
    backend: Backend
    config: Config

    @property
    def can(self) -> Capabilities:
        return self.backend.can

    @cached_property
    def exported(self) -> Exported:
        return self.backend.export(self.config)

    @cached_property
    def stages(self) -> Sequence[StageInfo]:
        return self.backend.stages(self.config)

    @property
    def passes(self) -> list[PassInfo]:
        return [info for stage in self.stages for info in stage.passes]

    @property
    def loses(self) -> PrecisionLoss:
        """The most that a stage which is on may lose."""
        losses = (stage.loses for stage in self.stages if stage.is_on(self.config.disabled))
        return max(losses, default=PrecisionLoss.NONE)

    def without(self, passes: Collection[str]) -> "Subject":
        config = replace(self.config, disabled=self.config.disabled.union(passes))
        return Subject(self.backend, config)

    def executor(self, graph: Graph) -> Executor:
        return require(self.can.step)(graph, self.exported.inputs)

    def outputs(self, optimize: bool = True, last: Collection[str] = ()) -> Mapping[str, Any]:
        """Of one whole run on the config's own inputs."""
        with require(self.can.run)(Pipeline(self.config, optimize, frozenset(last))) as run:
            return run(self.exported.inputs)
