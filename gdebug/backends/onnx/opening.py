"""Making the backend for what the user passed to `debug`."""

import os
from typing import Any

from onnx import ModelProto

from gdebug.backends.onnx.against import PairBackend
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.backends.onnx.runtime import OnnxRuntime
from gdebug.backends.onnx.sources import open_model
from gdebug.backends.onnx.weights import Weights
from gdebug.backends.onnx.workspace import Workspace
from gdebug.errors import UsageError
from gdebug.graph.protocols import Backend, Spec


def open_backend(model: Any, inputs: Any, spec: Spec, runtime: Any, against: Any) -> Backend:
    if against is not None and not isinstance(against, str | os.PathLike | ModelProto):
        raise UsageError(
            f"against= takes an ONNX file or ModelProto, not {type(against).__name__}."
        )
    workspace = Workspace()
    try:
        engine = OnnxRuntime(workspace, runtime, spec.device.removesuffix(":0"))
        engine.device(spec.device)  # before an export that takes seconds
        weights = Weights(workspace)
        opened = open_model(model, inputs, dict(spec.dims), workspace, weights)
        if against is None:
            return OnnxBackend(opened, engine)
        return PairBackend(opened, open_model(against, None, {}, workspace, weights), engine)
    except BaseException:
        workspace.close()
        raise
