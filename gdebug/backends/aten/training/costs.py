"""What each node of a step costs: its FLOPs, and the scratch space of its kernel."""

import math
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils import flop_counter

from gdebug.backends.aten import trying
from gdebug.backends.aten.program import AtenProgram, bound
from gdebug.backends.aten.shapes import Form
from gdebug.backends.pytorch import ops
from gdebug.backends.pytorch.private import is_profiling, plain_dispatch
from gdebug.graph.model import Graph, Node

_MOST_TRIED_FLOPS = 2e9
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention\w*")
_PER_ELEMENT = {"batch_norm": 8, "max_pool": 64}
"""The price of kernels that pass over their input several times, or branch on each element."""
_CPU_SCRATCH = {"native_dropout": 1, "native_dropout_backward": 1, "convolution_backward": 1}
"""For a kernel that is too large to try: its scratch space, in sizes of its first input."""
_REDUCED_IN_PLACE = ("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "soft_margin_loss")


class Costs:
    """Equal calls are worked out once."""

    def __init__(self) -> None:
        self._flops: dict[Hashable, int] = {}
        self._scratch: dict[Hashable, int] = {}

    def of(self, graph: Graph, try_kernels: bool) -> dict[str, tuple[int, int]]:
        """node → its FLOPs and scratch bytes"""
        program: AtenProgram = graph.program
        keys = {
            node: (node.signature, *(_layout(program.forms.get(name)) for name in node.inputs))
            for node in graph.nodes
            if node.attributes["runs as"] != "view" and node.domain
        }
        for node, key in keys.items():
            if key not in self._flops:
                self._flops[key] = _flops(program, node)
        untried = {
            key: node
            for node, key in keys.items()
            if try_kernels and key not in self._scratch and _is_worth_trying(graph, node)
        }
        if untried and not is_profiling():
            found = trying.try_kernels(graph, list(untried.values()))
            self._scratch |= {key: found[n.name] for key, n in untried.items() if n.name in found}
        return {
            node.name: (self._flops[key], self._scratch.get(key, _ruled(program, node)))
            for node, key in keys.items()
        }


def storage_bytes(program: AtenProgram, node: Node) -> int | None:
    """Some losses compute every element, and shrink that tensor to a scalar in the same storage."""
    if node.op not in _REDUCED_IN_PLACE or not _keeps_storage(node.op):
        return None
    given, made = _forms(program, node.inputs), _forms(program, node.outputs)
    if not given or not made or made[0].shape:
        return None
    return max(math.prod(form.shape) for form in given) * made[0].dtype.itemsize


@cache
def _keeps_storage(loss: str) -> bool:
    """That depends on the release of PyTorch."""
    with plain_dispatch(), torch.autocast("cpu", enabled=False):
        pair = torch.ones(2, device="cpu")
        return bool(
            getattr(torch.ops.aten, loss)(pair, pair).untyped_storage().nbytes() == pair.nbytes
        )


def _layout(form: Form | None) -> Form | None:
    """Whether an input is a view changes no cost, and a pass may remove the view."""
    return form and form.unshared()


def _forms(program: AtenProgram, names: tuple[str, ...]) -> list[Form]:
    return [program.forms[name] for name in names if name in program.forms]


def _flops(program: AtenProgram, node: Node) -> int:
    step, given = program.steps[node.name], _forms(program, node.inputs)
    counter: Any = flop_counter
    if _FUSED_ATTENTION.fullmatch(node.op):
        return _attention_flops([form.shape for form in given], node.op.endswith("_backward"))
    if formula := counter.flop_registry.get(step.target.overloadpacket):
        with suppress(KeyError):  # a size depends on data
            args, kwargs = bound(step, trying.blank(program, node.inputs, "meta"))
            results = [trying.blank(program, (n,), "meta").get(n) for n in step.results]
            return int(formula(*args, **kwargs, out_val=results if step.is_tuple else results[0]))
    made = _forms(program, step.results)
    is_lookup = node.op in ("embedding", "index", "index_select", "gather")
    elements = max((math.prod(f.shape) for f in (made if is_lookup else given + made)), default=0)
    return elements * next((n for kind, n in _PER_ELEMENT.items() if kind in node.op), 1)


def _attention_flops(shapes: Sequence[Sequence[int]], is_backward: bool) -> int:
    """torch's counter lacks the CPU's kernel and, in 2.11, refuses grouped heads."""
    query, key, value = shapes[is_backward : 3 + is_backward]
    # The backward pass makes the scores again, and two gradients for each product.
    width = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    return 2 * math.prod(query[:-1]) * key[-2] * width


def _is_worth_trying(graph: Graph, node: Node) -> bool:
    program: AtenProgram = graph.program
    given = _forms(program, node.inputs)
    forms = given + _forms(program, node.writes)
    if node.domain != "aten" or len(given) < len(node.inputs) or not given:
        return False
    if any(len(form.stride) < len(form.shape) for form in forms):
        return False
    if node.op in _PRODUCTS:  # BLAS takes both orders of a matrix as they are
        is_dense = all(0 not in form.stride[-2:] and 1 in form.stride[-2:] for form in given[-2:])
        # In 16 bits the CPU packs them first, which is small beside a large product.
        packs = given[0].device.type == "cpu" and given[0].dtype.itemsize == 2
        if is_dense and not (packs and _flops(program, node) <= _MOST_TRIED_FLOPS):
            return False
    is_plain = (
        ops.is_pointwise(program.steps[node.name].target) and len({f.dtype for f in forms}) == 1
    )
    return not is_plain and trying.is_safe_to_try(graph, node, forms)


def _ruled(program: AtenProgram, node: Node) -> int:
    first = next(iter(_forms(program, node.inputs)), None)
    if first and first.device.type == "cuda" and node.op.startswith("convolution"):
        # cuDNN's tensor cores work channels-last, on copies of all that it reads and writes.
        forms = _forms(program, node.inputs + node.writes)
        return sum(form.nbytes for form in forms) if first.is_contiguous() else 0
    if node.op == "_ctc_loss_backward":  # a second table, like the forward pass's
        return sum(form.nbytes for form in _forms(program, node.inputs[-1:]))
    if first is None or first.device.type != "cpu" or node.op not in _CPU_SCRATCH:
        return node.scratch_bytes
    return _CPU_SCRATCH[node.op] * first.nbytes
