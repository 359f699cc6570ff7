"""The optimized graphs of one backend, made on demand and cached by config."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from gdebug.backend.config import NO_INPUTS, Config
from gdebug.backend.optimized import Optimized
from gdebug.backend.protocol import Backend
from gdebug.backend.subject import Subject
from gdebug.cache import Cache
from gdebug.engine.attribution import Attribution
from gdebug.errors import Cancelled, GdebugError
from gdebug.graph.diff import Diff, diff
from gdebug.graph.model import Graph
from gdebug.graph.rewrites import Patterns, Replacement, Rewrite, find_patterns, summarize

_MOST_NODES = 100_000
_LEAST_WEIGHT = 2_000  # so at most 50 graphs, however small


@dataclass(eq=False)
class Optimization:
    """All that the optimizer made of one config."""

    exported: Graph
    result: Optimized
    attribution: Attribution
    last_stage: str | None

    @cached_property
    def diff(self) -> Diff:
        found = diff(self.exported, self.result.graph, self.result.pairs)
        return replace(found, _explain=self._explain)

    @cached_property
    def _patterns(self) -> Patterns:
        return find_patterns(self.exported, self.result.graph, self.diff.left, self.diff.right)

    def rewrites(
        self, maker: Callable[[str], str | None], remover: Callable[[str], str | None]
    ) -> list[Rewrite]:
        """The summary of the diff, with as much as is known of the passes behind each node."""
        order = {name: at for at, name in enumerate(self.result.fired)}

        def passes_of(each: Replacement) -> tuple[str, ...]:
            removed = (name for name in each.before if self.diff.left[name] == "removed")
            names = dict.fromkeys(filter(None, (*map(remover, removed), *map(maker, each.after))))
            return tuple(sorted(names, key=lambda name: (order.get(name, -1), name)))

        return summarize(self._patterns, passes_of)

    def _explain(self) -> tuple[list[Rewrite], str]:
        try:
            return self.rewrites(self.attribution.maker, self.attribution.remover), ""
        except Cancelled:
            raise
        except GdebugError as error:  # the session is closed, or its file holds only so much
            return self.rewrites(self.result.makers.get, self.result.removers.get), str(error)

    @property
    def graphs(self) -> Mapping[str, Graph]:
        """In pipeline order, each once: the last stage's is "optimized"."""
        return {"exported": self.exported, **self.result.earlier, "optimized": self.result.graph}

    def diff_between(self, left: str, right: str) -> Diff:
        if (left, right) == ("exported", "optimized"):
            return self.diff
        pairs = self.result.pairs if "exported" in (left, right) else None
        if pairs and right == "exported":
            pairs = {old: new for new, old in pairs.items()}
        return diff(self.graphs[left], self.graphs[right], pairs)


class Optimizer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._cache: Cache[Hashable, Optimization] = Cache(
            _MOST_NODES, lambda entry: max(len(entry.result.graph.nodes), _LEAST_WEIGHT)
        )

    def _key(self, config: Config) -> Hashable:
        """The inputs count only through the exported graph."""
        return self._backend.export(config).graph, replace(config, inputs=NO_INPUTS, dims=())

    def get(self, config: Config, on_behalf_of: Config | None = None) -> Optimization:
        """The setting that asks for another stays in the cache, with what it has found out."""

        def make() -> Optimization:
            subject, result = Subject(self._backend, config), self._backend.optimize(config)
            attribution = Attribution(
                config, result, subject.passes, lambda other: self.get(other, config).result
            )
            result.provenance.maker_of = attribution.maker
            on = [stage.name for stage in subject.stages if stage.is_on(config.disabled)]
            return Optimization(subject.exported.graph, result, attribution, on[-1] if on else None)

        return self._cache.get(self._key(config), make, on_behalf_of and self._key(on_behalf_of))

    def peek(self, config: Config) -> Optimization | None:
        """The graph for this config, if it has been made."""
        return self._cache.peek(self._key(config))

    def clear(self) -> None:
        self._cache.clear()
