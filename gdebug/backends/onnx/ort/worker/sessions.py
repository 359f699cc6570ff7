"""Building an ONNX Runtime session from plain settings, on the device that was asked for."""

import contextlib
import errno
import os
import re
import timeit
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.providers import (
    built_in,
    device_of,
    of_any_build,
    plugins,
    select,
)
from gdebug.backends.onnx.ort.worker.settings import LEVELS, ORDERS, SessionSettings
from gdebug.backends.onnx.ort.worker.values import is_plain_tensor, to_feed, to_python
from gdebug.errors import OptimizerError, SetupError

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


def about() -> dict[str, Any]:
    trains = hasattr(ort.capi._pybind_state, "TrainingAgent")
    return {
        "version": ort.__version__,
        "devices": list(dict.fromkeys(["cpu", *built_in(), *plugins()])),
        "built_in": built_in(),
        "of_any_build": of_any_build(),
        "levels": [k for k, name in LEVELS.items() if hasattr(ort.GraphOptimizationLevel, name)],
        "orders": [key for key in ORDERS if key != "memory_efficient" or trains],
    }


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
    return options, select(options, settings)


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
            f"the driver, the options and that the device exists. It said: {_last_complaint()}"
            + advice_for(settings.device)
        )
    return session


def advice_for(device: str) -> str:
    return f"\n{_CUDA_ADVICE}" if device.startswith("cuda") else ""


def disk_full() -> OSError:
    """ONNX Runtime does not tell why a write failed, and often not even that it did."""
    return OSError(errno.ENOSPC, "the disk is full, or a quota is used up")


def _last_complaint() -> str:
    lines = re.sub(r"\x1b\[[\d;]*m", "", read_log()).strip().splitlines()
    errors = [line for line in lines if "[E:" in line] or lines or [""]
    text = errors[-1].rpartition(" with error: ")[2]
    return readable(Exception(re.sub(r"^\S+ \S+ \[[EWI]:.*?\] ", "", text)))[-400:]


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


def build_unspinning(model: str, settings: SessionSettings) -> Any:
    """Its threads do not spin on while the kernel or another session needs the cores."""
    options, providers = options_for(settings)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return build(model, settings, options, providers)


def _kept(key: str, model: str, settings: SessionSettings) -> Any:
    """The session is built on the first call for its key, and kept until that is freed."""
    if key not in KEPT:
        ort.set_seed(0)
        KEPT[key] = build_unspinning(model, settings)
    return KEPT[key]


def run_model(
    key: str, model: str, settings: SessionSettings, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    with fresh_log():
        return run_whole(_kept(key, model, settings), inputs)


def time_model(
    key: str, model: str, settings: SessionSettings, inputs: Mapping[str, Any], runs: int
) -> float:
    with fresh_log():
        session = _kept(key, model, settings)
        return min(timeit.repeat(lambda: run_whole(session, inputs), number=1, repeat=runs))
