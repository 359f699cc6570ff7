"""Sentences on how real training can need other memory than the step that was recorded."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gdebug.backends.pytorch import private
from gdebug.backends.pytorch.modules import Call, parameter_names, tensors_in
from gdebug.graph.model import Graph

OWN_CHECKPOINTS = (
    "The model's own checkpoint calls are left out: the plan replaces them. "
    "Switch them off before you train with it."
)
ONE_DRAW = (
    "The model draws from Python's or numpy's random numbers. This step holds one such draw: "
    "another may take other branches, and need more memory."
)
RESEEDS = (
    "The model sets PyTorch's random state itself, which a recorded step does not follow. Its runs "
    "draw other numbers than eager mode; an installed plan draws the same."
)
SPARSE = (
    "A sparse gradient counts as a dense one. Really it has a row for each index of each "
    "micro-batch, and so has a momentum. With many indices, the total can be several times higher."
)
_HOOKED = (
    "A hook on a parameter is not recorded, so this step's gradients are those without it. With an "
    "installed plan, it runs."
)
_INPUT_GRADIENT = "The gradient of an input is not in this step. It takes the input's size again."
_PADDING = "Padded batches may take another attention kernel, which needs more"


def added(graph: Graph, *caveats: str) -> Graph:
    facts = graph.training
    assert facts is not None
    return replace(graph, training=replace(facts, caveats=(*facts.caveats, *caveats)))


def of_gradients(module: torch.nn.Module, inputs: object) -> tuple[str, ...]:
    """`inputs` are as the user gave them."""
    is_hooked = any(map(private.gradient_hooks, module.parameters()))
    has_leaf = any(tensor.requires_grad for tensor in tensors_in(inputs))
    return (_HOOKED,) * is_hooked + (_INPUT_GRADIENT,) * has_leaf


def of_recurrent_layers(module: torch.nn.Module, on_card: bool) -> list[str]:
    fused = torch.nn.RNNBase if on_card else torch.nn.LSTM
    kind = next((part.mode for part in module.modules() if isinstance(part, fused)), None)
    if kind is None:
        return []
    return [
        f"Eager mode runs each {kind} as one kernel, whose workspace is not counted. The real peak "
        "can be twice the predicted one."
    ]


def of_padding(
    module: torch.nn.Module, call: Call, names: list[str], graph: Graph
) -> Iterator[str]:
    """Libraries leave out a mask that hides nothing. `names` are those of the call's tensors."""
    kernels = (node for node in graph.nodes if "attention" in node.op and node.phase == "forward")
    if not any(len(node.inputs) == 3 for node in kernels):  # a mask would be the fourth
        return
    masks = {n: t for n, t in zip(names, call.tensors(), strict=True) if "mask" in n}
    full = [name for name, mask in masks.items() if private.has_elements(mask) and mask.all()]
    has_images = any(tensor.ndim == 4 for tensor in call.tensors())
    if full:
        yield f"At this size, {full[0]} hides nothing. {_PADDING}: give a padded example."
    elif not (masks or has_images) and "attention_mask" in parameter_names(module.forward):
        yield f"The example has no attention_mask. {_PADDING}: if yours are, give a padded example."
