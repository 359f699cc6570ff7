"""The entry point of the worker that quantizes. It needs onnx beside ONNX Runtime, so it is not the
one that runs models."""

import functools
import importlib
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_model, uses_external_data

from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.importing import import_runtime
from gdebug.errors import SetupError
from gdebug.workers.serve import Service

_METHODS = {"minmax": "MinMax", "entropy": "Entropy", "percentile": "Percentile"}


def _recipe(name: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.recipes.{name}")
    except ImportError as error:
        raise SetupError(
            f"The quantizer of this ONNX Runtime build does not import: {error}. "
            "Install what it lacks, or add a newer build with `gdebug runtimes add cpu`."
        ) from None


def convert(recipe: str, source: str, target: str, arguments: Mapping[str, Any]) -> None:
    _recipe(recipe).convert(onnx.load(source), target, **arguments, external_data=True)


def static_op_types() -> list[str]:
    static = _recipe("static")
    return [*static.QDQRegistry, *static.QLinearOpsRegistry]


class _Reader:
    def __init__(self, sample: Mapping[str, Any]) -> None:
        self.get_next = functools.partial(next, iter([sample]), None)


def calibrate(
    source: str, samples: Sequence[Mapping[str, Any]], method: str, op_types: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """The range of each activation."""
    static = _recipe("static")
    from onnxruntime.quantization import create_calibrator

    with tempfile.TemporaryDirectory() as folder:
        calibrator = create_calibrator(
            Path(source),
            op_types or static_op_types(),
            os.path.join(folder, "augmented.onnx"),
            static.CalibrationMethod[_METHODS[method]],
            use_external_data_format=True,
        )
        for sample in samples:  # at once, a histogram would hold them all, and need equal shapes
            calibrator.collect_data(_Reader(sample))
        found = calibrator.compute_data()
    ends = {name: found[name].range_value for name in sorted(found)}
    return {name: (low.item(), high.item()) for name, (low, high) in ends.items()}


@functools.lru_cache(maxsize=1)
def _without_weights(source: str) -> bytes:
    model = onnx.load(source, load_external_data=False)
    _recipe("half").prepare(model)
    for tensor in model.graph.initializer:
        if uses_external_data(tensor) and tensor.data_type == onnx.TensorProto.FLOAT:
            name = tensor.name
            tensor.CopyFrom(onnx.helper.make_tensor(name, tensor.data_type, [1], [0.0]))
            tensor.doc_string = f"stands for {name}"
    load_external_data_for_model(model, os.path.dirname(source))
    return bytes(model.SerializeToString())


def convert_nodes(source: str, keep: list[str]) -> bytes:
    """The float16 model with a stand-in for each large weight, which takes no time to convert."""
    model = onnx.ModelProto.FromString(_without_weights(source))
    _recipe("half").to_float16(model, keep)
    return bytes(model.SerializeToString())


def start(log: Path, *libraries: str) -> Service:
    ort = import_runtime()
    tempfile.tempdir = str(log.parent)  # so that what a killed worker leaves goes with the session
    logging.disable(logging.WARNING)
    ort.set_default_logger_severity(3)
    plain = ort.SessionOptions

    def with_libraries() -> Any:
        options = plain()
        for library in libraries:
            options.register_custom_ops_library(library)
        return options

    if libraries:  # the calibrator builds its own session
        ort.SessionOptions = with_libraries

    def describe(error: BaseException) -> str:
        return f"{type(error).__name__}: {readable(error)}"

    functions = convert, calibrate, convert_nodes, static_op_types
    return Service({function.__name__: function for function in functions}, describe)
