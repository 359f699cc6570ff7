"""What the tools under gdebug do by themselves, to tell their growth from gdebug's own."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Operations = Iterator[tuple[str, Callable[[], object]]]
PLAIN = "plain "


def _feeds(model: onnx.ModelProto) -> dict[str, Any]:
    (given,) = model.graph.input
    shape = [dim.dim_value or 4 for dim in given.type.tensor_type.shape.dim]
    return {given.name: np.ones(shape, np.float32)}


def runtime_alone(path: Path) -> Operations:
    import onnxruntime as ort

    model = onnx.load(path)

    def run(optimizes: bool, profiles: bool = False) -> None:
        options = ort.SessionOptions()
        options.enable_profiling = profiles
        options.profile_file_prefix = str(path.parent / "profile")
        if not optimizes:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        session.run(None, _feeds(model))
        session.end_profiling()

    yield PLAIN + "ONNX Runtime, a session and a run", lambda: run(optimizes=True)
    yield PLAIN + "ONNX Runtime, not optimizing", lambda: run(optimizes=False)
    yield PLAIN + "ONNX Runtime, profiling", lambda: run(optimizes=True, profiles=True)


def quantizers_alone(path: Path) -> Operations:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def __init__(self) -> None:
            self._samples = iter([_feeds(onnx.load(path))])

        def get_next(self) -> Any:
            return next(self._samples, None)

    target = path.with_name("quantized.onnx")
    yield PLAIN + "quantize_static", lambda: quantization.quantize_static(path, target, Reader())
    yield PLAIN + "quantize_dynamic", lambda: quantization.quantize_dynamic(path, target)


def torch_alone(module: Any, x: Any, folder: Path) -> Operations:
    import torch

    programs: list[Any] = []
    yield PLAIN + "torch.export", lambda: programs.append(torch.export.export(module, (x,)))
    yield PLAIN + "torch.export.save", lambda: torch.export.save(programs[0], folder / "plain.pt2")
    yield PLAIN + "PyTorch, a training step", lambda: module(x).backward()
