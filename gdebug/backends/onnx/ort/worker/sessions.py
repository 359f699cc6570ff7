"""Building an ONNX Runtime session from plain settings, on the device that was asked for."""

import contextlib
import errno
import functools
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.settings import LEVELS, ORDERS, SessionSettings
from gdebug.backends.onnx.ort.worker.values import is_plain_tensor, to_feed, to_python
from gdebug.errors import GdebugError, OptimizerError, SetupError

LOG = Path(os.devnull)
LIBRARIES: tuple[str, ...] = ()
KEPT: dict[str, Any] = {}
_FAILED_WRITE = "Failed to write|Protobuf serialization failed|No space left|File too large"
_ADVICE = {
    "is not a registered function/op": "If it is a custom op, name its library with custom_ops= "
    "or --custom-ops.",
    "Current official support for domain|Unsupported model IR version": "The model is newer than "
    f"ONNX Runtime {ort.__version__}: export it for an older opset, or add a newer build with "
    "`gdebug runtimes add`.",
}
_CUDA_ADVICE = (
    "`gdebug runtimes add cuda` brings a build that suits the driver, with its CUDA libraries. "
    "Builds after cuda==1.26.0 need driver 580 and a Turing card or newer, and builds before 1.21 "
    "use the system's libraries."
)
_CPU, _CUDA, _WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
_DEVICES = {_CPU: "cpu", _CUDA: "cuda", _WEBGPU: "webgpu"}


def device_of(provider: str, asked: str) -> str:
    kind = _DEVICES.get(provider, provider)
    return asked if asked.partition(":")[0] == kind else kind


def about() -> dict[str, Any]:
    providers = ort.get_available_providers()
    webgpu = _WEBGPU in providers or importlib.util.find_spec("onnxruntime_ep_webgpu")
    trains = hasattr(ort.capi._pybind_state, "TrainingAgent")
    return {
        "version": ort.__version__,
        "devices": ["cpu", *["cuda"] * (_CUDA in providers), *["webgpu"] * bool(webgpu)],
        "levels": [k for k, name in LEVELS.items() if hasattr(ort.GraphOptimizationLevel, name)],
        "orders": [key for key in ORDERS if key != "memory_efficient" or trains],
    }


@functools.cache
def _webgpu_devices() -> list[Any]:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise SetupError(
            'device="webgpu" needs ONNX Runtime\'s WebGPU plugin: run `gdebug runtimes add webgpu` '
            "or `pip install onnxruntime-ep-webgpu`."
        ) from None
    if not hasattr(ort, "register_execution_provider_library"):
        raise SetupError(
            f"ONNX Runtime {ort.__version__} is too old for the WebGPU plugin: "
            "run `gdebug runtimes add webgpu`."
        )
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == _WEBGPU]


@functools.cache
def _load_cuda() -> None:
    if _CUDA not in ort.get_available_providers():
        raise SetupError(
            'device="cuda" needs the CUDA build of ONNX Runtime: run `gdebug runtimes add cuda`, '
            "which brings its CUDA libraries and leaves your own installation alone."
        )
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


def _register(options: Any, library: str) -> None:
    try:
        options.register_custom_ops_library(library)
    except Exception as error:
        raise SetupError(
            f"{library} does not load as a custom-op library: {readable(error)}"
        ) from None


def check_libraries() -> None:
    options_for(SessionSettings())


def options_for(settings: SessionSettings) -> tuple[Any, list[Any] | None]:
    """Session options, and the providers to name beside them."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    for library in LIBRARIES:
        _register(options, library)
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[settings.level])
    options.execution_order = getattr(ort.ExecutionOrder, ORDERS[settings.order])
    kind, _, index = settings.device.partition(":")
    if kind == "cuda":
        _load_cuda()
        return options, [(_CUDA, {"device_id": int(index or 0)}), _CPU]
    if kind == "webgpu" and _WEBGPU in ort.get_available_providers():
        return options, [_WEBGPU, _CPU]
    if kind == "webgpu":
        if not _webgpu_devices():
            raise SetupError(
                'device="webgpu" found no graphics adapter. Install a Vulkan driver; '
                "docs/devices.md shows how to use a software adapter."
            )
        options.add_provider_for_devices(_webgpu_devices()[:1], {})
        return options, None
    return options, [_CPU]


def build(model: str | bytes, settings: SessionSettings, options: Any, providers: Any) -> Any:
    try:
        session = ort.InferenceSession(
            model,
            options,
            providers=providers,
            disabled_optimizers=set(settings.disabled),
            enable_fallback=0,
        )
    except Exception as error:
        if re.search(_FAILED_WRITE, str(error)):
            raise disk_full() from None
        advice = (text for sign, text in _ADVICE.items() if re.search(sign, str(error)))
        raise OptimizerError(f"{readable(error).rstrip('.')}. {next(advice, '')}".strip()) from None
    session.disable_fallback()
    if settings.device not in (device_of(p, settings.device) for p in session.get_providers()):
        raise SetupError(
            f'ONNX Runtime could not start on "{settings.device}" and would run on the CPU. Check '
            f"the driver and that the device exists. It said: {_last_complaint()}"
            + _advice_for(settings.device)
        )
    return session


def _advice_for(device: str) -> str:
    return f"\n{_CUDA_ADVICE}" if device.startswith("cuda") else ""


def disk_full() -> OSError:
    """ONNX Runtime does not tell why a write failed, and often not even that it did."""
    return OSError(errno.ENOSPC, "the disk is full, or a quota is used up")


def _last_complaint() -> str:
    lines = re.sub(r"\x1b\[[\d;]*m", "", read_log()).strip().splitlines()
    errors = [line for line in lines if "[E:" in line] or lines or [""]
    return errors[-1].rpartition(" with error: ")[2][-400:]


def check_device(model: bytes, device: str) -> None:
    settings = SessionSettings(device=device)
    try:
        with fresh_log():
            build(model, settings, *options_for(settings))
    except OptimizerError as error:
        problem = f'"{device}" does not start; check its driver. {error}'
        raise SetupError(problem + _advice_for(device)) from None


@contextlib.contextmanager
def fresh_log() -> Iterator[None]:
    """ONNX Runtime logs to file descriptor 2, which the kernel pointed at `LOG`."""
    os.ftruncate(2, 0)
    yield


def read_log() -> str:
    return LOG.read_bytes().replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows


def run_whole(session: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """One run with its results on the host, so a device has finished when this returns."""
    names = [output.name for output in session.get_outputs()]
    ends = (*session.get_inputs(), *session.get_outputs())
    if all(is_plain_tensor(end.type) for end in ends):
        feeds = {name: to_feed(data, as_ort=True) for name, data in inputs.items()}
        results = session.run_with_ort_values(names, feeds)
    else:
        results = session.run(names, {name: to_feed(data) for name, data in inputs.items()})
    return {name: to_python(r, copy=True) for name, r in zip(names, results, strict=True)}


def run_model(
    key: str, model: str, settings: SessionSettings, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """The session is built on the first call for its key, and kept until that is freed."""
    with fresh_log():
        if key not in KEPT:
            ort.set_seed(0)
            options, providers = options_for(settings)
            # Or its threads would spin on while the kernel or another session needs the cores.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            KEPT[key] = build(model, settings, options, providers)
        return run_whole(KEPT[key], inputs)


def placements(model: str, settings: SessionSettings) -> dict[str, str] | None:
    """node → device as a whole session assigns them, or None if this build cannot tell."""
    options, providers = options_for(settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        parts = build(model, settings, options, providers).get_provider_graph_assignment_info()
    except (AttributeError, GdebugError):
        return None
    return {
        node.name: device_of(part.ep_name, settings.device)
        for part in parts
        for node in part.get_nodes()
    }
