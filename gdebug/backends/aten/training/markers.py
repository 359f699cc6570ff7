"""Nodes that compute nothing. They divide a step into its parts, and check its assumptions."""

from typing import Any

from torch import fx


@fx.node.has_side_effect
def model_outputs(*outputs: Any) -> None:
    """The model returns or keeps these. What follows is the loss, which the loop computes."""


@fx.node.has_side_effect
def loss(value: Any) -> Any:
    """The forward pass ends here."""
    return value


def gradient(value: Any) -> Any:
    """What the backward pass gives for one parameter."""
    return value


@fx.node.has_side_effect
def expect(value: Any, seen: Any) -> None:
    """The recorded ops follow from a number or a size that Python read from a tensor."""
    now = list(value.shape) if isinstance(seen, list | tuple) else value
    if now != (list(seen) if isinstance(seen, tuple) else seen):
        raise ValueError(
            f"the model's code depends on data here: it saw {seen} when the step was recorded, "
            f"and sees {now} now"
        )
