"""What the stages share whose tool is Python, and can so be watched at work."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from gdebug.backend.capabilities import Inputs
from gdebug.backend.config import Config
from gdebug.backend.optimized import Effect, NearMiss, Optimized, PassInfo
from gdebug.backends.onnx.inputs.feeds import Feeds
from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.program import OnnxProgram, describe, types_of
from gdebug.cache import Cache, Caches
from gdebug.graph.lineage import Evidence, link
from gdebug.graph.model import Graph, Provenance

_MOST_REASONS, _MOST_ALIKE = 3, 48
_NEARLY_AS_FAR = 0.6
_NAMES = re.compile(r'"[^"]*"|unk__\d+')
"""What differs in one reason from layer to layer."""


@dataclass(frozen=True, eq=False)
class Rewritten:
    """A model after a stage's passes. The maps are by node name."""

    file: ModelFile
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    makers: Mapping[str, str] = field(default_factory=dict)
    removers: Mapping[str, str] = field(default_factory=dict)
    effects: Mapping[str, Effect] = field(default_factory=dict)
    """Of the passes that fired, in the order in which they first did."""
    near_misses: Mapping[str, tuple[NearMiss, ...]] = field(default_factory=dict)
    """By pass. Their nodes are of the model that the stage was given."""
    keeps_names: bool = False
    """A value's name stands for the same type as before."""


def nearest(attempts: Iterable[tuple[float, NearMiss]], has_fired: bool) -> tuple[NearMiss, ...]:
    """The few that got furthest, one for each reason. Each comes with how far it got."""
    ranked = sorted(attempts, key=lambda pair: (not pair[1].is_close, -pair[0]))
    groups: dict[str, list[NearMiss]] = {}
    for progress, miss in ranked:
        is_rival = progress >= min(ranked[0][0], _NEARLY_AS_FAR * ranked[0][0])
        if is_rival and (miss.is_close or not (has_fired or ranked[0][1].is_close)):
            groups.setdefault(_NAMES.sub("", miss.reason), []).append(miss)
    found = []
    for first, *rest in list(groups.values())[:_MOST_REASONS]:
        others = dict.fromkeys(miss.node for miss in rest if miss.node and miss.node != first.node)
        found.append(replace(first, others=tuple(others)[:_MOST_ALIKE]))
    return tuple(found)


class RewritingStage(ABC):
    def __init__(self, caches: Caches) -> None:
        self._models: Cache[Hashable, Rewritten] = caches.new(8)
        self._graphs: Cache[Hashable, Optimized] = caches.new(4)

    @property
    @abstractmethod
    def passes(self) -> tuple[PassInfo, ...]: ...

    @abstractmethod
    def _run(self, file: ModelFile, config: Config) -> Rewritten: ...

    def _settings(self, config: Config) -> Hashable:
        """All of the config that the result depends on."""
        return self._disabled(config)

    def _disabled(self, config: Config) -> tuple[str, ...]:
        return tuple(info.name for info in self.passes if info.name in config.disabled)

    def off(self, config: Config) -> tuple[str, ...] | None:
        """Its passes that are off; None if all are."""
        off = self._disabled(config)
        return off if len(off) < len(self.passes) else None

    def _rewritten(self, file: ModelFile, config: Config) -> Rewritten:
        return self._models.get((file, self._settings(config)), lambda: self._run(file, config))

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        file = self._rewritten(program.file, config).file
        return program.followed_by(file, partial(_renamed, program.file, file))

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        done = self._rewritten(before.program.file, config)

        def make() -> Optimized:
            provenance = Provenance(done.makers.get)
            hints = types_of(before) if done.keeps_names else None
            device = before.program.settings.device
            graph = describe(
                done.file.model, before.dims, before.name, hints, device, before.inputs
            )
            graph = link(before, graph, Evidence(origins=done.origins), provenance)
            return Optimized(
                replace(graph, program=self.apply(before.program, config)),
                Provenance(),  # this graph's makers are all known, whatever follows it
                protos.fingerprint(done.file.model),
                tuple(done.effects),
                done.effects,
                done.makers,
                done.removers,
                near_misses=done.near_misses,
            )

        return self._graphs.get((before, done), make)


def _renamed(old: ModelFile, new: ModelFile, inputs: Feeds) -> Feeds:
    """onnxscript renames an input that is also an output, and a stage may drop an unused one."""
    was, now = ([value.name for value in file.model.graph.input] for file in (old, new))
    gone, added = [n for n in was if n not in now], [n for n in now if n not in was]
    names = {name: name for name in now} | dict(zip(gone, added, strict=False))
    return {names[name]: data for name, data in inputs.items() if name in names}
