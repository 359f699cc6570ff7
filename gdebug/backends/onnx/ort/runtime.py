"""The ONNX Runtime of one session: which build, on which devices, in which workers."""

import platform
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, helper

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
    logging_methods=("optimize", "list_passes"),
    log_noise=r"\[I:",
)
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


def _trivial_model() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "trivial", [x], [y])
    model = ModelProto(graph=graph, ir_version=8, opset_import=[helper.make_opsetid("", 14)])
    return bytes(model.SerializeToString())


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
        self._checked = {"cpu"}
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

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self.worker(self._first_device).call("starting", method, *arguments)

    def from_ort(self, source: Path, target: Path) -> None:
        arguments = str(source), SessionSettings(), str(target), None
        self.worker(self._first_device).call("reading the .ort file", "save", *arguments)

    @cached_property
    def about(self) -> Mapping[str, Any]:
        if not self.is_installed:
            return {"version": None, "devices": ["cpu"], "levels": ["all"], "orders": ["default"]}
        about = self._ask("about")
        added = {build.name.partition("-")[0] for build in installs.available()}
        more = [] if self._wanted else [d for d in ("cuda", "webgpu") if d in added]
        return {**about, "devices": list(dict.fromkeys(about["devices"] + more))}

    def choices(self) -> Mapping[str, Sequence[str]]:
        return {key: self.about[f"{key}s"] for key in ("device", "level", "order")}

    def versions(self) -> Mapping[str, str]:
        return {
            "onnxruntime": self.about["version"] or "not installed",
            **{name: version(name) for name in ("onnx", "onnxscript", "numpy")},
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }

    @cached_property
    def passes(self) -> Sequence[PassInfo]:
        if not self.is_installed:
            return []
        return runtime_passes.listed(
            *self._ask("list_passes", _trivial_model(), self._first_device)
        )

    def device(self, device: str) -> str:
        """The device normalized, once it is known to start."""
        device = device.removesuffix(":0")
        if not re.fullmatch(r"cpu|webgpu|cuda(:\d+)?", device):
            raise UsageError(
                f'There is no device "{device}". ONNX Runtime runs on cpu, cuda, cuda:N or webgpu.'
                + suggestion(device, ("cpu", "cuda", "webgpu"))
            )
        if device not in self._checked:
            self.worker(device).call(f"starting {device}", "check_device", _trivial_model(), device)
            self._checked.add(device)
        return device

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
