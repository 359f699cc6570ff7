"""tests/matrix on each version that pyproject.toml allows: `python -m scripts.matrix [ROW ...]`.

A row is a release of ONNX Runtime, or `lowest`, `older`, `middle` or `newest`. Those four are
environments of their own, about 6 GB each, which stay in the user's cache folder.
"""

import os
import subprocess
import sys
from pathlib import Path

import platformdirs

from gdebug.backends.onnx.ort import installs

RUNTIMES = (
    *("1.19.2", "1.20.1", "1.21.1", "1.22.1", "1.23.2", "1.24.4", "1.25.1"),
    *("1.26.0", "1.27.0", "1.28.0", "1.29.0", "1.30.0", "1.31.1", "1.32.0"),
)
"""The last release of each minor version."""
_ENVIRONMENTS = {
    "lowest": ("3.11", "--resolution=lowest-direct"),
    "older": ("3.12", "torch==2.11.0"),
    "middle": ("3.12", "torch==2.14.1"),  # it has some of the private names of each neighbour
    "newest": ("3.14",),  # ONNX Runtime has no wheel for Python 3.15
}
"""The Python, which uv finds on PATH or fetches, and more arguments for the install."""
_ROOT = Path(__file__).parents[1]
_CACHE = platformdirs.user_cache_path("gdebug") / "matrix"
_PRINT_VERSIONS = """import platform, importlib.metadata as found
names = "torch", "onnxruntime", "onnx", "onnxscript", "numpy", "jupyterlab", "anywidget"
print(f"Python {platform.python_version()}", *(f"{n} {found.version(n)}" for n in names), sep=", ")
"""
_CORE = (
    "tests/matrix",
    "tests/training/test_exactness.py",
    "tests/browser/test_hosts.py::test_a_host_that_saves_links_itself_gets_the_download",
)


def _uv(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True, cwd=_ROOT)


def _environment(row: str) -> Path:
    """Its interpreter."""
    version, *more = _ENVIRONMENTS[row]
    python = _CACHE / row / "bin" / "python"
    if not python.exists():
        _uv("venv", "--clear", "--python", version, _CACHE / row)
    install = "pip", "install", "--python", python
    ours = "-r", "pyproject.toml", "--extra", "cpu", "--extra", "torch", "--extra", "lab"
    _uv(*install, "--upgrade", *more, *ours)
    _uv(*install, "pytest", "pytest-timeout", "hypothesis", "playwright")
    return python


def _versions(python: Path) -> str:
    command: list[str | Path] = [python, "-c", _PRINT_VERSIONS]
    return subprocess.check_output(command, text=True).strip()


def _passes(python: Path, runtime: str | Path, *tests: str) -> bool:
    environment = os.environ | {"GDEBUG_TEST_RUNTIME": str(runtime), "PYTHONPATH": str(_ROOT)}
    command: list[str | Path] = [python, "-m", "pytest", "-q", *tests]
    return not subprocess.run(command, cwd=_ROOT, env=environment, check=False).returncode


def _try(row: str) -> tuple[bool, str]:
    """Whether it passed, and on what."""
    if row in _ENVIRONMENTS:
        python = _environment(row)
        passed = _passes(python, installs.INSTALLED, *_CORE)
        return passed, f"{row}: {_versions(python)}"
    added = installs.add(f"cpu=={row}")
    assert added.folder
    tests = "tests/matrix/test_onnx_runtime.py", "tests/matrix/test_stages.py"
    return _passes(Path(sys.executable), added.folder, *tests), f"onnxruntime {added.version}"


def main() -> None:
    os.environ["GDEBUG_HOME"] = str(_CACHE)
    results = [_try(row) for row in sys.argv[1:] or (*RUNTIMES, *_ENVIRONMENTS)]
    for passed, name in results:
        print("passed" if passed else "FAILED", name)
    sys.exit(not all(passed for passed, _ in results))


if __name__ == "__main__":
    main()
