"""The compile target where the kernels are Triton's."""

import pytest
import torch

import gdebug
from gdebug.backends.compile.private.state import check_version
from tests.compile.models import Block, calls_of, example, stock

pytestmark = pytest.mark.slow


def test_the_kernels_are_stocks_and_step_to_its_outputs(debug, torch_gpu):
    try:
        check_version()
    except gdebug.SetupError as error:
        pytest.skip(str(error))
    torch.manual_seed(0)
    model, inputs = Block().eval().to(torch_gpu), tuple(x.to(torch_gpu) for x in example())
    session = debug(model, inputs, target="compile", device=torch_gpu)
    outputs, calls = stock(model, inputs)
    assert calls_of(session.optimized) == calls
    language = 'extern "C"' if torch_gpu == "cpu" else "@triton.jit"
    codes = [node.code for node in session.optimized.nodes if node.code]
    assert codes and all(language in code for code in codes)
    for stepped, expected in zip(session.run().resume().outputs.values(), outputs, strict=True):
        assert (stepped == expected.cpu().numpy()).all()
    assert session.compare().ok and session.profile().nodes
