"""The kernel's end of the quantizer: its arguments, its worker, and the models that it made."""

import copy
import os
import re
import weakref
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from gdebug.backends.onnx.model import protos
from gdebug.backends.onnx.model.normalize import normalize
from gdebug.backends.onnx.model.source import ModelFile
from gdebug.backends.onnx.options import InferenceOptions
from gdebug.backends.onnx.ort.runtime import OnnxRuntime
from gdebug.cache import Cache, Caches
from gdebug.errors import OptimizerError, RunError, SetupError
from gdebug.progress import report
from gdebug.workers.process import Worker, WorkerSpec
from gdebug.workers.workspace import Workspace

Ranges = Mapping[str, tuple[float, float]]
RECIPES = {"int8": "dynamic", "int8-static": "static", "int4": "nbits", "fp16": "half"}
_WORKER = WorkerSpec("ONNX Runtime's quantizer", "gdebug.backends.onnx.precision.worker:start")
_TYPES = {"int8": "QInt8", "uint8": "QUInt8"}
_INFINITE = "scale issue|NaN|not finite"
_IF_INFINITE = (
    " A value may be infinite on the calibration samples, as an attention mask is. Leave it in "
    'float32 with quantize_ops=["MatMul", "Gemm", "Conv"], or with block=.'
)


class Converter:
    def __init__(self, runtime: OnnxRuntime, workspace: Workspace, caches: Caches) -> None:
        self._runtime, self._workspace = runtime, workspace
        self._models: Cache[Hashable, ModelFile] = caches.new(3)
        self._ranges: Cache[Hashable, Ranges] = caches.new(8)
        self._given_ranges: Ranges | None = None

    def with_ranges(self, ranges: Ranges) -> "Converter":
        """The same converter, which does not calibrate."""
        other = copy.copy(self)
        other._given_ranges = ranges
        return other

    @cached_property
    def _worker(self) -> Worker:
        libraries, folder = tuple(self._runtime.libraries), self._runtime.folder("cpu")
        return Worker(self._workspace, replace(_WORKER, arguments=libraries, folder=folder))

    def _call(self, doing: str, method: str, *arguments: Any) -> Any:
        report(doing.capitalize())
        try:
            return self._worker.call(doing, method, *arguments)
        except RunError as error:
            said = (
                f"{str(error).rstrip('.')}.{_IF_INFINITE * bool(re.search(_INFINITE, str(error)))}"
            )
            raise OptimizerError(f"ONNX Runtime failed while {doing}: {said}") from None

    @cached_property
    def static_op_types(self) -> frozenset[str]:
        """Those that static quantization takes by default."""
        return frozenset(self._call("starting the quantizer", "static_op_types"))

    def ranges(self, file: ModelFile, options: InferenceOptions) -> Ranges:
        if self._given_ranges is not None:
            return self._given_ranges
        calibration, method = options.calibration, options.calibration_method
        assert calibration is not None
        if not calibration.samples:
            raise SetupError(calibration.lost)
        asked = calibration.samples, method, sorted(options.quantize_ops)
        return self._ranges.get(
            (file, calibration, method, options.quantize_ops),
            lambda: self._call(f"calibrating on {calibration}", "calibrate", file.path, *asked),
        )

    def arguments(
        self, file: ModelFile, options: InferenceOptions, keep: Collection[str]
    ) -> dict[str, Any]:
        """Of the recipe's `convert`, as literals. `keep` are nodes of `file`."""
        arguments: dict[str, Any] = {"keep": sorted(keep)}
        for name, value in options.settings_in_use().items():
            if name == "quantize_ops":
                splits = "Gemm" in value and options.precision != "int8-static"
                arguments["op_types"] = sorted(value | {"MatMul"} if splits else value)
            elif name == "calibration":
                arguments["ranges"] = dict(self.ranges(file, options))
            elif name != "calibration_method":
                arguments[name] = _TYPES[value] if name.endswith("_type") else value
        return arguments

    def converted(
        self, file: ModelFile, options: InferenceOptions, keep: frozenset[str]
    ) -> ModelFile:
        def make() -> ModelFile:
            if options.per_channel and not takes_channels(file, options):
                raise OptimizerError(
                    "Static quantization per channel needs a model of opset 13 or later. Export it "
                    "for that, or set per_channel=False."
                )
            arguments = self.arguments(file, options, keep)
            made = ModelFile(ModelProto(), file.workspace, file.weights)
            target = file.workspace.new_path(".onnx")
            weights = Path(f"{target}.data")
            weakref.finalize(made, _remove, os.getpid(), weights)
            try:
                doing = f"converting the model to {options.precision}"
                recipe = RECIPES[str(options.precision)]
                self._call(doing, "convert", recipe, file.path, str(target), arguments)
                made.model = ModelProto.FromString(target.read_bytes())
            except BaseException:
                weights.unlink(missing_ok=True)  # the traceback would keep its owner alive
                raise
            finally:
                target.unlink(missing_ok=True)
            normalize(made.model)
            return made

        key = file, options.precision, tuple(options.settings_in_use().items()), keep
        return self._models.get(key, make)

    def float16_nodes(self, file: ModelFile, keep: Collection[str]) -> ModelProto:
        """With a stand-in for each large weight, whose doc string names it."""
        data = self._worker.call("converting the model", "convert_nodes", file.path, list(keep))
        model: ModelProto = ModelProto.FromString(data)
        return model


def takes_channels(file: ModelFile, options: InferenceOptions) -> bool:
    return options.precision != "int8-static" or protos.opset_of(file.model) >= 13


def _remove(owner: int, path: Path) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
