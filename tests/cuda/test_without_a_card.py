"""gdebug's side of CUDA, against stand-ins for the provider and the driver, and on WebGPU."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gdebug.backends import tf32
from gdebug.backends.aten import gpu_trials, trying
from gdebug.backends.onnx.ort.figure_models import write_figure_models
from gdebug.backends.onnx.ort.worker.measuring import kernel_runs
from gdebug.backends.onnx.ort.worker.stepping.figures import DeviceFigures
from gdebug.backends.onnx.ort.worker.values import SessionValue, to_feed
from gdebug.graph.model import Trait
from gdebug.session import engine_of
from tests.backends.test_installs import stand_in
from tests.models import normal, parse, plain_run

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for NVIDIA's driver needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("cuda")
    library = folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "driver.c"], check=True)
    return stand_in(folder, f"exec({(HERE / 'stand_in.py').read_text('utf-8')!r}, {{}})")


class Card:
    def __init__(self, debug, build, log):
        self._debug, self._build, self._log = debug, build, log

    def open(self, *arguments, device="cuda", **options):
        return self._debug(*arguments, device=device, runtime=self._build, **options)

    def events(self, kind):
        found = map(json.loads, self._log.read_text().splitlines())
        return [event for event in found if event["event"] == kind]

    def forget(self):
        self._log.write_text("")


@pytest.fixture
def card(debug, build, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build))
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "log"))
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    yield Card(debug, build, tmp_path / "log")
    tf32.has_tf32.cache_clear()


@pytest.mark.slow
def test_sessions_keep_to_their_share_of_the_card_while_their_values_live_on(card):
    lines = " ".join(f"v{at + 1} = LeakyRelu<alpha = 0.{at + 50}>(v{at})" for at in range(20))
    model = parse(
        f"g (float[8] v0) => (float[8] y) {{ {lines} y = MatMul(v20, w) }}", w=normal(8, 8)
    )
    s = card.open(model, x := normal(8))
    run = s.run("exported")
    optimizing = {event["pid"] for event in card.events("session")}
    assert optimizing and not any(map(psutil.pid_exists, optimizing))
    card.forget()
    while not run.done:
        assert run.device_of(run.step().node.outputs[0]) == "cuda"
    sessions = card.events("session")
    assert len(sessions) == 21
    assert all(it["options"]["use_ep_level_unified_stream"] == "1" for it in sessions)
    assert [it["workspace"] for it in sessions] == [":16:8"] * 20 + [None]
    assert len(card.events("arena")) == 1
    assert 400 < card.events("held")[-1]["mebibytes"] <= 512  # all 21 would take 1,533
    np.testing.assert_array_equal(run.value("v1"), np.where(x < 0, x * 0.5, x))
    np.testing.assert_allclose(run.outputs["y"], plain_run(model, {"v0": x})["y"], 1e-5)
    assert s.compare().ok


@pytest.mark.slow
def test_only_figures_leave_the_card_and_weights_go_there_once(card):
    model = parse(
        """g (float[4,256] x) => (float y) {
            wide = MatMul(x, w) low = Cast<to = 16>(x) high = Cast<to = 1>(low)
            logs = Log(wide) y = ReduceSum<keepdims = 0>(wide)
        }""",
        w=(w := normal(256, 20_000)),
    )
    s = card.open(model, x := normal(4, 256))
    for _ in range(3):
        run = s.run("exported").break_on(nonfinite=True).resume()
    summary, window = run.summary("logs"), run.window("wide", start=(1, 19_990))
    assert run.node.op == "Log"
    assert [it["bytes"] for it in card.events("to card")].count(w.nbytes) == 1
    assert max(it["bytes"] for it in card.events("to host")) <= x.nbytes
    wide = run.value("wide")
    assert (summary.device, summary.nan) == ("cuda", np.count_nonzero(wide < 0))
    assert summary.mean == pytest.approx(np.log(wide[wide > 0]).mean(dtype="f8"), 1e-5)
    assert window.cells == wide[1:, 19_990:].tolist()
    assert run.value("low").tolist() == x.astype(ml_dtypes.bfloat16).tolist()


@pytest.mark.slow
def test_in_place_kernels_and_tf32_are_the_cards(card, debug):
    model = parse(
        "g (float[8] x) => (float[8] y) { a = Neg(x) b = Gelu(a) c = Softmax(b) y = Neg(c) }", 20
    )
    s = card.open(model)
    for session, expected in ((debug(model), [None, "b"]), (s, ["a", None])):
        for graph in (session.exported, session.optimized):
            assert [graph.values[name].alias_of for name in "bc"] == expected

    def rounds(**setting):
        s.configure(**setting)
        return Trait.MULTIPLIES in engine_of(s).snapshot().exported.tf32()

    assert rounds(device="cuda")
    assert not rounds(device="cuda:1")
    assert not rounds(device="cuda", provider_options={"use_tf32": 0})


def test_the_measured_memory_is_that_of_the_cards_allocator():
    def kernel(provider, in_use, delta):
        figures = {"mem_bytes_requested_in_use": in_use, "mem_requested_in_use_delta": delta}
        details = {"op_name": "Neg", "provider": f"{provider}ExecutionProvider", **figures}
        return {"cat": "Node", "name": "n_kernel_time", "ts": 0, "dur": 0, "args": details}

    events = [kernel("CPU", 24, 8), kernel("CUDA", 1100, 100), kernel("CPU", 32, 8)]
    (run,) = kernel_runs([*events, kernel("CUDA", 1300, 200), {"name": "model_run"}], "cuda")
    assert [sample[5] for sample in run] == [None, 100, None, 300]


@pytest.fixture
def run(tmp_path, monkeypatch):
    import onnxruntime

    write_figure_models(tmp_path)
    monkeypatch.chdir(tmp_path)
    sessions = {}

    def run(device, model, feeds):
        if model not in sessions:
            sessions[model] = onnxruntime.InferenceSession(model)
        names = (end.name for end in sessions[model].get_inputs())
        fed = {name: feed.value for name, feed in zip(names, feeds, strict=True)}
        return SessionValue(sessions[model].run(None, fed)[0])

    return run


BIG = normal(3, 700, 301)
TENSORS = {
    "normal": BIG,
    "far from zero": BIG + 3000,
    "one outlier": np.where(BIG.max() == BIG, np.float32(1e6), BIG),
    "a mask": np.where(BIG > 0, 0, np.finfo("f4").min).astype("f4"),
    "tiny": BIG * np.float32(1e-30),
    "nonfinite": np.select([BIG > 2, BIG < -2, abs(BIG) < 0.1], [np.inf, -np.inf, np.nan], BIG),
    "float16": BIG.astype("f2").reshape(-1, 3),
    "equal": np.full(100_000, 2, "f4"),
    "all NaN": np.full(100_000, np.nan, "f4"),
}


def assert_summarizes(summary, data):
    finite = data[np.isfinite(data)].astype("f8")
    counts = np.isnan(data).sum(), np.isinf(data).sum(), (data == 0).sum()
    assert (summary.nan, summary.inf, summary.zeros, summary.size) == (*counts, data.size)
    assert summary.first == tuple(map(str, data.flat[:8]))
    assert sum(summary.histogram) == finite.size
    if finite.size:
        assert (summary.min, summary.max) == (finite.min(), finite.max())
        assert summary.mean == pytest.approx(finite.mean(), rel=1e-6, abs=1e-5 * finite.std())
        assert summary.std == pytest.approx(finite.std(), rel=1e-4, abs=0)
        expected, _ = np.histogram(finite, len(summary.histogram))
        assert np.abs(expected - summary.histogram).sum() <= 1e-3 * finite.size


@pytest.mark.parametrize("name", TENSORS)
def test_a_devices_figures_are_numpys(name, run):
    data = TENSORS[name].astype("f2" if name == "float16" else "f4")
    figures, value = DeviceFigures(run), SessionValue(to_feed(data), "cuda")
    assert_summarizes(figures.summary(value), data)
    counts = (test(data).sum() for test in (np.isnan, np.isposinf, np.isneginf))
    assert figures.nonfinite(value) == tuple(counts)


def test_a_device_that_overlooks_nan_is_not_asked(run):
    def overlooking(device, model, feeds):
        return run(device, model, [SessionValue(np.nan_to_num(feeds[0].value)), *feeds[1:]])

    assert DeviceFigures(overlooking).nonfinite(SessionValue(BIG, "cuda")) is None


@pytest.mark.slow
def test_a_large_value_is_summarized_and_resumed_past_on_each_device(debug, device):
    model = parse("g (float[3,700,301] x) => (float[] y) { a = Neg(x) y = Neg(a) }")
    s = debug(model, x := TENSORS["nonfinite"].astype("f4"), device=device)
    for _ in range(2):
        run = s.run("exported").resume()
        assert run.summary("y").device == device
        assert_summarizes(run.summary("y"), x)
    np.testing.assert_array_equal(run.window("a", start=(2, 690, 0)).cells, -x[2, 690:, :64])


class Policy(nn.Module):
    """Sampling refuses zeros, and on a card that is the end of the process's CUDA context."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2))

    def forward(self, x):
        seen = self.layers(x)
        seen = nn.functional.scaled_dot_product_attention(seen, seen, seen).flatten(1)
        chances = seen.softmax(-1)
        torch._assert_async(chances.sum() > 0)
        return chances.gather(1, torch.multinomial(chances, 1)).log().sum()


@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_on_a_gpu_only_kernels_that_take_zeros_are_tried(debug, monkeypatch, train):
    tried, indices, try_kernels = Counter(), [], trying.try_kernels

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            tried[name := op.name().removeprefix("aten::")] += 1
            indices.extend(args[-1:] if "pool2d_with_indices_backward" in name else ())
            return op(*args, **kwargs or {})

    def watched(*arguments):
        with Watching():
            return try_kernels(*arguments)

    monkeypatch.setattr(trying, "try_kernels", watched)
    monkeypatch.setattr(trying, "_gpu_of", lambda forms: torch.device("cuda"))
    monkeypatch.setattr(gpu_trials, "room_on", lambda device: 1 << 30)
    options = {"train": True} if train else {"target": "torch"}
    assert debug(Policy(), torch.randn(2, 3, 10, 10), **options).memory().peak_bytes
    assert not [name for name in tried if name.startswith(("multinomial", "_assert", "gather"))]
    assert tried["convolution"] == 2  # the first warms up
    assert any("attention" in name for name in tried)
    if train:
        assert any("attention" in name and "backward" in name for name in tried)
        assert indices and all(it.any() for it in indices)  # the forward kernel's, and not zeros


def test_an_aten_summary_needs_no_kernel_that_deterministic_mode_forbids(debug, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "histc", None, raising=False)
    run = debug(nn.Identity(), x := torch.from_numpy(BIG), target="torch").run()
    assert_summarizes(run.summary(run.graph.inputs[0]), x.numpy())
