"""Between a PyTorch call and the inputs and outputs of its export."""

import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.reference import EagerRecord
from gdebug.backends.arrays import to_array
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model.source import OnnxSource
from gdebug.backends.pytorch.eager import EagerRun
from gdebug.backends.pytorch.modules import Call
from gdebug.backends.pytorch.state import checksums, stamps


def feeds_of(source: OnnxSource, call: Call) -> feeds.Feeds | None:
    """None if the export does not take the call's tensors one for one."""
    tensors = call.tensors()
    if len(tensors) != len(feeds.required(source.file.model)):
        return None
    # ONNX holds a complex number as a last axis of two.
    arrays = (to_array(torch.view_as_real(t) if t.is_complex() else t) for t in tensors)
    return feeds.bind(source.file.model, tuple(arrays))


def call_with(source: OnnxSource, like: Call, inputs: feeds.Feeds) -> Call:
    """A call of the same structure and types, that holds these in place of its own."""
    names = enumerate(feeds.required(source.file.model))
    return like.holding({at: inputs[name] for at, name in names if name in inputs})


def held_to(source: OnnxSource, eager: EagerRun | Unavailable) -> EagerRecord | Unavailable:
    if isinstance(eager, Unavailable):
        return eager
    if any(output.dtype.kind == "c" for output in eager.record.outputs.values()):
        return Unavailable("The model has complex outputs, which ONNX holds in another form.")
    model = source.file.model
    return eager.held_to(list(feeds.required(model)), [v.name for v in model.graph.output])


def weight_versions(module: torch.nn.Module) -> list[int]:
    """Buffers go by content alone: a batch norm writes to its own without counting that."""
    return [*stamps(module.parameters()), *checksums(module.buffers())]
