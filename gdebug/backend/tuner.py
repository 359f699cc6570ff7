"""What a backend must answer for `tune`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from gdebug.graph.model import Graph

if TYPE_CHECKING:
    from gdebug.backend.capabilities import Inputs, Runner


@dataclass(frozen=True)
class Lowered:
    """A node that the precision takes out of float32, unless it is blocked."""

    name: str
    """In the exported graph."""
    op: str
    scope: tuple[str, ...]
    products: int
    """Its multiply-adds, for the session's inputs."""
    weight_bytes: int


@dataclass(frozen=True)
class Candidate:
    variant: int
    """An index into `Tuner.variants`."""
    kept: frozenset[str] = frozenset()
    """The exported nodes that stay in float32, beside `Tuner.pinned`."""


class Tuner(Protocol):
    """Trials of one precision. They need not come from the real quantizer, but are near it."""

    @property
    def variants(self) -> Sequence[Mapping[str, Any]]:
        """The settings to try, as `configure` takes them. The first are the user's own."""

    @property
    def pinned(self) -> frozenset[str]:
        """The exported nodes that the user has blocked."""

    @property
    def graph(self) -> Graph:
        """What the quantizer is given."""

    def lowered(self, variant: int) -> Sequence[Lowered]: ...

    def runners(self, candidate: Candidate) -> "Sequence[AbstractContextManager[Runner]]":
        """As it is deployed and, for float16, with each value rounded. Either can be the worse."""

    def nbytes(self, candidate: Candidate | None) -> int:
        """The size of its file. None is the model in float32."""

    def race(
        self, candidates: Sequence[Candidate | None], inputs: "Sequence[Inputs]"
    ) -> Sequence[Sequence[Sequence[float]]]:
        """Seconds by candidate, input and round. The candidates take turns in each round."""
