"""What only an NVIDIA GPU can show. Other tests run on one through the `device` fixtures."""

import copy
import subprocess
import sys

import pytest
import torch
from onnx import parser
from torch import nn

import gdebug
from benchmarks.training_models import bert, resnet
from gdebug.examples import faulty_fusion
from gdebug.examples.training import LanguageModel, small_language_model
from tests.training.oracles import assert_same, gradients_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device here")
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def classifier():
    task = resnet(2, 64, 4, 64).to("cuda")
    return task.model.eval(), task.inputs


@on_cuda
@pytest.mark.parametrize(
    ("target", "where"), [("onnx", "cuda"), ("onnx", "cpu"), ("torch", "cuda"), ("torch", "cpu")]
)
def test_tf32_raises_no_alarm(debug, device, target, where):
    session = debug(*classifier(), target=target, device=where)
    comparison = session.compare()
    assert comparison.ok and comparison.export.ok
    assert session.blame().symptom == "none"


@pytest.mark.parametrize(("tf32", "factor"), [(True, 1.2), (False, 1.003)])
def test_a_fault_is_blamed_and_a_finer_one_without_tf32(debug, monkeypatch, tf32, factor):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    session = debug(*classifier(), target="torch", device="cuda")

    def scale(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.update_kwarg("alpha", factor)

    assert session.blame().symptom == "none"
    session.passes.register(scale)
    assert session.blame().passes == ["scale"]


@on_cuda
def test_a_reproduction_runs_on_the_card(debug, device, tmp_path):
    session = debug(faulty_fusion(), device=device)
    session.passes.enable("onnxscript")
    found = session.blame()
    assert found.passes == ["add_0_rule"]
    script = found.save_repro(tmp_path).folder / "repro.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "is wrong" in done.stdout
    assert "Failed to create CUDAExecutionProvider" not in done.stderr


@on_cuda
def test_a_bfloat16_value_is_read_from_the_card(debug, device):
    model = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[2] x) => (float[2] y)'
        "{ low = Cast<to=16>(x) twice = Add(low, low) y = Cast<to=1>(twice) }"
    )
    run = debug(model, [1.5, -3.0], device=device).run("exported").resume()
    value = run.value("twice")
    assert (run.device_of("twice"), value.dtype.name) == ("cuda", "bfloat16")
    assert value.tolist() == [3.0, -6.0]


def test_the_cards_generator_is_left_alone(debug):
    torch.manual_seed(5)
    before = torch.cuda.get_rng_state()
    session = debug(*small_language_model(1), train=True, device="cuda")
    session.run().resume(), session.compare(), session.profile(repeats=1)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_plan_for_another_device_than_the_models_is_warned_of(debug):
    with pytest.warns(UserWarning, match='Pass device="cuda:0"'):
        debug(nn.Linear(2, 2).cuda(), torch.ones(3, 2).cuda(), train=True, loss=torch.sum)


def test_a_model_without_weights_is_planned_for_the_card(debug):
    def build():
        return LanguageModel(2, 0.1), (torch.zeros(4, 8, dtype=torch.long),) * 2

    with torch.device("meta"):
        weightless = debug(*build(), train=True, device="cuda")
    real = debug(*build(), train=True, device="cuda")
    assert weightless.memory().peak_bytes == real.memory().peak_bytes


def test_a_plan_trains_on_a_side_stream_with_a_gradient_scaler(debug):
    task = bert(2, 64, 8, 48).to("cuda")
    plain = copy.deepcopy(task.model)
    session = debug(task.model, task.inputs, train=True, device="cuda", precision="fp16")
    session.recompute.level = 1
    torch.cuda.synchronize()
    for module in (session.recompute.apply(), plain):
        scaler, optimizer = torch.GradScaler(init_scale=256), torch.optim.SGD(module.parameters())
        torch.manual_seed(1)
        with torch.cuda.stream(torch.cuda.Stream()):
            with torch.autocast("cuda", torch.float16):
                loss = module(**task.inputs).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
        torch.cuda.synchronize()
    assert_same(gradients_of(task.model), gradients_of(plain), atol=1e-4)


def test_a_step_that_was_saved_on_the_card_opens_anywhere(debug, tmp_path):
    task = bert(1, 64, 2, 16)
    session = debug(task.model, task.inputs, train=True, device="cuda")
    session.save(path := tmp_path / "step.gdebug")
    with gdebug.load(path) as loaded, gdebug.load(path, task.model) as live:
        assert loaded.recompute.peak_bytes == live.recompute.peak_bytes
    with pytest.raises(gdebug.UsageError, match="recorded for cuda"):
        gdebug.load(path, task.model, device="cpu")
