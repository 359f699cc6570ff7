"""What each pass did.

Passes repeat and feed each other, so no prefix of them can be replayed. A pass that cannot be
watched at work is judged by the graph that comes out when it alone is off.
"""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from gdebug.backend.config import Config
from gdebug.backend.optimized import PROVIDER, Effect, Optimized, PassInfo
from gdebug.errors import CrashError, KilledError, OptimizerError
from gdebug.graph.model import Node
from gdebug.verdicts.trials import repeated


@dataclass(frozen=True)
class _Finding:
    """What is different with one pass off."""

    effect: Effect
    makes: frozenset[str] = frozenset()
    alters: frozenset[str] = frozenset()
    removes: frozenset[str] = frozenset()


def _kinds(node: Node) -> list[Hashable]:
    return [(node.op, node.domain, origin) for origin in node.origins or (node.name,)]


def _identity(node: Node) -> Hashable:
    return node.signature, len(node.inputs), node.origins or node.name


class Attribution:
    """Each answer is worked out on first use, from as few other settings as it needs."""

    def __init__(
        self,
        config: Config,
        result: Optimized,
        passes: Sequence[PassInfo],
        optimize: Callable[[Config], Optimized],
    ) -> None:
        self._config, self._result, self._optimize = config, result, optimize
        self._passes = {info.name: info for info in passes}
        self._rules = None if result.rules is None else list(result.rules)
        self._findings: dict[str, _Finding] = {}

    def _without(self, names: Iterable[str]) -> Optimized | None:
        disabled, options = (
            self._config.disabled.union(names, [PROVIDER] if self._result.partitions else []),
            self._config.options.for_attribution(),
        )
        config = replace(self._config, disabled=disabled, options=options)
        try:
            return repeated(lambda: self._optimize(config))
        except KilledError:
            raise
        except (OptimizerError, CrashError):
            return None

    def _matter(self, names: list[str]) -> list[str]:
        """Those of `names` whose absence shows, by testing them in halves."""
        other = self._without(names) if names else self._result
        fingerprint = other and other.fingerprint
        if other is self._result or (fingerprint and fingerprint == self._result.fingerprint):
            return []
        half = len(names) // 2
        return self._matter(names[:half]) + self._matter(names[half:]) if half else names

    def _holder(self, info: PassInfo) -> str | None:
        """The first pass that holds a rule and fired."""
        return next((name for name in info.holders if name in self._result.fired), None)

    def _fired_rules(self) -> list[str]:
        if self._rules is None:
            hidden = [
                name
                for name, info in self._passes.items()
                if self._holder(info) and name not in self._config.disabled
            ]
            self._rules = self._matter(hidden)
        return self._rules

    def fired(self, name: str) -> bool:
        if self._holder(self._passes[name]):
            return name in self._fired_rules()
        return name in self._result.fired

    def all_fired(self) -> list[str]:
        """In the order in which they ran; a rule follows the pass that holds it."""
        return [
            name
            for outer in self._result.fired
            for name in (
                outer,
                *(r for r in self._fired_rules() if self._holder(self._passes[r]) == outer),
            )
            if name in self._passes
        ]

    def effect(self, name: str) -> Effect | None:
        if not self.fired(name):
            return None
        return self._result.effects.get(name) or self._finding(name).effect

    def _unwatched(self) -> list[str]:
        return [name for name in self.all_fired() if name not in self._result.effects]

    def _finding(self, name: str) -> _Finding:
        if name not in self._findings:
            self._findings[name] = self._find(name)
        return self._findings[name]

    def _find(self, name: str) -> _Finding:
        graph, makers = self._result.handed, self._result.makers
        if self._passes[name].required:
            made = (node.op for node in graph.walk() if makers.get(node.name) == name)
            return _Finding(Effect({}, Counter(made), "cannot be switched off to be measured"))
        other = self._without([name])
        if other is None:
            return _Finding(Effect({}, {}, "the optimizer fails without it"))
        now = Counter(node.op for node in graph.walk())
        then = Counter(node.op for node in other.graph.walk())
        stand_ins = [new for new in other.fired if new not in self._result.fired]
        note = "changes constants, attributes or wiring, but no op"
        if now == then and stand_ins:
            note = f"without it, {' and '.join(stand_ins)} would do the same"
            other = self._without([name, *stand_ins]) or other
        kinds = {kind for node in other.graph.walk() for kind in _kinds(node)}
        identities = {_identity(node) for node in other.graph.walk()}
        rewritten = [graph.by_name[node] for node in self._result.rewritten]
        return _Finding(
            Effect(dict(then - now), dict(now - then), note),
            frozenset(node.name for node in rewritten if kinds.isdisjoint(_kinds(node))),
            frozenset(node.name for node in rewritten if _identity(node) not in identities),
            frozenset(other.graph.by_name.keys() - graph.by_name.keys()),
        )

    def _latest(self, node: str, *views: Callable[[_Finding], Collection[str]]) -> str | None:
        """An earlier pass may only have made room for a later one, so the latest is named."""
        for view in views:
            for name in reversed(self._unwatched()):
                if node in view(self._finding(name)):
                    return self._last_sibling(name, node, view)
        return None

    def _last_sibling(
        self, name: str, node: str, view: Callable[[_Finding], Collection[str]]
    ) -> str:
        """The rules of one pass run in no order. Less depends on the one that came later."""
        holder = self._holder(self._passes[name])
        for other in self._fired_rules() if holder else ():
            if self._holder(self._passes[other]) == holder:
                theirs = view(self._finding(other))
                if node in theirs and {*theirs} < {*view(self._finding(name))}:
                    name = other
        return name

    def maker(self, node: str) -> str | None:
        """The pass that made an optimized node. None if none did, or if no single pass shows it."""
        seen = self._result.makers.get(node)
        if node not in self._result.rewritten:
            return seen
        # A runtime also writes a fused node's default attributes out, which no pass of it does.
        return self._latest(node, lambda found: found.makes, lambda found: found.alters) or seen

    def remover(self, node: str) -> str | None:
        """The pass that removed an exported node."""
        return self._result.removers.get(node) or self._latest(node, lambda found: found.removes)
