"""The execution providers of a build, and its plugins, by their names as devices."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any

import onnxruntime as ort

from gdebug.backend.config import device_name
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.errors import SetupError

CPU = "CPUExecutionProvider"
_PLUGIN = "onnxruntime_ep_"
_NO_HARDWARE = {
    "webgpu": "found no graphics adapter. Install a Vulkan driver; docs/devices.md shows how to "
    "use a software adapter."
}


@functools.cache
def built_in() -> dict[str, str]:
    """device → provider. It is first asked before any plugin has joined the build's list."""
    return {device_name(name): name for name in ort.get_available_providers()}


def plugins() -> list[str]:
    """The devices that packages such as onnxruntime-ep-webgpu bring."""
    packages = (
        path for folder in sys.path for path in Path(folder).glob(f"{_PLUGIN}*/__init__.py")
    )
    return sorted({path.parent.name.removeprefix(_PLUGIN) for path in packages})


def of_any_build() -> list[str]:
    return [device_name(name) for name in ort.get_all_providers()]


def device_of(provider: str, asked: str) -> str:
    kind = device_name(provider)
    return asked if asked.partition(":")[0] == kind else kind


@functools.cache
def _plugin_devices(kind: str) -> list[Any]:
    if not hasattr(ort, "register_execution_provider_library"):
        raise SetupError(
            f"ONNX Runtime {ort.__version__} is too old for the {kind} plugin. "
            "`gdebug runtimes add` brings a newer build."
        )
    try:
        plugin = importlib.import_module(_PLUGIN + kind)
        ort.register_execution_provider_library(kind, plugin.get_library_path())
    except Exception as error:
        raise SetupError(f"The {kind} plugin does not load: {error}") from None
    return [device for device in ort.get_ep_devices() if device_name(device.ep_name) == kind]


@functools.cache
def _load_cuda_libraries() -> None:
    if "cuda" in built_in() and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()


def select(options: Any, settings: SessionSettings) -> list[Any] | None:
    """The providers to name beside `options`. A plugin goes into the options themselves."""
    kind, _, index = settings.device.partition(":")
    if kind == "cpu":
        return [CPU]
    own = dict(settings.provider_options)
    if kind in built_in():
        _load_cuda_libraries()
        card = {"device_id": index or "0"} if kind == "cuda" else {}
        return [(built_in()[kind], card | own), CPU]
    if not (found := _plugin_devices(kind)):
        lack = _NO_HARDWARE.get(kind, "found no hardware that its plugin can use.")
        raise SetupError(f'device="{kind}" {lack}')
    options.add_provider_for_devices(found[:1], own)
    return None
