"""Where eager PyTorch and its export part."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Checkpointed(nn.Module):
    def __init__(self, first, options):
        super().__init__()
        self.first, self.options = first, options
        self.body = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 8))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(checkpoint(self.body, self.first(x), **self.options)).square().mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*checkpoint", "ignore:None of the inputs")
@pytest.mark.parametrize(
    ("first", "options", "is_right"),
    [
        (nn.Identity, {"use_reentrant": False}, True),
        (nn.Identity, {"use_reentrant": False, "preserve_rng_state": False}, False),
        (lambda: nn.Linear(8, 8), {"use_reentrant": True}, True),
        (nn.Identity, {"use_reentrant": True}, False),
    ],
)
def test_the_users_own_checkpoint_calls_stay_in_the_reference(debug, first, options, is_right):
    torch.manual_seed(0)
    model = Checkpointed(first(), options)
    s = debug(model, torch.randn(16, 8), train=True)
    assert (s.compare().ok, s.blame().stage) == (is_right, None if is_right else "export")
    assert all(parameter.grad is None for parameter in model.parameters())
