"""What a model gave in its own framework, which every verdict is held to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gdebug.backend.capabilities import Unavailable
from gdebug.graph.model import Source, Trait

_WRITTEN = " (written)"
NO_TENSOR = (
    "The model returns no tensor, by itself or in a tuple, list or dict. One inside another object "
    "is dropped, unless its class is registered with torch.export."
)


def written(name: str) -> str:
    """The key, beside a run's outputs, of what the run left in a buffer or an input."""
    return name + _WRITTEN


def is_written(key: str) -> bool:
    return key.endswith(_WRITTEN)


def written_to(key: str) -> str:
    return key.removesuffix(_WRITTEN)


@dataclass(frozen=True)
class ModuleOutput:
    """Some elements of what one call of a module returned in eager mode."""

    scope: str
    shape: tuple[int, ...]
    stride: int
    sample: Any


@dataclass(frozen=True)
class CallResult:
    """One tensor that a torch function returned in eager mode."""

    name: str
    scope: str
    lines: frozenset[tuple[str, int]]
    """The file and line of each frame around the call."""
    kind: tuple[str, tuple[int, ...]]
    """dtype and shape"""
    sketch: Any
    source: Source | None
    """The innermost line outside the framework."""
    reads: tuple[int, ...]
    """The places, among all results, of its arguments."""
    alters: bool
    """It has the shape of its first argument, and other numbers."""
    writes: bool
    """It alters that argument in place."""
    is_returned: bool = False
    only_decides: bool = False
    """Nothing but a branch depends on it, so an export has no value for it."""


@dataclass(frozen=True)
class EagerRecord:
    """What the model gave in its own framework, before any export."""

    outputs: Mapping[str, Any]
    modules: Sequence[ModuleOutput]
    gradients: Mapping[str, Any] = field(default_factory=dict)
    """By parameter, where the exported graph is only the forward pass."""
    tf32: Trait = Trait.NONE
    """The ops that ran in TF32."""
    keys: tuple[str, ...] = field(default=(), kw_only=True)
    """If the model returned a mapping: the key of each output, or '' for one in a nested value."""
    writes: Mapping[str, Any] = field(default_factory=dict)
    """By their `written` keys: the buffers and inputs that the call wrote to."""
    skipped: Sequence[str] = ()
    """A sentence for each thing that the call did and the graph cannot be held to."""
    lost: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """What it left in the inputs that the graph does not write to."""
    drops_writes: bool = field(default=False, kw_only=True)
    """It wrote to a buffer or an input that the graph does not write to."""
    calls: Callable[[], Sequence[CallResult]] = tuple
    """It runs the model once more, so it is only for an export that differs."""
    form: Mapping[str, str] | None = None
    """Where Python itself is compiled: the path of each part of the result, and what is there."""

    def named(self, names: Sequence[str]) -> "EagerRecord | Unavailable":
        """With its outputs under the names that a graph gives them, in the same order."""
        if len(names) != len(self.outputs):
            return Unavailable(
                f"PyTorch gives {len(self.outputs)} tensors, but the graph {len(names)}."
            )
        return replace(self, outputs=dict(zip(names, self.outputs.values(), strict=True)))
