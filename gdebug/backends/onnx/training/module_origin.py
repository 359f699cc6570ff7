"""A module to train, exported with its loss."""

import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from gdebug.backend.capabilities import Unavailable
from gdebug.backend.protocol import Reference
from gdebug.backend.reference import EagerRecord
from gdebug.backends.onnx.model.source import OnnxSource, Store, adopt_export
from gdebug.backends.onnx.pytorch.modules import ModuleExport, ModuleOrigin
from gdebug.backends.onnx.training.export import export_step
from gdebug.backends.onnx.training.preparing import lower_opset
from gdebug.backends.pytorch.axes import Axes
from gdebug.backends.pytorch.eager import EagerRun
from gdebug.backends.pytorch.modules import WEIGHTS_CHANGED, Call
from gdebug.backends.pytorch.outputs import Loss
from gdebug.backends.pytorch.private import with_backward_hooks
from gdebug.backends.pytorch.programs import Constraints
from gdebug.backends.pytorch.reference import autograd_step
from gdebug.backends.pytorch.state import stamps
from gdebug.tables import quoted_few

_WRITES = (
    "PyTorch's step writes to {}. That was not compared: the export drops such writes, and ONNX "
    "Runtime's batch norm keeps a biased variance where PyTorch's keeps an unbiased one."
)
_HOOKS = "The export leaves out the backward hook of {}, and autograd's gradients have it."


class LossModuleOrigin(ModuleOrigin):
    def __init__(self, model: Any, loss: Loss | None, store: Store) -> None:
        super().__init__(model, store)
        self._loss, self._flags = loss, dict[str, bool]()

    def parameters(self) -> Mapping[str, bool]:
        """name → whether it is trained"""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main or not self._flags:  # else a cell may be at work
            self._flags = {name: p.requires_grad for name, p in self.module.named_parameters()}
        return self._flags

    def _export(
        self, call: Call, axes: Axes, optional: Collection[str]
    ) -> tuple[OnnxSource, Constraints]:
        model, constraints = export_step(self.module, call, self._loss, axes, self.store.weights)
        source = adopt_export(self.title, model, self.store)
        file = replace(source.file, model=lower_opset(source.file.model))
        return replace(source, file=file), constraints

    def _try_eagerly(self, call: Call) -> None:
        """A step is run only when it is compared, from the random state of that moment."""

    def versions(self) -> list[int]:
        return stamps(self.module.parameters())

    def _reference(self, call: Call, export: ModuleExport, eager: EagerRun | None) -> Reference:
        def run() -> EagerRecord | Unavailable:
            if export.versions != self.versions():
                return WEIGHTS_CHANGED
            found = autograd_step(self.module, call, self._loss, torch.device("cpu"), None)
            loss = export.source.file.model.graph.output[0].name
            if isinstance(found, Unavailable):
                return found
            lacking = {_WRITES: found.written, _HOOKS: with_backward_hooks(self.module)}
            skipped = [text.format(quoted_few(names)) for text, names in lacking.items() if names]
            return EagerRecord({loss: found.loss}, [], found.gradients, skipped=skipped)

        return run
