"""A worker that is killed once, as for lack of memory, is no finding."""

import pytest

from gdebug.workers.process import Worker
from tests.models import conv_bn_relu


@pytest.fixture
def kill(monkeypatch):
    """Kills the worker as it gets its nth call of a method. Returns the calls, as they come."""
    call, wait = Worker.call, Worker._wait

    def arm(method, nth):
        calls = []

        def killing_wait(worker):
            monkeypatch.setattr(Worker, "_wait", wait)
            worker._process.kill()
            worker._process.wait()
            wait(worker)  # a reply that got out first is dropped

        def counting(worker, doing, name, *arguments):
            if name == method:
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
