import pytest
import torch

import gdebug
from tests.compile.models import Block, example


@pytest.fixture(scope="package")
def block():
    """It also keeps the worker alive for the other tests."""
    torch.manual_seed(0)
    model = Block().eval()
    with gdebug.debug(model, example(), target="compile") as session:
        yield model, session


@pytest.fixture
def session(block):
    yield block[1]
    block[1].passes.reset()


@pytest.fixture
def compiled(block, debug):
    return lambda model, inputs, **options: debug(model, inputs, target="compile", **options)
