import pytest
import torch

from benchmarks.training_models import bert, gpt2, llama, resnet

SMALL = {
    "bert": lambda: bert(2, 64, 8, 48),
    "gpt2": lambda: gpt2(2, 64, 8, 48),
    "llama": lambda: llama(2, 64, 8, 48),
    "resnet": lambda: resnet(2, 32, 8, 64),
}


@pytest.fixture(params=SMALL)
def task(request, torch_device):
    return SMALL[request.param]().to(torch_device)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
