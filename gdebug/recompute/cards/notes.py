"""What a footprint says beside its figures: what it assumes, and what would lower it."""

from collections.abc import Iterator, Mapping

from gdebug.backend.planner import OptimizerStep
from gdebug.graph.model import Graph, Node
from gdebug.recompute.cards.footprint import Footprint
from gdebug.tables import format_bytes

_WORTH_SAYING = 0.02  # of the total
_ON_A_CARD = (
    "This is a prediction for a CUDA card, made without one. It assumes Ampere or later: flash "
    "attention in 16 bits without a mask, else the memory-efficient kernel; fused dropout; CUDA's "
    "autocast; and foreach optimizers. Only the margin stands for the workspaces of cuDNN and "
    "cuBLAS. What the model chose when it was built, or by torch.cuda.is_available(), stays."
)
_ADVICE = {
    "weights": "Try more ranks, or narrower weights.",
    "optimizer state": "Try more ranks, LoRA, or an optimizer with less state.",
    "gradients": "Try more ranks, or LoRA.",
}


def notes_on(
    found: Footprint, graph: Graph, node: Node | None, update: OptimizerStep
) -> Iterator[str]:
    """`node` has the peak. None stands for the optimizer's step."""
    assert graph.training is not None
    training, least = graph.training, _WORTH_SAYING * found.total_bytes
    if node is None:
        fused = " A fused optimizer has no temporaries." * (found.at_peak["temporaries"] > least)
        yield f"Recompute cannot lower a peak in the optimizer's step.{fused}"
    elif one_op := _one_op(graph, node, found.at_peak):
        yield one_op
    if training.output_bytes > least:
        yield (
            "A loop that holds the model's outputs, and not only the loss, needs up to "
            f"{format_bytes(training.output_bytes)} more."
        )
    if training.lasting_bytes > least:
        yield (
            "The tensors that forward stores on the model, and weights that are left gathered, "
            "stay until the next step replaces them. "
            f"That can need up to {format_bytes(training.lasting_bytes)} more."
        )
    yield from training.caveats
    if training.world_size > 1:
        reduced = " Gradients are reduced in every micro-batch." * (found.accumulate > 1)
        yield f"This is one rank of {training.world_size}, without NCCL's own buffers.{reduced}"
    if not update.temporary:
        yield "The optimizer's temporaries are not counted, since it could not be run."
    yield from update.caveats
    if training.planned_for:
        yield _ON_A_CARD


def advice(found: Footprint, card: int) -> str:
    """For a footprint that does not fit a card of so many bytes."""
    if found.margin_bytes >= card:
        return "The margin alone fills the card. margin= sets another."
    most = max(found.at_peak, key=found.at_peak.__getitem__)
    if found.peak_at == "the optimizer's step" and most == "temporaries":
        most = "optimizer state"
    return _ADVICE.get(most, "Try smaller inputs with gradient accumulation, or mixed precision.")


def _one_op(graph: Graph, node: Node, at_peak: Mapping[str, int]) -> str:
    """A sentence, if the node's own tensors are most of what recompute could act on."""
    assert graph.training is not None
    bases = {graph.bases.get(name, name) for name in node.reads + node.writes}
    bases -= {graph.bases.get(name, name) for name in graph.outputs} | graph.training.gathered
    own = [graph.values[name] for name in sorted(bases) if name in graph.producers]
    size = sum(value.nbytes or 0 for value in own) + node.scratch_bytes
    if not own or 2 * size < at_peak["activations"] + at_peak["temporaries"]:
        return ""
    if 20 * size < sum(at_peak.values()):
        return ""
    largest = max(own, key=lambda value: value.nbytes or 0)
    is_loss = any(word in node.op.lower() for word in ("log_softmax", "loss"))
    return (
        f'The peak is mostly one op, which recompute cannot lower: "{node.name}" needs '
        f"{format_bytes(size)} at once, for tensors such as {largest.type}."
        + " Compute the loss over the logits in chunks."
        * is_loss
    )
