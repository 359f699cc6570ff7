import os

import pytest

import gdebug
from tests.models import chain


@pytest.fixture(scope="module")
def gpu():
    """With GDEBUG_TEST_GPU=cpu, the tests are rehearsed on the CPU at small sizes."""
    return os.environ.get("GDEBUG_TEST_GPU", "cuda")


@pytest.fixture(scope="module")
def onnx_gpu(gpu):
    try:
        gdebug.debug(chain(1), device=gpu).close()
    except gdebug.SetupError as error:
        pytest.skip(f"no {gpu} device here: {error}")
    return gpu


@pytest.fixture(scope="module")
def torch_gpu(gpu):
    import torch

    if gpu != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device here")
    return gpu
