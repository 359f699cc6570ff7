"""Other builds of ONNX Runtime, each in a folder of its own, so none overwrites another."""

import importlib.machinery
import importlib.metadata
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from gdebug.errors import SetupError, UsageError, suggestion
from gdebug.files import writing

INSTALLED = "installed"
NO_RUNTIME = (
    "ONNX Runtime is not installed, so only onnxscript optimizes and nothing can run. "
    "Add it with `gdebug runtimes add cpu` or `pip install onnxruntime`."
)
_BUILDS = {
    "cpu": ("onnxruntime",),
    "cuda": ("onnxruntime-gpu[cuda,cudnn]",),
    "webgpu": ("onnxruntime", "onnxruntime-ep-webgpu"),
    "openvino": ("onnxruntime-openvino",),
    "training": ("onnxruntime-training-cpu",),
}
PROVIDERS = {"cuda": "cuda", "tensorrt": "cuda", "webgpu": "webgpu", "openvino": "openvino"}
"""device → the build that has it"""
_LAST_TRAINING = "1.19.2"
_LAST_CUDA_12 = "1.26.0"
_NO_WHEEL = (
    f"onnxruntime-training ended at {_LAST_TRAINING}, which has wheels only for Python up to 3.12 "
    'on x86-64 Linux and Windows. target="torch" shows training graphs on any Python.'
)
_ALIASES = {"onnxruntime": "cpu", "onnxruntime-gpu": "cuda", "gpu": "cuda"}
_ALIASES |= {"onnxruntime-openvino": "openvino"}
_ALIASES |= dict.fromkeys(("onnxruntime-training", "onnxruntime-training-cpu"), "training")


@dataclass(frozen=True)
class Runtime:
    name: str
    package: str
    version: str
    folder: Path | None
    """None for the build in the user's own environment."""

    @property
    def trains(self) -> bool:
        return "training" in self.package

    @property
    def kind(self) -> str:
        """What it was added as."""
        return self.name.partition("-")[0]

    @property
    def is_plain(self) -> bool:
        """Its package is known, and is made for no provider."""
        return self.version != "unknown" and (self.package == "onnxruntime" or self.trains)


def home() -> Path:
    return Path(os.environ.get("GDEBUG_HOME") or platformdirs.user_data_dir("gdebug")).joinpath(
        "runtimes", f"python{sys.version_info.major}.{sys.version_info.minor}"
    )


def _describe(name: str, site: Path, folder: Path | None) -> Runtime:
    # By file name: reading the metadata of every package would delay each opening.
    for found in map(importlib.metadata.PathDistribution, site.glob("onnxruntime*-info")):
        package = (found.name or "").replace("_", "-")
        if re.fullmatch(r"onnxruntime(-(?!ep-|genai|extensions).*)?", package):
            return Runtime(name, package, found.version, folder)
    return Runtime(name, "onnxruntime", "unknown", folder)


def available() -> list[Runtime]:
    """The environment's own build first, then the added ones."""
    spec = importlib.util.find_spec("onnxruntime")
    own = [_describe(INSTALLED, Path(spec.origin).parents[1], None)] if spec and spec.origin else []
    folders = sorted(path.parent for path in home().glob("[!.]*/onnxruntime"))
    return own + [_describe(folder.name, folder, folder) for folder in folders]


def added_devices() -> list[str]:
    return list(dict.fromkeys(r.kind for r in available() if r.kind in PROVIDERS))


def how_to_add(device: str) -> str:
    if device in PROVIDERS:
        return (
            f"`gdebug runtimes add {PROVIDERS[device]}` brings a build with it, and leaves your "
            "own installation alone."
        )
    return (
        "Put a build that has it into a folder with `pip install --no-deps --target FOLDER`, and "
        "pass runtime=FOLDER."
    )


def _named(name: str, runtimes: list[Runtime]) -> Runtime | None:
    """By its name or, where only one fits, by its package, its build or its version."""

    def spellings(runtime: Runtime) -> set[str]:
        builds = (runtime.package, runtime.kind)
        joined = (f"{build}{sign}{runtime.version}" for build in builds for sign in ("==", "-"))
        return {*builds, *joined, runtime.version}

    exact = [runtime for runtime in runtimes if runtime.name == name]
    near = [runtime for runtime in runtimes if name in spellings(runtime)]
    found = exact or [runtime for runtime in near if runtime.folder] or near
    return found[0] if len(found) == 1 else None


def choose(wanted: str | os.PathLike[str] | None, device: str = "cpu") -> Runtime | None:
    """The runtime that was asked for, else the one that suits the device. None if there is none."""
    runtimes = available()
    if wanted is None:
        added = [r for r in runtimes if r.kind == PROVIDERS.get(device.partition(":")[0])]
        return next(iter(added + sorted(runtimes, key=lambda r: bool(r.folder and r.trains))), None)
    if not isinstance(wanted, str | os.PathLike):
        raise UsageError(f"runtime= takes a name or a folder, not {type(wanted).__name__}.")
    if found := _named(str(wanted), runtimes):
        return found
    folder = Path(wanted).expanduser().resolve()
    if (folder / "onnxruntime").is_dir():
        return _describe(folder.name, folder, folder)
    if folder.is_dir():
        raise SetupError(
            f"{folder} holds no ONNX Runtime. Put one there with "
            f"`pip install --no-deps --target {folder} onnxruntime==VERSION`."
        )
    names = [runtime.name for runtime in runtimes]
    raise SetupError(
        f'There is no runtime "{wanted}", and no such folder. There is: '
        f"{', '.join(names) or 'none'}.{suggestion(wanted, names)} "
        "`gdebug runtimes add cpu==VERSION` adds one."
    )


def choose_training(wanted: str | os.PathLike[str] | None) -> Runtime:
    """The runtime that was asked for if it is a training build, else the one that is there."""
    asked = None if wanted in (None, "training") else choose(wanted)
    found = next(
        (runtime for runtime in ([asked] if asked else available()) if runtime.trains), None
    )
    if found is None and sys.version_info >= (3, 13):
        raise SetupError(_NO_WHEEL)
    if found is None:
        what = f"{wanted} is not one" if asked else "none is installed"
        raise SetupError(
            f"A training graph for ONNX needs ONNX Runtime's training build, and {what}. Add it "
            'with `gdebug runtimes add training`, or use target="torch", which needs nothing more.'
        )
    return found


def add(request: str) -> Runtime:
    """Install one of the builds, with `==VERSION` or the newest."""
    build, _, version = request.partition("==")
    build = _ALIASES.get(build, build)
    if build not in _BUILDS or not re.fullmatch(r"(\d[\w.]*)?", version):
        raise UsageError(
            f'Cannot add "{request}". Give {", ".join(_BUILDS)}, alone or with a version, '
            f"as in cpu==1.19.2.{suggestion(build, _BUILDS) if build not in _BUILDS else ''}"
        )
    target = home() / (f"{build}-{version}" if version else build)
    if not (target / "onnxruntime").is_dir():
        main, *others = _BUILDS[build]
        if build == "training" and sys.version_info >= (3, 13):
            raise SetupError(_NO_WHEEL)
        version = version or _suitable_version(build)
        packages = [f"{main}=={version}" if version else main, *others]
        with writing(home()):
            home().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home(), prefix=".adding-") as scratch:
                _install(packages, Path(scratch, "site"), with_libraries=build == "cuda")
                Path(scratch, "site").rename(target)  # whole or not at all
    return _describe(target.name, target, target)


def _suitable_version(build: str) -> str:
    """Empty for the newest."""
    if build == "cuda" and not _runs_cuda_13():
        return _LAST_CUDA_12
    return _LAST_TRAINING if build == "training" else ""


def _runs_cuda_13() -> bool:
    """True too where no card answers: the build may be meant for another machine."""

    def lowest(field: str, pattern: str) -> float:
        query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
        try:
            answer = subprocess.check_output(query, text=True, errors="replace", timeout=30)
        except (OSError, subprocess.SubprocessError):
            return math.inf
        return min(map(float, re.findall(pattern, answer, re.MULTILINE)), default=math.inf)

    return lowest("driver_version", r"^\d+") >= 580 and lowest("compute_cap", r"^\d+\.\d+") >= 7.5


def _install(packages: list[str], target: Path, with_libraries: bool) -> None:
    # `importlib.util.find_spec` would make setuptools take this process for pip, and then fail.
    if importlib.machinery.PathFinder.find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    elif uv := shutil.which("uv"):
        command = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise SetupError("Adding a runtime needs pip or uv, and neither is installed.")
    command += ["--target", str(target), *([] if with_libraries else ["--no-deps"]), *packages]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        reason = "\n".join(done.stderr.strip().splitlines()[-2:])
        hint = f"\n{_NO_WHEEL}" if "training" in packages[0] and "No matching" in reason else ""
        raise SetupError(f"Could not install {' and '.join(packages)}:\n{reason}{hint}")


def remove(name: str) -> Runtime:
    added = [runtime for runtime in available() if runtime.folder]
    runtime = _named(name, added)
    if runtime is None or runtime.folder is None:
        names = [runtime.name for runtime in added]
        raise UsageError(
            f'"{name}" is not a runtime that gdebug added. It added: {", ".join(names) or "none"}.'
        )
    with writing(runtime.folder):
        shutil.rmtree(runtime.folder)
    return runtime
