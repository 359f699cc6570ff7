"""One setting of a model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gdebug.backend.options import Options
from gdebug.backend.planner import Loop

OwnOptions = TypeVar("OwnOptions", bound=Options)
Mode = tuple[str, bool]
"""A target, and whether it trains. Each has one backend."""


@dataclass(frozen=True, eq=False)
class GivenInputs:
    """The inputs as the user gave them. Each giving is another, whatever it holds."""

    data: Any = None
    """None leaves them to the backend: the model's own example, or synthetic ones."""
    caveat: str = ""
    """A sentence, if a call on `data` may differ from one on what the user gave."""


NO_INPUTS = GivenInputs()


def device_name(given: str) -> str:
    """Also for an execution provider's full name."""
    name = given.strip().lower().replace("executionprovider", "").removesuffix(":0")
    return "dml" if name == "directml" else name


@dataclass(frozen=True)
class Config:
    """Frozen, because it is the key of every cache and result."""

    target: str = "onnx"
    train: bool = False
    device: str = "cpu"
    dims: tuple[tuple[str, int], ...] = ()
    inputs: GivenInputs = NO_INPUTS
    options: Options = field(default_factory=Options)
    disabled: frozenset[str] = frozenset()
    """The passes that are off."""
    recompute: frozenset[str] = frozenset()
    """What a training step computes again instead of keeping, in its planner's own names."""
    recompute_level: int = field(default=0, compare=False)
    """The last one that was asked for. Two levels can come to the same plan."""
    loop: Loop = field(default=Loop(), compare=False)
    """The last one that a plan was fitted for, or that the page chose."""
    context: Hashable = None
    """What `Backend.resolve` read from the caller's state, such as which weights are frozen.

    It is None in a config that the user has just changed.
    """

    @property
    def mode(self) -> Mode:
        return self.target, self.train

    def options_as(self, kind: type[OwnOptions]) -> OwnOptions:
        assert isinstance(self.options, kind)
        return self.options
