"""A change to the model is never taken for a fault of the export, and a verdict makes none."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import gdebug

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
    for result in (comparison, blame):
        assert "weights have changed" in " ".join(result.skipped)


def mean_square(output):
    return output.pow(2).mean()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: WRITES["assigned"](model[0].weight), "its weights"),
        (lambda model: setattr(model[1], "p", 0.9), '"1.p"'),
        (lambda model: model[1].eval(), 'the mode of "1"'),
    ],
)
def test_a_step_says_what_has_changed_since_it_was_recorded(debug, change, named):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2))
    s = debug(model, torch.ones(4, 16), train=True, loss=mean_square)
    model.eval()
    assert s.compare().skipped == []
    change(model.train())
    found = s.compare()
    assert found.ok and named in " ".join(found.skipped)


class Momentum(nn.Module):
    """Its second layer follows its first, as in MoCo."""

    def __init__(self, how, width=8):
        super().__init__()
        self.how, self.query = how, nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False).requires_grad_(False)

    def forward(self, x):
        query, key = self.query.weight, self.key.weight
        with torch.no_grad():
            if self.how == "assigned":
                key.data = key.data * 0.9 + query.data * 0.1
            else:
                (key.data if self.how == "data" else key).mul_(0.9).add_(query, alpha=0.1)
        return mean_square(self.query(x) - self.key(x))


@pytest.mark.filterwarnings("ignore:This is a trace")
@pytest.mark.parametrize(
    ("how", "width", "target"),
    [
        ("in place", 8, "torch"),
        ("in place", 1500, "torch"),
        ("data", 1500, "torch"),
        ("assigned", 8, "torch"),
        ("data", 8, "compile"),
    ],
)
def test_a_step_that_writes_to_a_parameter_agrees_and_leaves_it(debug, how, width, target):
    model = Momentum(how, width)
    before = copy.deepcopy(model.state_dict())
    s = debug(model, torch.ones(2, width), train=True, target=target)
    found = s.compare()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (found.ok, found.skipped) == (True, [])


def test_a_step_that_python_draws_for_says_so_and_is_held_to_that_draw(debug):
    class Skipping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x if random.random() < 0.5 else layer(x) * np.random.rand()
            return mean_square(self[0](x))

    random.seed(4)
    with pytest.warns(UserWarning, match="one such draw"):
        s = debug(Skipping(*(nn.Linear(8, 8) for _ in range(6))), torch.ones(2, 8), train=True)
    assert "one such draw" in " ".join(s.recompute.footprint("sgd").notes)
    random.seed(5)
    np.random.rand()
    state, found = random.getstate(), s.compare()
    assert (found.ok, found.skipped, random.getstate()) == (True, [], state)


@pytest.mark.parametrize("state", [torch.inference_mode, lambda: np.errstate(all="raise")])
def test_the_callers_global_state_changes_no_verdict(debug, state):
    def loss(scores):
        return nn.functional.cross_entropy(scores, torch.tensor([0]))

    torch.manual_seed(0)
    s = debug(nn.Linear(8, 32), torch.randn(1, 8) * 30, train=True, loss=loss)
    with state():
        assert (s.compare().ok, s.check().ok, s.blame().symptom) == (True, True, "none")


@pytest.mark.parametrize(
    "options", [{}, {"target": "torch"}, {"train": True}, {"target": "compile"}]
)
def test_a_lazy_model_is_refused_and_stays_lazy(options):
    model = nn.LazyLinear(3)
    with pytest.raises(gdebug.ModelError, match="Call it once first"):
        gdebug.debug(model, torch.ones(4, 8), **options).compare()
    assert model(torch.ones(2, 5)).shape == (2, 3)


@pytest.mark.parametrize("view", [lambda own: own, lambda own: own[:], torch.clone])
def test_an_input_that_is_the_models_own_tensor_is_said_to_be_a_copy(debug, view):
    model = nn.Sequential(nn.Linear(3, 3))
    skipped = debug(model, view(model[0].weight.detach()), target="torch").compare().skipped
    assert [text.partition(",")[0] for text in skipped] == (
        [] if view is torch.clone else ['An input is the model\'s own "0.weight"']
    )
