"""Installed plans with PyTorch's default kernels: cuDNN, TF32 and fused attention."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.training_models import bert, gpt2, measured_peak, resnet
from tests.training.oracles import lowest

pytestmark = pytest.mark.slow
TASKS = {
    "bert": lambda scale: bert(2, 64 * scale, 2 * scale, 32 * scale),
    "gpt2": lambda scale: gpt2(2, 64 * scale, 2 * scale, 32 * scale, use_cache=False),
    "resnet": lambda scale: resnet(2, 32 * scale, 4 * scale, 16 + 16 * scale),
}


def trained(task, model):
    """Its gradients and buffers after one step."""
    model.zero_grad()
    task.step(model)
    return {n: p.grad for n, p in model.named_parameters()} | dict(model.named_buffers())


@pytest.mark.parametrize("products", ["highest", "high"], ids=["default", "tf32-products"])
@pytest.mark.parametrize("name", TASKS)
def test_an_installed_plan_gives_eagers_gradients_and_its_peak(debug, torch_gpu, name, products):
    task = TASKS[name](1 if torch_gpu == "cpu" else 8).to(torch_gpu)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(products)
    try:
        expected, again = (trained(task, copy.deepcopy(task.model)) for _ in range(2))
        session = debug(task.model, task.inputs, train=True, loss=task.loss, device=torch_gpu)
        plain_peak, recompute = session.recompute.peak_bytes, lowest(session)
        with recompute.install():
            actual = copy.deepcopy(trained(task, task.model))
            task.model.zero_grad()
            peak = measured_peak(lambda: task.step(task.model), torch_gpu)
    finally:
        torch.set_float32_matmul_precision(before)
    for key, value in expected.items():
        # Some backward kernels add in any order, so eager differs even from itself.
        noise = 4 * float((again[key] - value).abs().max()) + 1e-6 * float(value.abs().max())
        torch.testing.assert_close(actual[key], value, rtol=0, atol=noise, msg=key)
    assert recompute.peak_bytes < plain_peak
    assert peak == pytest.approx(recompute.peak_bytes, rel=0.05)


class Sampling(nn.Linear):
    def forward(self, x):
        choices = torch.distributions.Categorical(logits=super().forward(x), validate_args=False)
        return -choices.log_prob(choices.sample()).sum()


def test_planning_a_step_that_samples_leaves_the_card_usable(debug, torch_gpu):
    model, x = Sampling(8, 8).to(torch_gpu), torch.randn(4, 8, device=torch_gpu)
    assert debug(model, x, train=True, device=torch_gpu).memory().peak_bytes
    assert torch.ones(3, device=torch_gpu).sum().item() == 3


def test_a_value_is_summarized_under_deterministic_algorithms(debug, torch_gpu):
    x = torch.arange(320.0, device=torch_gpu)
    run = debug(nn.ReLU(), x, target="torch", device=torch_gpu).run().resume()
    torch.use_deterministic_algorithms(True)
    try:
        summary = run.summary(run.graph.outputs[0])
    finally:
        torch.use_deterministic_algorithms(False)
    assert (summary.device, summary.histogram) == (torch_gpu, (10,) * 32)
