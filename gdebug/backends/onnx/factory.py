"""Making the backend for what the user passed to `debug`."""

import os
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backend.protocol import Backend, Spec
from gdebug.backends.onnx.against import PairBackend
from gdebug.backends.onnx.backend import OnnxBackend
from gdebug.backends.onnx.model.source import open_model
from gdebug.backends.onnx.model.weights import Weights
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.errors import SetupError, UsageError
from gdebug.limits import Limits
from gdebug.workers.workspace import Workspace


def open_backend(
    model: Any, inputs: Any, spec: Spec, runtime: Any, against: Any, custom_ops: Any, limits: Limits
) -> Backend:
    if against is not None and not isinstance(against, str | os.PathLike | ModelProto):
        raise UsageError(
            f"against= takes an ONNX file or ModelProto, not {type(against).__name__}."
        )
    workspace = Workspace()
    try:
        engine = OnnxRuntime(
            workspace, runtime, spec.device.removesuffix(":0"), _libraries(custom_ops)
        )
        engine.device(spec.device)  # before an export that takes seconds
        weights = Weights(workspace)
        opened = open_model(model, inputs, dict(spec.dims), workspace, weights, limits)
        if against is None:
            return OnnxBackend(opened, engine)
        return PairBackend(
            opened, open_model(against, None, {}, workspace, weights, limits), engine
        )
    except BaseException:
        workspace.close()
        raise


def _libraries(custom_ops: Any) -> tuple[str, ...]:
    several = isinstance(custom_ops, list | tuple)
    paths = []
    for given in custom_ops if several else () if custom_ops is None else (custom_ops,):
        if not isinstance(given, str | os.PathLike):
            raise UsageError(
                f"custom_ops= takes the path of a shared library, or a list of them, not {given!r}."
            )
        paths.append(Path(os.path.expanduser(given)).absolute())
        if not os.path.isfile(paths[-1]):
            raise SetupError(f"There is no custom-op library {given}.")
    return tuple(dict.fromkeys(map(str, paths)))
