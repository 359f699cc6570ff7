"""The predicted peak of inference, against the card's allocators."""

import pytest

from benchmarks import cuda

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("name", cuda.MODELS)


@each_model
def test_onnx_runtimes_peak_is_within_five_percent(debug, onnx_gpu, name):
    task = cuda.inference(name, onnx_gpu)
    memory = debug(task.model, task.inputs, device=onnx_gpu).memory()
    if (measured := memory.measured()) is None:
        pytest.skip(f"ONNX Runtime reports its allocator from 1.28 on: {memory.why_unmeasured()}")
    assert memory.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)


@each_model
def test_atens_peak_is_within_five_percent(debug, torch_gpu, name):
    task = cuda.inference(name, torch_gpu).to(torch_gpu)
    memory = debug(task.model, task.inputs, target="torch", device=torch_gpu).memory()
    assert memory.peak_bytes == pytest.approx(memory.measured().peak_bytes, rel=0.05)
