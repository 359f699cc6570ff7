"""onnxruntime-training's native classes, set up as ORTModule sets them up."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as native

from gdebug.backends.onnx.ort.worker import values
from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.measuring import kernel_runs, read_profile
from gdebug.backends.onnx.ort.worker.optimizing import passes_in
from gdebug.backends.onnx.ort.worker.sessions import build, fresh_log, options_for, read_log
from gdebug.backends.onnx.ort.worker.settings import STOP_GRADIENT, Building, StepRequest
from gdebug.errors import OptimizerError

Log = list[tuple[str, bool]]


def differentiate(model: bytes, building: Building) -> tuple[bytes, Log]:
    """The gradient graph, and the transformers that ran before it was derived."""
    native.register_custom_stop_gradient_edges(f"org.pytorch.aten::ATen::{STOP_GRADIENT}::", {0})
    setup = native.OrtModuleGraphBuilderConfiguration()
    setup.initializer_names, setup.initializer_names_to_train = building.weights, building.trained
    setup.build_gradient_graph, setup.loglevel = True, native.Severity.INFO
    options = native.TrainingGraphTransformerConfiguration()
    casts = options.propagate_cast_ops_config
    casts.strategy = getattr(native.PropagateCastOpsStrategy, building.cast_strategy)
    casts.level, casts.allow = building.cast_level, list(building.allow)
    for flag in building.flags:
        setattr(options, flag, True)
    builder = native.OrtModuleGraphBuilder()
    try:
        with fresh_log():
            builder.initialize(model, setup)
            builder.build(options, *([] if building.shapes is None else [building.shapes]))
        return builder.get_gradient_model(), passes_in(read_log())
    except RuntimeError as error:
        raise OptimizerError(readable(error)) from None
    finally:
        ort.set_default_logger_severity(3)


class _Agent:
    def __init__(self, step: StepRequest, tuning: Mapping[str, Any]) -> None:
        options, providers = options_for(step.settings)
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        plan = Path("plan.json").resolve()
        plan.write_text(json.dumps(step.plan))
        key = "optimization.memory_optimizer_config"
        options.add_session_config_entry(key, str(plan) if step.plan else "")
        key = "optimization.enable_memory_probe_recompute_config"
        options.add_session_config_entry(key, _probe(step.within_layers))
        for name, value in tuning.items():
            setattr(options, name, value)
        ort.set_seed(0)
        with fresh_log():
            self.session = build(step.model, step.settings, options, providers)
        self.log = passes_in(read_log())
        self._inputs = [end.name for end in self.session.get_inputs()]
        self._outputs = [end.name for end in self.session.get_outputs()]
        cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
        self.native = native.TrainingAgent(
            self.session._sess, self._inputs, [cpu], self._outputs, [cpu] * len(self._outputs), 0
        )

    def run(self, feeds: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The loss and the gradients."""
        state = native.PartialGraphExecutionState()
        losses, gradients = native.OrtValueVector(), native.OrtValueVector()
        self.native.run_forward(_vector([feeds[n] for n in self._inputs]), losses, state, None)
        loss = losses[0].numpy()
        seed = ort.OrtValue.ortvalue_from_numpy(np.ones_like(loss))
        self.native.run_backward(_vector([seed]), gradients, state)
        return loss, dict(zip(self._outputs, gradients, strict=True))


def _probe(within_layers: bool) -> str:
    return f"1:{int(within_layers)}"


def _vector(items: list[Any]) -> Any:
    vector = native.OrtValueVector()
    for item in items:
        vector.push_back(item._ortvalue)
    return vector


def _feeds(step: StepRequest) -> dict[str, Any]:
    feeds = {name: values.to_feed(data, as_ort=True) for name, data in step.inputs.items()}
    files = {file: np.memmap(file, np.uint8, "c") for file, *_ in step.stored.values()}
    for name, (file, offset, dtype, shape) in step.stored.items():
        raw = files[file].view(np.ndarray)[offset:][: values.size_in_bytes(dtype, shape)]
        feeds[name] = values.from_raw(raw, dtype, shape)
    return feeds


def _profiled(agent: _Agent, step: StepRequest, runs: int) -> list[Any]:
    """The kernels of each forward and each backward pass, in turn."""
    try:
        feeds = _feeds(step)
        for _ in range(runs):
            agent.run(feeds)
    finally:
        events = read_profile(agent.session)
    return kernel_runs(events, "cpu", "SequentialExecutor::Execute")


_PROFILED = {"enable_profiling": True, "profile_file_prefix": "profile"}


def optimize_step(step: StepRequest, run: bool) -> tuple[bytes, Log, list[Any]]:
    """The graph that a session makes of it. With `run`, the kernels of its two passes too."""
    target = Path("optimized.onnx").resolve()
    tuning = {"optimized_model_filepath": str(target), "log_severity_level": 1}
    try:
        agent = _Agent(step, tuning | (_PROFILED if run else {}))
        return target.read_bytes(), agent.log, _profiled(agent, step, 1) if run else []
    finally:
        target.unlink(missing_ok=True)


def memory_clusters(step: StepRequest) -> dict[str, tuple[str, int]]:
    """plans → the expression for the bytes that they save, and how often they apply"""
    probe, agent = _probe(step.within_layers), _Agent(step, {})  # it keeps the session alive
    return dict(agent.native.get_serialized_ortmodule_memory_stat("", probe, False)[1])


def run_step(step: StepRequest) -> tuple[Any, dict[str, Any]]:
    feeds = _feeds(step)
    loss, gradients = _Agent(step, {}).run(feeds)
    return np.array(loss), {name: np.array(value.numpy()) for name, value in gradients.items()}


def time_step(step: StepRequest, runs: int) -> tuple[float, list[float], list[Any]]:
    started = time.perf_counter()
    agent = _Agent(step, {})
    setup, feeds, seconds = time.perf_counter() - started, _feeds(step), []
    for _ in range(runs):
        started = time.perf_counter()
        agent.run(feeds)
        seconds.append(time.perf_counter() - started)
    return setup, seconds, _profiled(_Agent(step, _PROFILED), step, runs)
