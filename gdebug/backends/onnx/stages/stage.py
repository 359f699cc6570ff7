"""What a stage is, and the fold over a list of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from gdebug.backend.capabilities import Inputs, Pipeline
from gdebug.backend.config import Config
from gdebug.backend.optimized import PROVIDER, NearMiss, Optimized, StageInfo
from gdebug.backend.protocol import Exported
from gdebug.backends.onnx.program import OnnxProgram
from gdebug.graph.lineage import main_origin
from gdebug.graph.model import Graph, Provenance


@dataclass
class Script:
    """Code that does the stages' work without gdebug."""

    config: Config
    lines: list[str] = field(default_factory=list)
    model: str = '"model.onnx"'
    """An expression for the model so far, as `InferenceSession` takes it."""


class Stage(Protocol):
    def info(self, config: Config) -> StageInfo | None:
        """None where it has no part in this config."""

    def apply(self, program: OnnxProgram, config: Config) -> OnnxProgram:
        """Only what a run needs. Blame calls this for many settings whose graphs no one reads."""

    def describe(self, before: Graph, config: Config, inputs: Inputs) -> Optimized:
        """The graph of `apply`, with its lineage through `before`, and what the passes did."""

    def avoid(self, guilty: Collection[str], script: Script) -> None:
        """Add the code that runs this stage without those of its passes."""


def _running(stages: Sequence[Stage], config: Config) -> list[tuple[Stage, StageInfo]]:
    infos = ((stage, stage.info(config)) for stage in stages)
    return [(stage, info) for stage, info in infos if info and info.is_on(config.disabled)]


def fold_programs(stages: Sequence[Stage], program: OnnxProgram, asked: Pipeline) -> OnnxProgram:
    first = replace(asked.config, disabled=asked.config.disabled | asked.last)
    if asked.stages is not None:
        for stage in stages:
            if (own := stage.info(asked.config)) and own.name in asked.stages:
                program = stage.apply(program, asked.config)
        return program
    for stage, info in _running(stages, asked.config) if asked.optimize else ():
        if info.is_on(first.disabled):
            program = stage.apply(program, first)
        if held := [p for p in info.passes if p.name in asked.last]:
            staying = {name for p in held for name in p.holders} | asked.last
            others = frozenset(p.name for p in info.passes if not p.is_cleanup) - staying
            program = stage.apply(program, replace(asked.config, disabled=others))
    return program


def _in_exported(miss: NearMiss, before: Graph, exported: Graph) -> NearMiss:
    def origin(name: str | None) -> str | None:
        node = before.by_name.get(name or "")
        origins = [exported.by_name[name] for name in node.origins] if node else []
        return main_origin(node, origins).name if node and origins else None

    nodes = list(dict.fromkeys(filter(None, map(origin, (miss.node, *miss.others)))))
    return replace(miss, node=nodes[0] if nodes else None, others=tuple(nodes[1:]))


def _behind(handed: Optimized, new: Optimized) -> Optimized:
    """A provider hides what the passes did, so that is still told of the graph before it."""
    return replace(
        new,
        fingerprint=handed.fingerprint,
        rewritten=handed.rewritten,
        makers={**handed.makers, **new.makers},
        effects={name: effect for name, effect in new.effects.items() if name not in handed.fired},
    )


def fold_graphs(stages: Sequence[Stage], exported: Exported, config: Config) -> Optimized:
    whole, name = Optimized(replace(exported.graph), Provenance(), "exported"), None
    for stage, info in _running(stages, config):
        before = whole.graph if name else exported.graph
        new = stage.describe(before, config, exported.inputs)
        misses = {
            by: tuple(_in_exported(miss, before, exported.graph) for miss in found)
            for by, found in new.near_misses.items()
        }
        new = _behind(whole, new) if info.name == PROVIDER else new
        was, now = before.by_name, new.graph.by_name
        kept = (n for n in whole.makers if n in was and n in now and was[n].op == now[n].op)
        whole = replace(
            new,
            fired=tuple(dict.fromkeys(whole.fired + new.fired)),
            effects={**whole.effects, **new.effects},
            makers={**{node: whole.makers[node] for node in kept}, **new.makers},
            removers={**whole.removers, **new.removers},
            near_misses={**whole.near_misses, **misses},
            pairs=new.pairs if whole.pairs is None else whole.pairs,
            earlier={**whole.earlier, name: whole.graph} if name else {},
        )
        name = info.name
    return whole
