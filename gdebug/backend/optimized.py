"""What an optimizer offers, and what it gives back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

from gdebug.graph.model import LIVE_ONLY, Graph, Provenance, Trait
from gdebug.graph.partitions import Partitions

PROVIDER = "provider"
"""The stage that hands the graph to a provider. It has no switch, but an analysis can name it
among the passes that are off, and then has the same pipeline on the CPU."""


@dataclass(frozen=True)
class PassInfo:
    name: str
    stage: str
    description: str
    default: bool = True
    inside: str | None = None
    """The pass that holds this rule. Such a rule reports nothing, and shows only by its effect."""
    required: bool = False
    """The runtime runs it even when it is switched off."""
    is_cleanup: bool = False
    """It keeps the model valid after other passes."""
    also_inside: tuple[str, ...] = ()
    """Later passes that apply this rule again."""
    is_native: bool = False
    """It is compiled into the runtime, which tells only whether it fired."""
    similar: str | None = None
    """A pass of another stage that looks for the same pattern, and does tell why it fails."""

    @property
    def holders(self) -> tuple[str, ...]:
        return (self.inside, *self.also_inside) if self.inside else ()


class PrecisionLoss(IntEnum):
    """How far a correct stage may move a model's values."""

    NONE = 0  # no further than the order of a sum does
    FLOAT = 1  # it computes in narrower float types
    ANY = 2  # it may quantize too


PRECISION = "precision"
"""The stage that quantizes a model, or converts it to float16."""
TRANSFORMERS = "transformers"
"""The stage of ONNX Runtime's transformer optimizer, which can drop an input that matters."""


@dataclass(frozen=True)
class StageInfo:
    name: str
    passes: tuple[PassInfo, ...] = ()
    loses: PrecisionLoss = PrecisionLoss.NONE
    replaces_model: bool = False
    """Its result is another model of the user's, and no rewrite of the first."""
    has_float16: bool = False
    """It brings float16 values in beside quantized ones. A loss of FLOAT says so already."""
    caveat: str = ""
    """A sentence that every verdict behind it carries."""

    def is_on(self, disabled: Collection[str]) -> bool:
        if self.name == PROVIDER:
            return PROVIDER not in disabled
        return not self.passes or any(p.required or p.name not in disabled for p in self.passes)


@dataclass(frozen=True)
class Effect:
    """The nodes that a pass removes and adds, counted by op."""

    removed: Mapping[str, int]
    added: Mapping[str, int]
    note: str = ""

    @property
    def nodes(self) -> int:
        """The change in the number of nodes."""
        return sum(self.added.values()) - sum(self.removed.values())

    def __str__(self) -> str:
        parts = [f"−{count} {op}" for op, count in self.removed.items()]
        parts += [f"+{count} {op}" for op, count in self.added.items()]
        return ", ".join(parts) or self.note


@dataclass(frozen=True)
class NearMiss:
    """A place where a pass's pattern almost matched."""

    node: str | None
    """The exported node that stopped it. None if the reason is about no node."""
    reason: str
    """Such as "wanted Softmax, found Where"."""
    matched: int = 0
    """The nodes around it that do fit the pattern."""
    is_close: bool = False
    """Much of the pattern is there. Otherwise this is only the nearest that there is."""
    others: tuple[str, ...] = ()
    """More nodes that stopped it for the same reason, as in the other layers."""

    def __str__(self) -> str:
        return f"{self.node}: {self.reason}" if self.node else self.reason


@dataclass(frozen=True)
class Optimized:
    """An optimized graph, with what the optimizer itself told of its work."""

    graph: Graph
    provenance: Provenance = field(metadata=LIVE_ONLY)
    fingerprint: str | None
    """Equal for two results only if they are the same model. None is equal to nothing."""
    fired: tuple[str, ...] = ()
    """The passes that reported a change, in the order in which they ran."""
    effects: Mapping[str, Effect] = field(default_factory=dict)
    """Of the passes that could be watched at work. The others' are found by switching them off."""
    makers: Mapping[str, str] = field(default_factory=dict)
    """optimized node → pass, where that was seen"""
    removers: Mapping[str, str] = field(default_factory=dict)
    """exported node → pass, where that was seen"""
    rewritten: frozenset[str] = frozenset()
    """The nodes that passes made or changed unwatched."""
    pairs: Mapping[str, str] | None = None
    """right node → left node, where names do not tell which are the same"""
    rules: tuple[str, ...] | None = None
    """The hidden rules that fired, where that is known already."""
    earlier: Mapping[str, Graph] = field(default_factory=dict)
    """The results of the stages before the last, by stage."""
    near_misses: Mapping[str, tuple[NearMiss, ...]] = field(default_factory=dict)
    """For each pass whose matching could be watched, even if it had none."""
    partitions: Partitions | None = None
    """Where they are known without asking."""

    @property
    def handed(self) -> Graph:
        """`graph`, before a provider's partitions became single nodes."""
        is_folded = self.earlier and any(Trait.DELEGATED in n.traits for n in self.graph.nodes)
        return list(self.earlier.values())[-1] if is_folded else self.graph


MAKER = "Recompute"
"""What a repeated node's `created_by` says."""


def with_repeats(unplanned: Optimized, graph: Graph) -> Optimized:
    """The same result for `graph`, which is its graph under a plan."""
    repeats = {node.name: MAKER for node in graph.nodes if node.phase == "recompute"}
    return replace(unplanned, graph=graph, makers={**unplanned.makers, **repeats})
