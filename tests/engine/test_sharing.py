"""One session among threads, forks and the garbage collector."""

import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gdebug
from tests.models import chain


def test_threads_get_the_single_threaded_answer_and_leave_the_generator_alone(debug):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout())
    session = debug(model, torch.ones(4, 8), train=True, loss=torch.sum)
    state, loss = torch.get_rng_state(), session.optimized.training.loss
    expected = session.run().resume().value(loss)

    def agrees(at):
        return session.compare().ok if at % 2 else session.run().resume().value(loss) == expected

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(24)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_forked_child_is_refused_and_the_parent_goes_on(debug):
    session = debug(chain(3))
    run = session.run().step()

    def child():
        with pytest.raises(gdebug.UsageError, match="forked"):
            session.compare()
        session.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert (process.exitcode, run.resume().done, session.blame().symptom) == (0, True, "none")


@pytest.mark.slow
def test_a_forgotten_session_ends_without_waiting_for_a_collection():
    session = gdebug.debug(chain(3))
    session.run().resume()
    folder = session.exported.program.file.workspace.folder
    gc.disable()
    try:
        del session
        deadline = time.monotonic() + 60
        while folder.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        gc.enable()
    assert not folder.exists()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_session_says_that_it_cannot_go_to_another_process(fake, duplicate):
    with pytest.raises(gdebug.UsageError, match=r"save\(\)"):
        duplicate(fake)


def test_the_collector_is_back_when_the_last_pause_ends_unless_the_user_turned_it_off():
    script = """
import gc
import time
from gdebug.gc_pause import gc_paused, gc_paused_for
first, second = gc_paused(), gc_paused()
first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
print(gc.isenabled())
second.__exit__(None, None, None)
print(gc.isenabled())
with gc_paused_for(600):
    print(gc.isenabled())
with gc_paused_for(0.01):
    while not gc.isenabled():
        time.sleep(0.01)
gc.disable()
with gc_paused():
    pass
print(gc.isenabled())
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said.split() == ["False", "True", "False", "False"]
