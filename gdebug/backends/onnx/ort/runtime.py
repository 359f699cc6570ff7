"""The ONNX Runtime of one session: which build, on which devices, in which workers."""

import platform
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, helper

from gdebug.backend.config import device_name
from gdebug.backend.optimized import PassInfo
from gdebug.backends.onnx.ort import installs
from gdebug.backends.onnx.ort import passes as runtime_passes
from gdebug.backends.onnx.ort.worker.settings import LEVELS, ORDERS, SessionSettings
from gdebug.errors import SetupError, UsageError, suggestion
from gdebug.workers.process import Worker, WorkerSpec
from gdebug.workers.workspace import Workspace

_WORKER = WorkerSpec(
    "ONNX Runtime",
    "gdebug.backends.onnx.ort.worker.service:start",
    logging_methods=("optimize", "optimize_in_place", "list_passes", "assignment"),
    log_noise=r"\[I:",
)
_REMOTE = "azure"
"""It is in every plain build, and takes no node."""
_PROBE_NODES = 64  # a provider may refuse a partition for being small
_SPELLINGS = {
    **{name.lower(): key for key, name in (LEVELS | ORDERS).items()},
    **dict(zip(("0", "1", "2", "3", "99"), LEVELS, strict=True)),
    **dict.fromkeys(("none", "off", "disabled", "disable_all"), "disable"),
}


def _keys_in(method: str, result: Any) -> list[int]:
    if method == "run_batch":
        return [described[0] for described in result[-1].values()]
    made = (result or ()) if method == "run" else [result] if method in ("put", "move") else ()
    return [described[0] for described in made]


def _trivial_model(length: int = 1) -> bytes:
    ends = (helper.make_tensor_value_info(f"v{at}", TensorProto.FLOAT, [1]) for at in (0, length))
    nodes = [helper.make_node("Relu", [f"v{at}"], [f"v{at + 1}"]) for at in range(length)]
    graph = helper.make_graph(nodes, "trivial", [next(ends)], [next(ends)])
    model = ModelProto(graph=graph, ir_version=8, opset_import=[helper.make_opsetid("", 14)])
    return bytes(model.SerializeToString())


def _listing(settings: SessionSettings) -> tuple[str, bytes, SessionSettings]:
    """A provider's options may fit only the user's model."""
    return "list_passes", _trivial_model(), settings.plain().handed()


class OnnxRuntime:
    """Two workers for each build. One optimizes and runs whole models, and may be killed at any
    time. The other holds the tensors of stepped runs, which so outlive a crash or a cancel."""

    def __init__(
        self, workspace: Workspace, wanted: Any, device: str, libraries: Sequence[str] = ()
    ) -> None:
        self.libraries = libraries
        """Of custom ops."""
        self._workspace, self._wanted, self._first_device = workspace, wanted, device
        self._builds = {device: installs.choose(wanted, device)}
        self._workers: dict[tuple[Any, bool], Worker] = {}
        self._checked = {SessionSettings()}
        self._abouts: dict[Worker, Mapping[str, Any]] = {}
        self._passes: dict[Worker, Sequence[PassInfo]] = {}
        self._lock = threading.Lock()
        self.is_installed = self._builds[device] is not None
        if self.is_installed:
            self.worker(device).start()
        if self.is_installed and libraries:
            self.worker(device).call("loading the custom-op library", "check_libraries")

    def worker(self, device: str, stepping: bool = False) -> Worker:
        with self._lock:
            if device not in self._builds:
                self._builds[device] = installs.choose(self._wanted, device)
            build = self._builds[device]
            if build is None:
                raise SetupError(installs.NO_RUNTIME)
            if (build.folder, stepping) not in self._workers:
                spec = replace(_WORKER, arguments=tuple(self.libraries), folder=build.folder)
                spec = replace(spec, keys_in=_keys_in if stepping else None)
                self._workers[build.folder, stepping] = Worker(self._workspace, spec)
            return self._workers[build.folder, stepping]

    def folder(self, device: str) -> Path | None:
        """Where the device's build is, unless it is the environment's own."""
        self.worker(device)
        build = self._builds[device]
        return build.folder if build else None

    def from_ort(self, source: Path, target: Path) -> None:
        arguments = str(source), SessionSettings(), str(target), None
        self.worker(self._first_device).call("reading the .ort file", "save", *arguments)

    def _about(self, device: str) -> Mapping[str, Any]:
        worker = self.worker(device)
        if worker not in self._abouts:
            self._abouts[worker] = worker.call("starting", "about")
        return self._abouts[worker]

    @cached_property
    def about(self) -> Mapping[str, Any]:
        if not self.is_installed:
            return {"version": None, "devices": ["cpu"], "levels": ["all"], "orders": ["default"]}
        about = self._about(self._first_device)
        devices = [name for name in about["devices"] if name != _REMOTE]
        more = [] if self._wanted else installs.added_devices()
        return {**about, "devices": list(dict.fromkeys(devices + more))}

    def choices(self) -> Mapping[str, Sequence[str]]:
        return {key: self.about[f"{key}s"] for key in ("device", "level", "order")}

    def versions(self, with_torch: bool) -> Mapping[str, str]:
        builds = {device: build for device, build in list(self._builds.items()) if build}
        return {
            "onnxruntime": self.about["version"] or "not installed",
            **{b.package: b.version for b in builds.values() if b.package != "onnxruntime"},
            **{name: version(name) for name in ("onnx", "onnxscript", "numpy")},
            **({"torch": str(sys.modules["torch"].__version__)} if with_torch else {}),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }

    @property
    def passes(self) -> Sequence[PassInfo]:
        return self.passes_for(SessionSettings(self._first_device))

    def passes_for(self, settings: SessionSettings) -> Sequence[PassInfo]:
        if not self.is_installed:
            return []
        worker = self.worker(settings.build)
        if worker not in self._passes:
            found = worker.call("starting", *_listing(settings))
            self._passes[worker] = runtime_passes.listed(*found)
        return self._passes[worker]

    def begin_asking(self, settings: SessionSettings) -> None:
        """Send the questions that a page opens with, so that longer work can follow at once."""
        worker = self.worker(settings.build)
        if worker not in self._abouts:
            worker.begin("about")
        if worker not in self._passes:
            worker.begin(*_listing(settings))

    def source_of(self, device: str) -> tuple[installs.Runtime, str | None]:
        """Its build, and its provider's full name unless that is a plugin."""
        provider = self._about(device)["built_in"].get(device.partition(":")[0])
        build = self._builds[device]
        assert build is not None
        return build, provider

    def device(self, device: str, options: tuple[tuple[str, str], ...] = ()) -> str:
        """The device normalized, once it is known to start with these options."""
        settings = SessionSettings(device_name(device), provider_options=options)
        if settings not in self._checked:
            self._check_exists(settings.device, device)
            if settings.device == "cpu":
                raise UsageError(
                    "The CPU takes no provider_options. Name their provider with device=: "
                    f"{self._choice_of('cpu')}"
                )
            if settings.device.startswith("cuda") and "device_id" in dict(options):
                raise UsageError('Name the card as device="cuda:N", and not with device_id.')
            arguments = _trivial_model(_PROBE_NODES), settings
            self.worker(settings.device).call(f"starting {device}", "check_device", *arguments)
            self._checked.add(settings)
        return settings.device

    def _choice_of(self, device: str) -> str:
        own, build = self._about(device)["devices"], self._builds[device]
        assert build is not None
        added = [name for name in installs.added_devices() if name not in own]
        how = "without runtime=" if self._wanted else "too"
        more = f" Added builds give {', '.join(added)} {how}." if added else ""
        return f"{build.package} {build.version} has {', '.join(own)}.{more}"

    def _check_exists(self, device: str, given: str) -> None:
        about = self._about(device)
        kind = "cuda" if re.fullmatch(r"cuda:\d+", device) else device
        if kind in about["devices"]:
            return
        if kind in about["of_any_build"] or kind in installs.PROVIDERS:
            raise SetupError(
                f'device="{given}" is not in this build of ONNX Runtime: {self._choice_of(device)} '
                + installs.how_to_add(kind)
            )
        near = suggestion(kind, dict.fromkeys(about["devices"] + about["of_any_build"]))
        raise UsageError(f'There is no device "{given}". {self._choice_of(device)}{near}')

    def unused(self, device: str) -> list[str]:
        """A sentence, if a build that is made for a provider runs on the CPU."""
        if device != "cpu" or not self.is_installed:
            return []
        self.worker(device)
        build = self._builds[device]
        if build is None or build.is_plain:  # without waiting for it to start
            return []
        own = [name for name in self._about(device)["built_in"] if name not in ("cpu", _REMOTE)]
        asks = " or ".join(f'device="{name}"' for name in own)
        return [
            f"{build.package} {build.version} runs on its CPU provider here, so no result says "
            f"anything about {' or '.join(own)}. Pass {asks} to use that."
        ] * bool(own)

    def option(self, setting: str, value: object) -> str:
        """A level or an order normalized."""
        text = str(getattr(value, "name", value)).lower()
        text = _SPELLINGS.get(text, text)
        if (setting, text) in (("level", "all"), ("level", "disable"), ("order", "default")):
            return text
        known, here = LEVELS if setting == "level" else ORDERS, self.about[f"{setting}s"]
        if text not in here:
            why = "is not in this ONNX Runtime build" if text in known else "does not exist"
            raise UsageError(
                f'The {setting} "{value}" {why}. Choose {", ".join(here)}.{suggestion(text, here)}'
            )
        return text
