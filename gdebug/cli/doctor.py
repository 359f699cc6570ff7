"""`gdebug doctor`: what is installed, and whether it works."""

import platform
import shutil
import warnings
from importlib import metadata
from pathlib import Path

import gdebug
from gdebug.backends.onnx.ort import installs
from gdebug.errors import GdebugError
from gdebug.examples import small_cnn
from gdebug.session import engine_of
from gdebug.tables import Row, Table

_OPTIONAL = {
    "torch": "for PyTorch models: pip install torch",
    "jupyterlab": "for the `gdebug` command: pip install jupyterlab",
}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _try_runtime(runtime: installs.Runtime) -> tuple[Row, bool]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            gdebug.debug(small_cnn(), runtime=runtime.name) as session,
        ):
            session.run().resume()
            devices = []
            own = engine_of(session).snapshot().backend.info.choices()["device"][1:]
            for device in () if runtime.trains else dict.fromkeys(("cuda", "webgpu", *own)):
                try:
                    session.configure(device=device)
                    devices.append(Row((device, "ok", "")))
                except GdebugError as error:
                    devices.append(Row((device, "missing", str(error)[:300])))
            note = f"{runtime.package} {runtime.version}, {len(session.passes)} passes"
            return Row((f"runtime {runtime.name}", "ok", note), devices), True
    except GdebugError as error:
        return Row((f"runtime {runtime.name}", "broken", str(error)[:300])), False


def examine() -> tuple[Table, bool]:
    """The findings, and whether nothing is broken. A missing optional part is not broken."""
    rows = [Row(("python", "ok", platform.python_version()))]
    for package in ("onnx", "onnxscript", "anywidget", *_OPTIONAL):
        version = _version(package)
        rows.append(
            Row((package, "ok" if version else "missing", version or _OPTIONAL.get(package)))
        )
    is_built = Path(__file__).parents[1].joinpath("ui", "static", "widget.js").exists()
    rows.append(
        Row(
            ("front end", "ok" if is_built else "broken", "" if is_built else "run `make frontend`")
        )
    )
    dot = shutil.which("dot")
    rows.append(
        Row(
            (
                "graphviz",
                "ok" if dot else "missing",
                dot or "for SVG and PNG files: install Graphviz",
            )
        )
    )
    tried = [_try_runtime(runtime) for runtime in installs.available()]
    rows += [row for row, _ in tried] or [Row(("onnxruntime", "missing", installs.NO_RUNTIME))]
    if not any(runtime.trains for runtime in installs.available()):
        rows.append(Row(("training build", "missing", "optional: gdebug runtimes add training")))
    clashes = _version("onnxruntime") and _version("onnxruntime-gpu")
    notes = [
        "onnxruntime and onnxruntime-gpu overwrite each other. Uninstall both, then install one."
    ]
    table = Table(
        f"gdebug {gdebug.__version__}",
        ("part", "state", "detail"),
        rows,
        notes=notes if clashes else [],
    )
    return table, is_built and all(works for _, works in tried)
