"""What every backend has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gdebug.backend.capabilities import Capabilities, Inputs, Unavailable
from gdebug.backend.config import Config
from gdebug.backend.optimized import Optimized, StageInfo
from gdebug.backend.reference import EagerRecord
from gdebug.graph.model import Graph, Trait

Reference = Callable[[], EagerRecord | Unavailable | None]
"""The model's result in its own framework, or why it cannot be had. None if there is no such."""


@dataclass(frozen=True)
class BackendInfo:
    title: str
    versions: Callable[[], Mapping[str, str]] = dict
    choices: Callable[[], Mapping[str, Sequence[str]]] = dict
    """The values that the device and the options can take in this installation."""
    runs_in_kernel: bool = False
    """Its work shares global state, such as random generators, with the user's code."""
    optimizes_by_running: bool = False
    """Each optimized graph takes a run of the model, so none is made on speculation."""


@dataclass(frozen=True, eq=False)
class Exported:
    graph: Graph
    """The same object for all inputs that need no other."""
    inputs: Inputs
    digest: Callable[[], str]
    """A hash of the model's ops and weights."""
    notices: Sequence[str] = ()
    """What the user should know about this setting, such as a stage that is missing."""
    reference: Reference = lambda: None
    tf32: Callable[[], Trait] = lambda: Trait.NONE
    """The ops whose float32 factors the device rounds to TF32."""
    outside: str = ""
    """A sentence, if the inputs' sizes are outside the export's constraints."""
    digest_of: Callable[[Graph], str | None] = lambda _graph: None
    """The hash of another recording's ops, with this model's weights of the same names."""
    constants_digest: Callable[[], str | None] = lambda: None
    """A hash of the tensors that the model makes as it runs, which may follow the inputs."""
    check_weights: Callable[[], object] = lambda: None
    """Raises if they are missing. Such a model can be drawn, and has another `digest`."""
    is_outdated: Callable[[], bool] = lambda: False
    """Whether it holds a copy of weights that have been written to since. This must be quick."""


class Backend(Protocol):
    """One model in one framework."""

    @property
    def info(self) -> BackendInfo: ...

    @property
    def can(self) -> Capabilities: ...

    def resolve(self, config: Config) -> Config:
        """`config` normalized and with its `context`, or an error that says why it cannot be had.

        It is called for every snapshot, so it must be quick for a config that it has returned.
        """

    def stages(self, config: Config) -> Sequence[StageInfo]:
        """In the order in which they run. They do not depend on `config.disabled`."""

    def export(self, config: Config) -> Exported:
        """The backend caches this."""

    def optimize(self, config: Config) -> Optimized:
        """The engine caches this."""

    def close(self) -> None: ...
