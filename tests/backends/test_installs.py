"""Added builds of ONNX Runtime, with stand-ins for pip, the driver and the CUDA build."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import gdebug
from gdebug.backends.onnx.ort import installs
from tests.models import chain, normal


def stand_in(folder, more=""):
    """A folder that holds the installed build, with lines added to its `__init__.py`."""
    real, package = Path(onnxruntime.__file__), folder / "onnxruntime"
    package.mkdir()
    (package / "__init__.py").write_text(
        f"__path__ = [{str(real.parent)!r}]\n{real.read_text('utf-8')}\n{more}", "utf-8"
    )
    return folder


def test_a_folders_own_numpy_is_never_used(debug, tmp_path):
    (stand_in(tmp_path) / "numpy.py").write_text("raise ImportError('another numpy')")
    x = normal(8)
    run = debug(chain(1), x, runtime=tmp_path).run().resume()
    np.testing.assert_allclose(run.value("v1"), np.sin(x), 1e-5)


def test_a_reply_that_cannot_be_read_is_no_crash(debug, tmp_path):
    only_there = "class Version(str): pass\n__version__ = Version(__version__)"
    with pytest.raises(gdebug.SetupError, match=r"cannot be read.*AttributeError.*Version"):
        debug(chain(1), runtime=stand_in(tmp_path, only_there), level="basic")


def test_cuda_that_does_not_start_names_the_builds_that_would(debug, tmp_path):
    lacks_libraries = (
        "get_available_providers = lambda: ['CUDAExecutionProvider']\n"
        "preload_dlls = lambda: None\n"
        "_Session = InferenceSession\n"
        "InferenceSession = lambda model, options, **_: _Session(model, options)"
    )
    with pytest.raises(gdebug.SetupError, match=r"runtimes add cuda.*cuda==1\.26\.0"):
        debug(chain(1), device="cuda", runtime=stand_in(tmp_path, lacks_libraries))


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("drivers", "capabilities", "asked", "version"),
    [
        ("580.65.06", "9.0", "cuda", ""),
        ("570.133.20", "9.0", "cuda", "==1.26.0"),
        ("580.65.06 580.65.06", "10.0 7.0", "cuda", "==1.26.0"),
        ("570.133.20", "9.0", "cuda==1.30.0", "==1.30.0"),
        (None, None, "cuda", ""),
    ],
    ids=["new", "old driver", "one old card", "asked for", "no driver"],
)
def test_the_cuda_build_suits_the_driver_and_every_card(
    tmp_path, monkeypatch, drivers, capabilities, asked, version
):
    if drivers:
        (tmp_path / "nvidia-smi").write_text(
            "#!/bin/sh\ncase $1 in\n"
            f"--query-gpu=driver_version) printf '%s\\n' {drivers};;\n"
            f"--query-gpu=compute_cap) printf '%s\\n' {capabilities};;\nesac\n"
        )
        os.chmod(tmp_path / "nvidia-smi", 0o755)
    installed = []

    def install(packages, target, with_libraries):
        installed.extend(packages)
        (target / "onnxruntime").mkdir(parents=True)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("GDEBUG_HOME", str(tmp_path))
    monkeypatch.setattr(installs, "_install", install)
    installs.add(asked)
    assert installed == [f"onnxruntime-gpu[cuda,cudnn]{version}"]
