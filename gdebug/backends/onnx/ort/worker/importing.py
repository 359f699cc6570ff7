"""Importing ONNX Runtime, as every worker that uses it does first."""

import os
import sys
from typing import Any


def import_runtime() -> Any:
    """Without telemetry, and without the training build's Python half, which needs an old
    PyTorch."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import
    modules: dict[str, Any] = sys.modules
    modules["onnxruntime.training"] = None
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime
