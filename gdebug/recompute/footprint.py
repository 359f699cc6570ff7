"""All that a device holds while it trains."""

from dataclasses import dataclass

from gdebug.errors import UsageError
from gdebug.graph.model import Graph
from gdebug.tables import format_bytes

STATES = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}
"""optimizer → the tensors that it keeps for each trained parameter"""


@dataclass(frozen=True)
class Footprint:
    optimizer: str
    weight_bytes: int
    input_bytes: int
    gradient_bytes: int
    """They appear during the backward pass, so the peak has those that exist by then."""
    optimizer_bytes: int
    peak_bytes: int
    total_bytes: int

    def __str__(self) -> str:
        return (
            f"In all {format_bytes(self.total_bytes)}: weights {format_bytes(self.weight_bytes)}, "
            f"{self.optimizer} state {format_bytes(self.optimizer_bytes)}, inputs "
            f"{format_bytes(self.input_bytes)}, and the peak. Gradients come to "
            f"{format_bytes(self.gradient_bytes)}, within the peak."
        )


def footprint(graph: Graph, peak_bytes: int, optimizer: str) -> Footprint:
    if str(optimizer).lower() not in STATES:
        raise UsageError(f"optimizer is one of {', '.join(STATES)}, not {optimizer!r}.")
    training, optimizer = graph.training, optimizer.lower()
    assert training is not None
    gradients = sum(graph.values[name].nbytes or 0 for name in training.gradients.values())
    inputs = sum(graph.values[name].nbytes or 0 for name in graph.inputs)
    state = STATES[optimizer] * gradients
    total = training.weight_bytes + inputs + state + peak_bytes
    return Footprint(optimizer, training.weight_bytes, inputs, gradients, state, peak_bytes, total)
