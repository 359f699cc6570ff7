"""A module to train. It is exported again only for axes that the last export holds fixed."""

import threading
from collections.abc import Mapping
from typing import Any

import torch

from gdebug.backend.reference import EagerRecord
from gdebug.backends.onnx.inputs import feeds
from gdebug.backends.onnx.model.bounds import check_bounds
from gdebug.backends.onnx.model.normalize import normalize
from gdebug.backends.onnx.model.source import ModelFile, OnnxSource
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.onnx.training.export import export_step
from gdebug.backends.onnx.training.preparing import lower_opset
from gdebug.backends.pytorch import modules
from gdebug.backends.pytorch.outputs import Loss
from gdebug.backends.pytorch.private import version_of
from gdebug.backends.pytorch.reference import autograd_step
from gdebug.limits import Limits
from gdebug.progress import report
from gdebug.workers.workspace import Workspace


class ModuleOrigin:
    is_live = True

    def __init__(
        self,
        model: Any,
        inputs: Any,
        loss: Loss | None,
        dims: Mapping[str, int],
        store: tuple[Workspace, Weights],
        limits: Limits,
    ) -> None:
        self._title = getattr(model, "__name__", type(model).__name__)
        self._module = modules.as_module(model)
        self._call = modules.bind_call(self._module, inputs)
        self._loss, self._store, self._limits = loss, store, limits
        self._parameters = dict(self._module.named_parameters())
        self._flags = {name: p.requires_grad for name, p in self._parameters.items()}
        self._export(dims)

    def _export(self, dims: Mapping[str, int]) -> None:
        report("Exporting in training mode")
        model, given = export_step(self._module, self._call, self._loss, dims, self._store[1])
        check_bounds(model, self._limits)
        normalize(model)
        file, bound = (
            ModelFile(lower_opset(model), *self._store),
            given and feeds.bind(model, given),
        )
        self.opened = OnnxSource(self._title, file, bound, True, limits=self._limits)
        self._dims, self._versions = dict(dims), self._versions_now()

    def _versions_now(self) -> list[int]:
        return list(map(version_of, self._parameters.values()))

    def parameters(self) -> Mapping[str, bool]:
        if threading.current_thread() is threading.main_thread():  # else a cell may be at work
            self._flags = {name: p.requires_grad for name, p in self._parameters.items()}
        return self._flags

    def allow(self, dims: Mapping[str, int], is_dynamic: bool) -> None:
        if is_dynamic and not dims and not self._dims:
            dims = modules.usual_dims(self._call)
        if dims.keys() - self._dims.keys():
            self._export({**self._dims, **dims})

    def reference(self, dims: Mapping[str, int]) -> EagerRecord | None:
        """None once the module's weights are no longer those that were exported."""
        if self._versions != self._versions_now():
            return None
        call = modules.resized(self._call, dims)
        found = autograd_step(self._module, call, self._loss, torch.device("cpu"), None)
        return found and EagerRecord(
            {self.opened.file.model.graph.output[0].name: found[0]}, [], found[1]
        )
