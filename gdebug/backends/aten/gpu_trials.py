"""Which kernels may be tried on zeros on a GPU.

There a kernel refuses its input with a device assert, after which every call of the user's
process fails. So only kernels that are known to take zeros are tried.
"""

import re
from collections.abc import Mapping

import torch

from gdebug.backends.aten.program import AtenProgram
from gdebug.backends.pytorch import ops
from gdebug.graph.model import Graph, Node

_TAKE_ZEROS = re.compile(
    r"_?(cudnn_|miopen_|native_|safe_|fused_|adaptive_|log_)*("
    r"conv(olution|[123]d|_transpose[123]d)|(batch|layer|group|instance|rms)_norm\w*"
    r"|(max|avg)_pool[123]d(_with_indices)?|softmax|scaled_dot_product\w*attention\w*"
    r"|linear|matmul|einsum|mm|addmm|bmm|baddbmm|sum|mean|dropout|embedding(_dense)?"
    r"|(mse|smooth_l1|huber|cross_entropy|nll)_loss(2d)?(_forward)?"
    r")(_backward(_data)?)?"
)
_TAKE_INDEX_ZERO = ("embedding", "nll_loss", "cross_entropy")
_SHARE_OF_FREE_MEMORY = 4


def room_on(device: torch.device) -> int:
    """For the tensors of one trial. Its workspace comes on top."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // _SHARE_OF_FREE_MEMORY


def _is_listed(program: AtenProgram, node: Node) -> bool:
    target = program.steps[node.name].target
    first, *rest = [step.target for step in getattr(target, "steps", ())] or [target]
    return (
        node.domain in ("aten", "gdebug")
        and bool(_TAKE_ZEROS.fullmatch(ops.name_of(first)))
        and all(map(ops.is_pointwise, rest))
    )


def _opaque_inputs(program: AtenProgram, node: Node) -> list[str]:
    """Those that zeros cannot stand for: seeds, indices, offsets and a library's own buffers."""
    if node.op.startswith(_TAKE_INDEX_ZERO):
        return []
    kinds = {name: program.forms[name].dtype for name in node.inputs}
    return [n for n, kind in kinds.items() if not kind.is_floating_point and kind != torch.bool]


def forerunners(graph: Graph, node: Node) -> Mapping[str, tuple[Node, str]] | None:
    """input → the node that has to make it, and its name there. None if `node` cannot be tried.

    A backward kernel trusts what its forward one saved: it may read a seed from the host that the
    traced graph has on the card, or a buffer that the graph takes to be empty.
    """
    program: AtenProgram = graph.program

    def can_run(it: Node) -> bool:
        return _is_listed(program, it) and all(name in program.forms for name in it.inputs)

    if not can_run(node):
        return None
    found = {}
    for name in _opaque_inputs(program, node):
        base = graph.bases.get(name, name)
        maker = graph.producers.get(base)
        if maker is None or not can_run(maker) or _opaque_inputs(program, maker):
            return None
        if base not in program.forms or program.forms[base].shape != program.forms[name].shape:
            return None
        found[name] = maker, base
    return found
