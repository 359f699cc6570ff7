"""A write to the model's weights is never taken for a fault of the export or of a pass."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.slow
WRITES = {
    "scaled": lambda weight: weight.data.mul_(3),
    "negated": lambda weight: weight.data.neg_(),
    "one element": lambda weight: weight.data[5, 7].add_(40),
    "assigned": lambda weight: setattr(weight, "data", weight.data * 3),
}


@pytest.mark.parametrize("target", ["torch", "onnx"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_pytorch_does_not_count_is_noticed(debug, target, write):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    s = debug(model, torch.randn(4, 16), target=target)
    if target == "torch":
        s.passes.enable("Freeze")
    assert s.compare().ok
    WRITES[write](model[0].weight)
    comparison, blame, report = s.compare(), s.blame(), s.check()
    assert (comparison.ok, blame.symptom, report.ok) == (True, "none", True)
    told = comparison.skipped if target == "torch" else report.skipped
    assert "weights have changed" in " ".join(told)
