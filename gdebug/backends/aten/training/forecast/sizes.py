"""A step's inputs at other sizes, and how such a step may be recorded."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from gdebug.backends.aten.training.joint import Setup, Way
from gdebug.backends.aten.training.trial import host_bytes
from gdebug.backends.pytorch.axes import Axes, dynamic_axes, is_spatial, resized_along, swept_axes
from gdebug.backends.pytorch.modules import Call
from gdebug.errors import InputError, SetupError
from gdebug.graph.model import Graph
from gdebug.graph.recompute import kept_for_backward
from gdebug.limits import Limits


@dataclass
class Resizable:
    """One given input. A name keeps the axes that it first meant, whatever size it has later."""

    call: Call
    _sizes: dict[str, int] = field(default_factory=dict)
    _recorded: dict[Hashable, tuple[Way, int, int]] = field(default_factory=dict)
    """Of each setup's first step: its way, and the bytes of its inputs and activations."""

    def _remember(self, axes: Axes) -> None:
        for tensor, names in zip(self.call.tensors(), axes, strict=True):
            for axis, name in names.items():
                self._sizes.setdefault(name, tensor.shape[axis])

    def at(self, dims: Mapping[str, int], limits: Limits) -> Call:
        axes = dynamic_axes(self.call, {name: self._sizes.get(name, n) for name, n in dims.items()})
        self._remember(axes)
        return resized_along(self.call, axes, dims, limits)

    def size_of(self, name: str, dims: Mapping[str, int]) -> int:
        if name not in dims:
            if is_spatial(name) and all(tensor.ndim < 4 for tensor in self.call.tensors()):
                raise InputError(
                    f'"{name}" is an axis of a batch of images, and no input has four axes. Use '
                    f'batch or seq, or open the model with dims={{"{name}": N}}, where N is the '
                    "size that the axis has in the example."
                )
            self._remember(swept_axes(self.call, [name], {n: self._sizes[n] for n in dims}))
        return dims.get(name, self._sizes[name])

    def note(self, call: Call, setup: Setup, way: Way, graph: Graph) -> None:
        kept = sum(graph.values[name].nbytes or 0 for name in kept_for_backward(graph))
        self._recorded.setdefault(_kind(setup), (way, _bytes(call), kept))

    def way_for(self, call: Call, setup: Setup) -> Way | None:
        """At a larger size, a step is run for real only if it was before, and the host has room."""
        if not (first := self._recorded.get(_kind(setup))) or _bytes(call) <= first[1]:
            return None
        way, given, kept = first
        if way is Way.REAL and 4 * kept * _bytes(call) / max(given, 1) > host_bytes():
            raise SetupError(
                "This model can be recorded only by running a step, and at this size that needs "
                "too much of this machine's memory."
            )
        return way


def _kind(setup: Setup) -> Hashable:
    return setup.device, setup.autocast, setup.for_card


def _bytes(call: Call) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in call.tensors())
