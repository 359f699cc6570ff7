import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client.manager import start_new_kernel

import gdebug
from gdebug.backends.onnx.ort.worker.optimizing import passes_in
from gdebug.progress import Task
from tests.models import chain, conv_bn_relu, normal, ops, parse

ENDLESS = """g (float[2] x) => (float[2] y) {
    y = Loop<body = b (int64 i, bool go, float[2] s) => (bool on, float[2] t) {
        on = Identity(go) t = Sin(s)
    }>("", "", x)
}"""


def workers():
    found = psutil.Process().children()
    return [
        child for child in found if "serve" in " ".join(child.as_dict(["cmdline"], [])["cmdline"])
    ]


def wait_until_dead(processes):
    """A signal takes effect later, and a core dump much later."""
    for process in processes:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gc.collect()
    return tmp_path


@pytest.mark.parametrize("ending", ["close", "forget", "fail"])
def test_no_process_or_file_outlives_its_session(scratch, ending):
    before = set(psutil.Process().children())
    if ending == "fail":
        with pytest.raises(gdebug.InputError):
            gdebug.debug(conv_bn_relu(), {"wrong": 1})
    else:
        s = gdebug.debug(conv_bn_relu())
        s.run().resume()
        assert list(scratch.iterdir())
        if ending == "close":
            s.close()
            with pytest.raises(gdebug.UsageError, match="closed"):
                s.diff()
        del s
        gc.collect()
    assert set(psutil.Process().children()) <= before
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_a_killed_kernel_takes_its_busy_worker_and_files_along(tmp_path):
    code = f"import gdebug, tests.models as m; r = gdebug.debug(m.parse({ENDLESS!r})).run()"
    code += "; rows = gdebug.debug(m.chain(1)); report = rows.check(steps=2); rows.close()"
    code += "; print(flush=True); r.step()"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as kernel:
        kernel.stdout.readline()
        time.sleep(1)
        children = psutil.Process(kernel.pid).children()
        kernel.kill()
    deadline = time.monotonic() + 30
    while any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert len(children) == 3
    assert not list(tmp_path.glob("gdebug-*"))


@pytest.mark.slow
def test_a_crash_becomes_an_error_and_the_next_call_works(debug):
    s = debug(parse(ENDLESS))
    run = s.run()
    run.value("x")  # the worker is up
    doomed = workers()
    timer = threading.Timer(1, lambda: [worker.send_signal(signal.SIGSEGV) for worker in doomed])
    timer.start()
    with pytest.raises(gdebug.CrashError, match=r"SIGSEGV.*running"):
        run.step()
    timer.join()
    wait_until_dead(doomed)  # the idle one too
    s.clear_cache()
    assert ops(s.optimized) == ["Loop"]


def test_a_run_says_when_its_random_values_went_with_its_worker(debug):
    model = parse("g (float[2] x) => (float[2] y) { r = RandomNormalLike(x) y = Neg(r) }")
    run = debug(model).run().step()
    for worker in (doomed := workers()):
        worker.kill()
    wait_until_dead(doomed)
    assert "restarted, so random nodes have drawn anew" in str(run.step())
    np.testing.assert_array_equal(run.outputs["y"], -run.value("r"))


@pytest.mark.parametrize("how", ["interrupt", "cancel", "signal"])
@pytest.mark.slow
def test_endless_work_can_be_stopped(debug, how):
    s, task = debug(parse(ENDLESS)), Task()
    run = s.run()
    x, before = run.value("x"), {worker.pid for worker in workers()}
    stop = {
        "interrupt": lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT),
        "cancel": task.cancel,
        "signal": lambda: [worker.send_signal(signal.SIGINT) for worker in workers()],
    }[how]
    threading.Timer(1.5, stop).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        pytest.raises(KeyboardInterrupt if how == "interrupt" else gdebug.Cancelled),
        task.active(),
    ):
        run.step()
    signal.signal(signal.SIGINT, previous)
    assert {worker.pid for worker in workers()} == before
    np.testing.assert_array_equal(run.value("x"), x)
    assert run.step_into().iteration == 0


@pytest.mark.slow
def test_importing_gdebug_loads_no_framework_and_a_file_needs_no_torch():
    code = """
import sys, gdebug
assert not {"torch", "onnx", "onnxruntime"} & set(sys.modules)
from gdebug.examples import small_cnn
assert gdebug.debug(small_cnn()).compare().ok
assert not {"torch", "onnxruntime"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_log_reader_skips_what_is_not_a_pass():
    log = "noise\n[I] GraphTransformer A_b modified: 1 with status: OK\nGraphTransformer cut modi"
    assert passes_in(log) == [("A_b", True)]


@given(
    st.lists(
        st.tuples(
            st.from_regex(r"\w+", fullmatch=True),
            st.booleans(),
            st.text().filter(lambda noise: "modified" not in noise),
        )
    )
)
@pytest.mark.slow
def test_the_log_reader_finds_each_pass_in_any_noise(entries):
    log = "".join(
        f"\x1b[0;93m[I] GraphTransformer {name} modified: {fired:d} with status: OK\n{noise}"
        for name, fired, noise in entries
    )
    assert passes_in(log) == [(name, fired) for name, fired, _ in entries]


@pytest.mark.parametrize(("room", "saves"), [(0, False), (100_000, True)])
def test_a_full_disk_is_named_and_the_session_goes_on_after_it(debug, tmp_path, room, saves):
    text = "g (float[1,512] x) => (float[1,512] y) { u = Neg(w) y = MatMul(x, u) }"
    s, saved = debug(parse(text, w=normal(512, 512))), tmp_path / "kept.onnx"
    saved.write_text("earlier")
    s.diff()  # the worker is up
    s.clear_cache()
    for worker in workers():
        worker.rlimit(psutil.RLIMIT_FSIZE, (room, psutil.RLIM_INFINITY))
    with pytest.raises(gdebug.StorageError, match="TMPDIR"):
        s.save_model(saved) if saves else s.diff()
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(saved, "earlier")]
    assert s.passes["ConstantFolding"].fired
    assert s.compare().ok


def test_a_full_disk_while_opening_leaves_nothing_behind(scratch):
    model = parse("g (float x) => (float[512,512] y) { y = Add(x, w) }", w=normal(512, 512))
    kernel = psutil.Process()
    before = kernel.rlimit(psutil.RLIMIT_FSIZE)
    kernel.rlimit(psutil.RLIMIT_FSIZE, (500_000, before[1]))
    try:
        with pytest.raises(gdebug.StorageError, match="TMPDIR"):
            gdebug.debug(model)
    finally:
        kernel.rlimit(psutil.RLIMIT_FSIZE, before)
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_another_build_runs_beside_the_installed_one(debug, old_runtime):
    old, new = debug(conv_bn_relu(), runtime=old_runtime), debug(conv_bn_relu())
    assert "GeluFusionL1" in new.passes
    assert {p.name for p in old.passes} != {p.name for p in new.passes}
    assert old.compare().ok
    assert old.passes["ConvBNFusion"].fired


def test_a_runtime_that_is_not_there_says_how_to_get_one(tmp_path):
    with pytest.raises(gdebug.SetupError, match="gdebug runtimes add"):
        gdebug.debug(chain(1), runtime="nightly")
    with pytest.raises(gdebug.SetupError, match="holds no ONNX Runtime"):
        gdebug.debug(chain(1), runtime=tmp_path)
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime" / "__init__.py").write_text("raise ImportError('libfoo is missing')")
    with (
        pytest.raises(gdebug.SetupError, match="libfoo is missing"),
        gdebug.debug(chain(1), runtime=tmp_path) as s,
    ):
        s.diff()


@pytest.mark.slow
def test_idle_sessions_give_their_workers_up_and_go_on_where_they_were(debug):
    before = set(psutil.Process().children())
    noisy = debug(parse("g (float[4] x) => (float[4] y) { r = RandomUniformLike(x) y = Neg(r) }"))
    drawn = noisy.run("exported").step()
    noise = drawn.value("r")
    x = normal(4)
    sines = parse("g (float[4] x) => (float[4] y) { a = Sin(x) b = Sin(a) y = Sin(b) }")
    sessions = [debug(sines, x) for _ in range(8)]
    runs = [session.run("exported").step(2) for session in sessions]
    assert len(set(psutil.Process().children()) - before) <= 8
    np.testing.assert_allclose(runs[0].resume().value("y"), np.sin(np.sin(np.sin(x))), atol=1e-6)
    assert sessions[0].compare().ok
    np.testing.assert_array_equal(drawn.resume().value("y"), -noise)


@pytest.mark.slow
def test_a_kernel_with_an_open_session_shuts_down_by_itself(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    manager.shutdown_wait_time = 24  # half of it, then SIGTERM; a zombie costs ipykernel 28 s
    cell = """import atexit, gdebug, gdebug.examples, pathlib
atexit.register(pathlib.Path("ended").touch)
session = gdebug.debug(gdebug.examples.small_cnn())
session.compare()"""
    try:
        assert client.execute_interactive(cell)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert (tmp_path / "ended").exists()
