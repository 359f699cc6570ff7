"""A worker that is killed once, as for lack of memory, is no finding."""

import shutil
from contextlib import suppress

import pytest

import gdebug
from gdebug.workers.process import Worker
from tests.models import conv_bn_relu, parse


@pytest.fixture
def kill(monkeypatch):
    """Kills the worker at its nth call of a method, or of any. Returns the calls, as they come."""
    call, wait = Worker.call, Worker._wait

    def arm(method, nth):
        calls = []

        def killing_wait(worker):
            monkeypatch.setattr(Worker, "_wait", wait)
            worker._process.kill()
            worker._process.wait()
            wait(worker)  # a reply that got out first is dropped

        def counting(worker, doing, name, *arguments):
            if method in (name, None):
                calls.append(name)
                if len(calls) == nth:
                    monkeypatch.setattr(Worker, "_wait", killing_wait)
            return call(worker, doing, name, *arguments)

        monkeypatch.setattr(Worker, "call", counting)
        return calls

    return arm


@pytest.mark.parametrize("nth", [1, 2])
def test_blame_accuses_no_one(debug, kill, nth):
    s, calls = debug(conv_bn_relu()), kill("run_model", nth)
    assert s.blame().symptom == "none"
    assert len(calls) == 3


def test_attribution_stays_right(debug, kill):
    s = debug(conv_bn_relu())
    right = [node.created_by for node in s.optimized.nodes]
    s.clear_cache()
    assert any(switch.fired for switch in s.passes)
    calls = kill("optimize", 1)
    assert [node.created_by for node in s.optimized.nodes] == right
    assert calls


def _saved(s, folder):
    s.save(folder / "a.gdebug")
    loaded = gdebug.load(folder / "a.gdebug")
    loaded.passes.disable("EliminateIdentity")
    return len(loaded.optimized.nodes)


FINDINGS = {
    "compare": lambda s, _: ((found := s.compare()).ok, found.skipped, len(found.rows)),
    "check": lambda s, _: ((found := s.check()).ok, found.skipped),
    "memory": lambda s, _: (s.memory().unknown, s.memory().peak_bytes),
    "save": _saved,
}
SMALL = "g (float[4] x) => (int64[1,?] y) { a = Identity(x) b = Neg(a) y = NonZero(b) }"


@pytest.mark.slow
@pytest.mark.parametrize("name", FINDINGS)
def test_a_kill_at_any_call_gives_a_crash_error_or_the_right_answer(debug, kill, name, tmp_path):
    s = debug(parse(SMALL))

    def answer(nth):
        s.clear_cache()
        s._engine.results.clear()
        calls = kill(None, nth)
        with suppress(gdebug.CrashError):
            return FINDINGS[name](s, tmp_path), len(calls)
        return FINDINGS[name](s, tmp_path), len(calls)

    answer(0)
    right, count = answer(0)
    assert count
    for nth in range(1, count + 1, 1 + count // 4):
        assert answer(nth)[0] == right, nth


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["its files", "the folder"])
def test_a_cleaned_temporary_folder_is_named_and_is_no_finding(debug, tmp_path, whole):
    s = debug(conv_bn_relu())
    s.compare()
    folder = s.exported.program.file.workspace.folder
    shutil.rmtree(folder)
    if not whole:
        folder.mkdir()
    s.passes.disable("ConvBNFusion")
    for call in (s.blame, s.compare, s.diff, s.profile, lambda: s.save_model(tmp_path / "m")):
        with pytest.raises(gdebug.StorageError, match="temporary files were removed"):
            call()


@pytest.mark.slow
def test_a_worker_that_is_killed_every_time_gives_no_verdict(debug, monkeypatch):
    s, wait = debug(conv_bn_relu()), Worker._wait
    assert s.optimized

    def killing_wait(worker):
        worker._process.kill()
        worker._process.wait()
        wait(worker)

    monkeypatch.setattr(Worker, "_wait", killing_wait)
    with pytest.raises(gdebug.CrashError, match="says nothing about the model"):
        s.blame()
    (row,) = s.check().rows
    assert not row.checked and "ended from outside" in row.cause
