import gc
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gdebug
from gdebug.backends import registry
from gdebug.backends.onnx.ort import installs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin would starve the other worker
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def _use_software_adapter():
    """Chromium ships SwiftShader, a Vulkan driver that needs no GPU."""
    beside = Path(shutil.which("chromium") or ".").resolve().parent
    for folder in (beside, Path("/usr/lib/chromium")):
        if (folder / "vk_swiftshader_icd.json").exists():
            os.environ.setdefault("VK_ICD_FILENAMES", str(folder / "vk_swiftshader_icd.json"))
            os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


_use_software_adapter()


def pytest_collection_finish():
    """Or each full collection walks torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def gdebug_home(tmp_path_factory):
    os.environ["GDEBUG_HOME"] = str(tmp_path_factory.mktemp("home"))
    if build := os.environ.get("GDEBUG_TEST_CUDA_BUILD"):  # the user's, from `make gpu`
        installs.home().mkdir(parents=True)
        (installs.home() / Path(build).name).symlink_to(build)


@pytest.fixture
def debug():
    """`gdebug.debug`, with every session closed after the test."""
    sessions = []

    def opened(*arguments, **options):
        sessions.append(gdebug.debug(*arguments, **options))
        return sessions[-1]

    yield opened
    for session in sessions:
        session.close()


@pytest.fixture(params=["cpu", "webgpu", "cuda"])
def device(request):
    from tests.models import chain

    try:
        gdebug.debug(chain(1), device=request.param).close()
    except gdebug.SetupError as error:
        if request.param == "webgpu" and os.environ.get("CI"):
            raise
        pytest.skip(f"no {request.param} device here: {error}")
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request, monkeypatch):
    """Without TF32, so that gradients can be held to float32's rounding."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device here")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(scope="session")
def old_runtime(gdebug_home):
    """ONNX Runtime 1.19.2, added as a user would."""
    if sys.version_info >= (3, 13):
        pytest.skip("onnxruntime 1.19.2 has no wheel for this Python")
    subprocess.run([sys.executable, "-m", "gdebug", "runtimes", "add", "cpu==1.19.2"], check=True)
    return "cpu-1.19.2"


@pytest.fixture(scope="session")
def training_runtime(gdebug_home):
    """The folder of onnxruntime-training, added as a user would."""
    if sys.version_info >= (3, 13) or platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("onnxruntime-training has no wheel for this Python or machine")
    subprocess.run([sys.executable, "-m", "gdebug", "runtimes", "add", "training"], check=True)
    return next(Path(os.environ["GDEBUG_HOME"]).glob("runtimes/*/training"))


@pytest.fixture(scope="session")
def openvino(tmp_path_factory):
    """The home of onnxruntime-openvino, added as a user would. No other test sees it there."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("onnxruntime-openvino brings OpenVINO only on x86-64 Linux")
    home = os.environ.get("GDEBUG_TEST_HOME") or str(tmp_path_factory.mktemp("openvino"))
    command = [sys.executable, "-m", "gdebug", "runtimes", "add", "openvino==1.24.1"]
    subprocess.run(command, check=True, env=os.environ | {"GDEBUG_HOME": home})
    return Path(home)


@pytest.fixture
def plant(monkeypatch):
    """Add a rewrite rule to onnxscript's own, as a faulty release would."""
    from onnxscript import rewriter

    rules = rewriter._DEFAULT_REWRITE_RULES

    def planted(pattern, replacement, name="Planted", at=0):
        rule = rewriter.RewriteRule(pattern, replacement, name=name)
        monkeypatch.setattr(rewriter, "_DEFAULT_REWRITE_RULES", (*rules[:at], rule, *rules[at:]))

    return planted


@pytest.fixture
def fake(debug, monkeypatch):
    """A session on the numpy backend in tests/fake: sin, two negations that cancel, and exp."""
    monkeypatch.setitem(registry.BACKENDS, ("fake", False), "tests.fake")
    return debug(("sin", "negative", "negative", "exp"), [0.5, 1.0, 2.0])
