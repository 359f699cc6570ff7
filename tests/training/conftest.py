import pytest
import torch

from benchmarks.training_models import bert, gpt2, resnet

SMALL = {
    "bert": lambda: bert(2, 64, 8, 48),
    "gpt2": lambda: gpt2(2, 64, 8, 48),
    "resnet": lambda: resnet(2, 32, 8, 64),
}


@pytest.fixture(params=SMALL)
def task(request):
    return SMALL[request.param]()


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device here")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
