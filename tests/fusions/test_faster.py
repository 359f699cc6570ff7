"""The search runs real models, and reads a clock that the test sets."""

import random
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import onnx
import pytest

import gdebug
from gdebug.backend.capabilities import Pipeline, Unavailable
from gdebug.progress import Task
from gdebug.session import engine_of
from gdebug.workers.process import Worker
from tests.fusions.test_stages import transposed_product
from tests.models import conv_bn_relu, ops


@pytest.fixture
def timed(monkeypatch):
    """Gives a session's runs the seconds `cost(passes that are off)`, with jitter."""
    clock, chance = [0.0], random.Random(0)
    monkeypatch.setattr("gdebug.faster.race.time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def install(session, cost, jitter=0.01):
        backend = engine_of(session).snapshot().backend
        real = backend.can.run

        @contextmanager
        def runner(asked):
            build = 1 + chance.uniform(0, jitter)
            with real(asked) as run:

                def counted(inputs):
                    clock[0] += cost(asked.config.disabled) * build * chance.uniform(1, 1 + jitter)
                    return run(inputs)

                yield counted

        backend.can = replace(
            backend.can, run=runner, time_runs=Unavailable("By the test's clock.")
        )
        return session

    return install


@pytest.mark.slow
def test_it_keeps_what_is_faster_and_reports_the_spread(debug, timed, tmp_path):
    s = timed(debug(conv_bn_relu(), level="basic"), lambda off: 0.7 if "ConvBNFusion" in off else 1)
    found = s.choose_faster()
    assert found.kept == {"ConvBNFusion": False} and "BatchNormalization" in ops(s.optimized)
    assert found.ratio.low <= found.ratio.median <= found.ratio.high
    assert found.ratio.median == pytest.approx(0.7, abs=0.02)
    assert {"ort_fusions", "transformers", "onnxscript"} <= {trial.name for trial in found.trials}
    assert "spread" in str(found) and found.to_dict()["kept"] == found.kept
    s.save(tmp_path / "s.gdebug")
    assert gdebug.load(tmp_path / "s.gdebug").choose_faster() == found


def built_by(code, folder):
    """The ops and the provider of the session that the code makes, in a process of its own."""
    saving = "options.optimized_model_filepath = 'built.onnx'\nsession ="
    script = code.replace("session =", saving) + "\nprint(session.get_providers()[0])"
    provider = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    return [node.op_type for node in onnx.load(folder / "built.onnx").graph.node], provider.strip()


@pytest.mark.slow
def test_its_code_builds_the_chosen_setting_without_gdebug(debug, timed, tmp_path):
    onnx.save(conv_bn_relu(), tmp_path / "model.onnx")
    s = debug(tmp_path / "model.onnx", level="basic")
    s.passes.enable("onnxscript")
    s.passes.disable("FuseBatchNormIntoConv")
    code = timed(s, lambda off: 0.7 if "ConvBNFusion" in off else 1).choose_faster().code
    assert "gdebug" not in code and "onnxscript.optimizer.optimize" in code
    assert built_by(code, tmp_path)[0] == ops(s.optimized) == ["Conv", "BatchNormalization", "Relu"]


@pytest.mark.slow
def test_the_code_of_a_setting_names_its_device(debug, device, tmp_path):
    onnx.save(conv_bn_relu(), tmp_path / "model.onnx")
    now = engine_of(debug(tmp_path / "model.onnx", level="basic", device=device)).snapshot()
    assert built_by(now.can.deployment(now.config), tmp_path)[1].lower().startswith(device)


@pytest.mark.slow
def test_a_gain_within_the_noise_changes_nothing(debug, timed):
    s = debug(conv_bn_relu(), level="basic")
    timed(s, lambda off: 0.98 if "ConvBNFusion" in off else 1, jitter=0.2)
    before, found = s.passes.disabled, s.choose_faster()
    assert not found.kept and not found.code and found.ratio is None and s.passes.disabled == before
    assert found.noise > 0.02 and found.headline.startswith("Nothing changed")


@pytest.mark.slow
def test_a_faster_stage_that_is_wrong_is_not_kept(debug, timed):
    s = debug(transposed_product(), level="disable")
    found = timed(s, lambda off: 1 if "fused_matmul" in off else 0.5).choose_faster()
    [trial] = [trial for trial in found.trials if trial.name == "ort_fusions"]
    assert trial.verdict == "fails the check" and trial.ratio.median < 0.6
    assert not s.passes["ort_fusions"].enabled and s.check().ok


def test_a_cancel_changes_nothing(fake):
    def cancel_at_a_trial(text):
        if text.startswith("Trial"):
            task.cancel()

    before, task = fake.passes.disabled, Task(cancel_at_a_trial)
    with task.active(), pytest.raises(gdebug.Cancelled):
        fake.choose_faster()
    assert fake.passes.disabled == before


def test_with_a_name_it_times_that_pass_or_stage_alone(debug):
    s = debug(conv_bn_relu())
    for name in ("ConvBNFusion", "onnxscript"):
        seconds = s.choose_faster(name, repeats=2)
        assert s.passes[name].enabled == (seconds[True] < seconds[False])
    with pytest.raises(gdebug.UsageError, match="with no name"):
        s.choose_faster("ConvBNFusion", limit=0.1)


@pytest.mark.slow
def test_a_timed_run_sends_no_result_back(debug, monkeypatch):
    now, replies, call = engine_of(debug(conv_bn_relu())).snapshot(), [], Worker.call
    with now.can.time_runs(Pipeline(now.config)) as quickest:
        monkeypatch.setattr(Worker, "call", lambda *a: replies.append(call(*a)) or replies[-1])
        seconds = quickest(now.exported.inputs, 3)
        assert replies == [seconds] and seconds > 0
