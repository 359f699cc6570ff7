"""A loss for a model that has none, so that its training step can be planned."""

from typing import Any

from gdebug.errors import UsageError

STAND_IN_NOTICE = (
    "The loss is a stand-in, the mean of the outputs. What your own loss keeps is not counted, "
    "and a loss over large logits can be the peak."
)


def stand_in_loss(output: Any) -> Any:
    """For `loss=`: the sum of the outputs' means, which reaches every weight that they do."""
    from gdebug.backends.pytorch.outputs import tensors_of

    means = [tensor.mean() for tensor in tensors_of(output) if tensor.is_floating_point()]
    if not means:
        raise UsageError("The model returns no float tensor, so nothing can stand in for a loss.")
    return sum(means[1:], means[0])
