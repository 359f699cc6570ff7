"""The optimized graphs of one model, made on demand and cached by specialization."""

from dataclasses import dataclass
from functools import cached_property

from gdebug.backend.optimized import Optimized
from gdebug.backend.protocol import Backend, Spec
from gdebug.cache import Cache
from gdebug.engine.attribution import Attribution
from gdebug.graph.diff import Diff, diff
from gdebug.graph.model import Graph

_MOST_NODES = 100_000
_LEAST_WEIGHT = 2_000  # so at most 50 graphs, however small


@dataclass(eq=False)
class Specialization:
    exported: Graph
    result: Optimized
    attribution: Attribution

    @cached_property
    def diff(self) -> Diff:
        return diff(self.exported, self.result.graph, self.result.pairs)


class Optimizer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cache: Cache[tuple[Graph, Spec], Specialization] = Cache(
            _MOST_NODES, lambda entry: max(len(entry.result.graph.nodes), _LEAST_WEIGHT)
        )

    def get(self, spec: Spec) -> Specialization:
        exported = self._backend.export(spec)

        def make() -> Specialization:
            result = self._backend.optimize(spec)
            attribution = Attribution(
                spec, result, self._backend.passes(), lambda other: self.get(other).result
            )
            result.provenance.maker_of = attribution.maker
            return Specialization(exported, result, attribution)

        return self._cache.get((exported, spec), make)

    def peek(self, spec: Spec) -> Specialization | None:
        """The graph for this setting, if it has been made."""
        return self._cache.peek((self._backend.export(spec), spec))

    def clear(self) -> None:
        self._cache.clear()
        self._backend.clear_cache()
