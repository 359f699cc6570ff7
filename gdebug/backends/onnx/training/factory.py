"""Making the training backend for what the user passed to `debug`."""

from typing import Any

from gdebug.backend.protocol import Spec, TrainingBackend
from gdebug.backends.onnx.model.source import open_model
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.onnx.ort import installs
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.backends.onnx.training.backend import OnnxTrainingBackend
from gdebug.backends.onnx.training.options import check_device
from gdebug.backends.onnx.training.origins import FileOrigin, Origin, is_onnx
from gdebug.limits import Limits
from gdebug.workers.workspace import Workspace


def open_backend(
    model: Any, inputs: Any, loss: Any, spec: Spec, runtime: Any, limits: Limits
) -> TrainingBackend:
    check_device(spec.device)
    build = installs.choose_training(runtime)
    workspace, dims = Workspace(), dict(spec.dims)
    try:
        engine, weights = (
            OnnxRuntime(workspace, build.folder or build.name, "cpu"),
            Weights(workspace),
        )
        origin: Origin
        if is_onnx(model):
            origin = FileOrigin(open_model(model, inputs, dims, workspace, weights, limits), loss)
        else:
            from gdebug.backends.onnx.training.module_origin import ModuleOrigin

            origin = ModuleOrigin(model, inputs, loss, dims, (workspace, weights), limits)
        return OnnxTrainingBackend(origin, engine)
    except BaseException:
        workspace.close()
        raise
