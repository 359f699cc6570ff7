"""Recording forward and backward ops as autograd issues them, each backward op with its cause."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx

from gdebug.backends.aten.capture import hold
from gdebug.backends.aten.shapes import FORM, Form, forms_of
from gdebug.backends.aten.tracing import Recorder
from gdebug.backends.aten.training import markers
from gdebug.backends.aten.training.exposure import Exposure
from gdebug.backends.aten.training.keys import KeyCounter
from gdebug.backends.aten.training.lifetimes import Lifetimes
from gdebug.backends.aten.training.runtime.repeats import _is_plain
from gdebug.backends.aten.training.sums import SUM, GradientSums
from gdebug.backends.pytorch import ops, private
from gdebug.backends.pytorch.modules import tensors_in
from gdebug.progress import check_cancelled

FORWARD = "gdebug_forward"
STOP = "gdebug_stop"
COPIED = "gdebug_copied"
"""In a gradient's meta: the bytes of the copy in the parameter's layout that becomes `.grad`."""
_aten = torch.ops.aten
_BATCH_NORMS = (_aten._native_batch_norm_legit.default, _aten.native_batch_norm.default)
_READS_DATA = ("_local_scalar_dense", "equal", "is_nonzero", "allclose")


class StepRecorder(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, module: torch.nn.Module, caller: FrameType) -> None:
        super().__init__(module, caller)
        self.weights: dict[int, tuple[str, torch.Tensor]] = {}
        """By the id of a stand-in: the name, and the tensor that runs are to use."""
        self.outside: dict[int, torch.Tensor] = {}
        """By id: what it has read that is no stand-in, such as the weights of a teacher."""
        self.sources: dict[str, torch.Tensor] = {}
        """What the step is differentiated by."""
        self.is_backward = self._is_paused = self.has_reseeded = False
        self._random_state: bytes | None = None
        self.keys, self.lifetimes, self.exposure = KeyCounter(), Lifetimes(), Exposure()
        self.sums = GradientSums()
        self._forward: list[fx.Node] = []
        self._counts: list[int] = []

    def add_input(self, name: str, tensor: torch.Tensor) -> str:
        name = super().add_input(name, tensor)
        if tensor.requires_grad:
            self.sources[name] = tensor
        return name

    def _hold(self, tensor: torch.Tensor) -> fx.Node:
        path, kept = self.weights.get(id(tensor), (None, tensor))
        with private.plain_dispatch():
            node = hold(self.graph, self.root, f"p_{path}" if path else "constant", kept, path)
        node.meta.update({FORM: forms_of(tensor, []), "gdebug_grad": tensor.requires_grad})
        self.exposure.note(tensor, node)
        if path is None:
            self.outside[id(tensor)] = tensor
        if tensor.requires_grad:
            self.sources[path or node.name] = tensor
        return node

    def mark(self, marker: Callable[..., Any], *args: Any, name: str = "") -> fx.Node:
        """Later readers of the tensor go on reading it from where they did."""
        before = [(tensor, self.node_of(tensor)) for tensor in tensors_in(args)]
        node = self.record(marker, args, {}, name)[1]
        for tensor, old in before:
            self.note(tensor, old)
        return node

    def note(self, result: Any, node: fx.Node) -> None:
        super().note(result, node)
        if isinstance(result, torch.Tensor) and not self.is_backward:
            self.exposure.note(result, node)

    def pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Autograd gets an alias, so that the tensor itself dies when Python lets go of it."""
        node, self._is_paused = self.node_of(tensor), True
        try:
            alias = tensor.detach()
        finally:
            self._is_paused = False
        self.note(alias, node)
        self.lifetimes.follow(alias, is_saved=True)
        self.exposure.read([alias])
        if not self.keys.is_inside or not _is_plain(tensor):
            self.lifetimes.keep(tensor)
        return alias, private.version_of(alias)

    def note_random_state(self) -> None:
        self._random_state = _random_state()

    def end(self) -> None:
        for part in (self.keys, self.lifetimes, self.exposure):
            part.end()

    def unpack(self, saved: tuple[torch.Tensor, int]) -> torch.Tensor:
        tensor, version = saved
        if private.version_of(tensor) != version:  # hooks switch autograd's own check off
            raise RuntimeError(
                f"a tensor of the shape {list(tensor.shape)} that is needed for gradient "
                "computation has been modified by an inplace operation"
            )
        self.lifetimes.unpacked(tensor)
        if not self.is_backward:  # as for a gradient penalty: a repeat now would stay to the end
            self.lifetimes.keep(tensor)
        return tensor

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, ops.name_of(func)
        if self._is_paused or func.namespace in ("prim", "profiler") or name.startswith("sym_"):
            return func(*args, **kwargs)
        check_cancelled()
        if name == "detach" and self.is_backward:  # autograd unpacks what it saved
            result = func(*args)
            self.note(result, self.node_of(args[0]))
            self.lifetimes.follow(result)
            return result
        given = tensors_in((args, kwargs))
        uses_data = not (self.is_backward or func.is_view)
        self.exposure.read(given if uses_data else ())
        is_drawing = ops.is_random(func, args, kwargs) and kwargs.get("generator") is None
        self.has_reseeded |= is_drawing and self._random_state != _random_state()
        result, node = self._record_op(func, args, kwargs)
        if is_drawing:
            self.note_random_state()
        written = ops.written(func, args, kwargs)
        self.exposure.written([*tensors_in(result), *written] if uses_data else ())
        self.lifetimes.ran(node, result, given, bool(written))
        if not self.is_backward:
            is_plain = all(map(_is_plain, given)) and not private.is_in_autograd_function()
            self.keys.count(func, node, is_plain and name != "lift_fresh")
        elif self.sums.is_in_place(func, args) and all(map(_is_plain, given)):
            node.meta[SUM] = True
        if name in _READS_DATA:
            guard = self.graph.call_function(markers.expect, (node, result))
            guard.meta.update(self._place())
        elif torch.Tag.dynamic_output_shape in func.tags:
            for tensor in tensors_in(result) if private.has_elements(args[0]) else ():
                self.mark(markers.expect, tensor, list(tensor.shape))
        if not self.is_backward and any(tensor.requires_grad for tensor in given):
            node.meta[STOP] = _stop(name, result)
        return result

    def _record_op(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, fx.Node]:
        if func in _BATCH_NORMS and args[5] and args[3] is not None:
            # The statistics are written by nodes of their own, so a repeat leaves them alone.
            functional = _aten._native_batch_norm_legit_functional.default
            results, node = self.record(functional, args, {}, "batch_norm")
            for statistic, updated in zip(args[3:5], results[3:], strict=True):
                self.record(_aten.copy_.default, (statistic, updated), {})
            return results[:3], node
        if func is _aten.empty_like.default and args[0].layout == torch.strided:
            like = func(*args, **kwargs)  # a dropout's mask does not need its input
            kind = {"dtype": like.dtype, "device": like.device}
            return self.record(_aten.empty_strided.default, (like.shape, like.stride()), kind)
        if func is _aten.lift_fresh.default:  # the model may write to it, and each step needs it
            found = self.record(_aten.lift_fresh_copy.default, args, kwargs)
            self.outside.pop(id(args[0]), None)
            return found
        return self.record(func, args, kwargs)

    def record(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str | None = None
    ) -> tuple[Any, fx.Node]:
        result, node = super().record(func, args, kwargs, name)
        if getattr(func, "is_view", False) and id(args[0]) in self.outside:
            # It is the view of a fake copy, whose storage is another.
            shared = private.pytree.tree_map_only(Form, partial(replace, shares=0), node.meta[FORM])
            node.meta["gdebug_seen"] = node.meta[FORM] = shared
        if not self.is_backward:
            self._forward.append(node)
            self._counts.append(private.autograd_count())
        return result, node

    def _place(self) -> dict[str, Any]:
        if not self.is_backward:
            return super()._place()
        number = private.running_autograd_node()
        if number is None:
            return {}
        # An op's autograd node is made just before the op runs; that of a write to a view, after.
        at = bisect_left(self._counts, number + 1)
        at -= at == len(self._counts) or self._counts[at] != number + 1
        return place_of(self._forward[at])


def place_of(forward: fx.Node) -> dict[str, Any]:
    """The meta of a backward node that belongs to this forward node."""
    while forward.target is operator.getitem:
        forward = forward.all_input_nodes[0]
    place = {key: forward.meta.get(key) for key in ("nn_module_stack", "stack_trace")}
    return {key: item for key, item in place.items() if item} | {FORWARD: forward.name}


def _stop(name: str, result: Any) -> str:
    """Why an op that reads a tensor with a gradient passes none back to it."""
    tensors = tensors_in(result)
    if (
        not tensors
        or private.is_in_autograd_function()
        or name.endswith("_like")
        or name.startswith("new_")
    ):
        return ""
    if name == "detach":
        return "it detaches its input"
    if not torch.is_grad_enabled():
        return "it runs under no_grad"
    is_smooth = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
    return "" if is_smooth else "its result is not a floating-point number"


def _random_state() -> bytes:
    """Of the CPU's generator, which `manual_seed` sets whatever the device."""
    with private.plain_dispatch():
        return bytes(torch.get_rng_state().numpy())
