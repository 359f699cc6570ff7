"""An `ExportedProgram` or an `ONNXProgram` as an origin."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from gdebug.backend.capabilities import Inputs, Unavailable
from gdebug.backend.samples import BoundSample, DimensionError
from gdebug.backends.arrays import in_order_if_unnamed, read_file
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model import torch_export
from gdebug.backends.onnx.model.origin import FixedOrigin
from gdebug.backends.onnx.model.source import OnnxSource, Store, adopt_export
from gdebug.backends.onnx.pytorch.calls import call_with, feeds_of, held_to
from gdebug.backends.pytorch.axes import swept_axes
from gdebug.backends.pytorch.eager import EagerRun
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call, tensors_in
from gdebug.backends.pytorch.programs import ProgramReference
from gdebug.backends.pytorch.state import stamps

_NO_EXAMPLE = Unavailable("The program has no example inputs that its ONNX model takes.")


class ProgramOrigin(FixedOrigin):
    """Its own example serves if no inputs are given."""

    def __init__(self, program: Any, store: Store) -> None:
        is_onnx = isinstance(program, torch.onnx.ONNXProgram)
        proto = torch_export.from_program(program, store.weights)
        source = adopt_export(type(program).__name__, proto, store)
        program = program.exported_program if is_onnx else program
        self._weights = list(program.state_dict.values()) if program else []
        self._versions = stamps(self._weights)
        self._reference = program and ProgramReference(program)
        example = program and program.example_inputs
        self._example = Call(*example).copy() if example else None
        source.example = feeds_of(source, self._example) if self._example else None
        super().__init__(source, store, from_torch=not is_onnx)
        if self._reference:
            self._reference.name_sizes(list(feeds.axes_of(proto).values()))

    def feeds_from(self, inputs: Any) -> feeds.Feeds:
        if isinstance(inputs, str | os.PathLike):
            inputs = in_order_if_unnamed(read_file(inputs))
        names = self._example.kwargs.keys() if self._example and not self._example.args else None
        if names and isinstance(inputs, Mapping) and inputs.keys() == names:
            inputs = tuple(inputs[name] for name in names)
        is_nested = isinstance(inputs, tuple) and tensors_in(inputs)
        return super().feeds_from(tuple(tensors_in(inputs)) if is_nested else inputs)

    def sized(
        self, source: OnnxSource, inputs: feeds.Feeds | None, dims: Mapping[str, int]
    ) -> feeds.Feeds:
        """A program calls its dimensions s27 and the like, so batch or seq means its usual axis."""
        shapes, sizes = list(feeds.axes_of(source.named).values()), dict(dims)
        for name in dims.keys() - {dim for shape in shapes for dim in shape}:
            with suppress(DimensionError):
                axes = swept_axes(self._example, [name], {}) if self._example else []
                meant = [shape[a] for shape, own in zip(shapes, axes, strict=False) for a in own]
                if meant and all(isinstance(dim, str) for dim in meant):
                    sizes |= dict.fromkeys(map(str, meant), sizes.pop(name))
        return super().sized(source, inputs, sizes)

    def _sample(
        self, inputs: Inputs, is_followed: bool, after: EagerRun | None = None
    ) -> BoundSample:
        eager: EagerRun | Unavailable = _NO_EXAMPLE
        outside = ""
        if not self._reference:
            eager = Unavailable("The ONNXProgram does not hold its ExportedProgram.")
        elif self._example and self.source.example is not None:
            call = call_with(self.source, self._example, inputs.values)
            is_same = self._versions == stamps(self._weights)
            eager = self._reference.run(call, after, is_followed) if is_same else WEIGHTS_CHANGED
            outside = self._reference.outside(call)

        def then(arrays: Mapping[str, Any]) -> BoundSample:
            last = eager if isinstance(eager, EagerRun) else None
            return self._sample(self._changed(inputs, arrays), is_followed, last)

        reference = held_to(self.source, eager)
        return BoundSample(inputs, dict(inputs.values), reference, then, outside=outside)
