import copy
import random

import pytest
import torch
from torch import nn

from benchmarks.training_models import gpt2, measured_peak
from gdebug.examples.training import LanguageModel, small_language_model
from tests.training.oracles import assert_same, autograd


@pytest.mark.slow
def test_the_code_runs_and_costs_what_it_says(debug):
    model, inputs = small_language_model(4, dropout=0.0)
    recompute = debug(model, inputs, train=True).recompute
    code = recompute.fit(recompute.peak_bytes // 2).checkpoint_code()
    assert "Checked against eager's gradients on the example: largest error 0." in code
    stated = float(code.split("peak ")[1].split(" MiB")[0]) * 2**20
    before = measured_peak(lambda: model(*inputs).backward())
    model.zero_grad()
    exec(code, {"model": model})
    after = measured_peak(lambda: model(*inputs).backward())
    assert after == pytest.approx(stated, rel=0.1)
    assert after < 0.55 * before


class Jitter(nn.Module):
    def forward(self, x):
        return x * random.random()


def stack(first, last):
    blocks = ([first(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), last()] for _ in range(3))
    return nn.Sequential(nn.Linear(8, 8), *(nn.Sequential(*block) for block in blocks))


def square(output):
    return output.square().mean()


@pytest.mark.parametrize(
    ("first", "last"), [(lambda: nn.ReLU(inplace=True), nn.Identity), (nn.Identity, nn.RReLU)]
)
def test_layers_that_plain_checkpoint_gets_wrong(debug, first, last):
    model, x = stack(first, last), torch.randn(64, 8)
    expected = autograd(model, (x,), square)
    exec(debug(model, x, train=True, loss=square).recompute.checkpoint_code(), {"model": model})
    assert "forward" in vars(model[1])
    assert_same(autograd(model, (x,), square), expected, atol=0)


def test_gradients_that_it_cannot_keep_give_a_reason_and_no_code(debug):
    model = stack(Jitter, nn.Identity)
    recompute = debug(model, torch.randn(64, 8), train=True, loss=square).recompute
    with pytest.warns(UserWarning, match=r"cannot keep this model's gradients.*is off by"):
        code = recompute.checkpoint_code()
    assert all(line.startswith("# ") for line in code.splitlines())


@pytest.mark.slow
def test_it_says_which_buffers_differ_and_the_trial_leaves_no_trace(debug):
    model, task = stack(nn.Identity, lambda: nn.BatchNorm1d(8)), gpt2(2, 32, 2, 8)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    code = debug(model, torch.ones(4, 8), train=True, loss=square).recompute.checkpoint_code()
    assert "buffers unlike eager's, such as '1.4.running_mean'" in code
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert "forward" not in vars(model[1])
    assert "Checked" in debug(task.model, task.inputs, train=True).recompute.checkpoint_code()
    assert task.model.config.use_cache
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_model_that_cannot_run_is_said_to_be_unchecked(debug):
    with torch.device("meta"):
        model, tokens = LanguageModel(2, 0.1), torch.zeros(4, 8, dtype=torch.long)
    code = debug(model, (tokens, tokens), train=True).recompute.checkpoint_code()
    assert "Not checked against eager's gradients: the model or its inputs have no data" in code


class Named(nn.Module):
    def __init__(self, key):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)) for _ in range(4))
        self.parts, self.key = nn.ModuleDict({key: nn.Sequential(*blocks)}), key

    def forward(self, x):
        return self.parts[self.key](x).sum()


@pytest.mark.parametrize("key", ["{1/0}", "a\"b'c", "a\\tb", "a\nb", "é"])
@pytest.mark.parametrize("kind", ["code", "checkpoint_code"])
def test_a_modules_name_stays_text(debug, key, kind):
    model, x = Named(key), torch.ones(2048, 8)
    before = measured_peak(lambda: model(x).backward())
    recompute = debug(model, x, train=True).recompute.configure(level=1)
    exec(getattr(recompute, kind)(), {"model": model})
    assert measured_peak(lambda: model(x).backward()) < 0.6 * before


@pytest.mark.slow
def test_the_cache_is_switched_off_in_each_part_that_has_a_config_of_its_own(debug):
    import transformers

    config = transformers.T5Config(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model, tokens = transformers.T5ForConditionalGeneration(config), torch.randint(20, (2, 6))
    session = debug(model, {"input_ids": tokens, "labels": tokens}, train=True)
    assert "Checked against eager's gradients" in session.recompute.checkpoint_code()
    assert model.decoder.config.use_cache
