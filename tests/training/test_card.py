"""`plan_for="cuda"`. Only a card can say whether it is right, and `make gpu` asks one."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

import gdebug
from benchmarks.training_models import Task, bert, gpt2, llama, measured_total
from gdebug.backends.aten.training.forecast.card import IN_FLOAT32
from tests.training.oracles import lowest

CARD = {"train": True, "plan_for": "cuda"}


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, gpt2, llama])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_card_runs_the_planned_ops_in_the_predicted_memory(debug, torch_device, make, precision):
    if torch_device != "cuda":
        pytest.skip("the prediction is for a card")
    task = make(4, 256, 8, 256)
    recompute = lowest(debug(task.model, task.inputs, precision=precision, **CARD))
    predicted, task = recompute.footprint("adamw", 2).total_bytes, task.to("cuda")
    task.step()  # cuBLAS takes its workspace
    task.model.zero_grad()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The recompute plan")
        measured = measured_total(Task(recompute.apply(), task.inputs), torch.optim.AdamW, 2)
    assert predicted == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "precision", "kernel"),
    [
        (gpt2, "bf16", "_scaled_dot_product_flash_attention"),
        (bert, None, "_scaled_dot_product_efficient_attention"),
        (llama, None, "_safe_softmax"),  # neither kernel takes grouped heads in float32
    ],
)
def test_attention_and_dropout_are_a_cards(debug, make, precision, kernel):
    task = make(1, 32, 2, 12)
    session = debug(task.model, task.inputs, precision=precision, **CARD)
    ops = {node.op for node in session.exported.nodes}
    assert kernel in ops
    assert ("rng_state" in session.recompute.configure(level=1).code()) == (make is not llama)
    assert "bernoulli_" not in ops and ("native_dropout" in ops or make is llama)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, dropout=0.1)

    def forward(self, x):
        if torch.rand([]) < 0.9:  # LayerDrop
            return x.sum()
        return self.attention(x, x, x, need_weights=False)[0].softmax(-1).square().sum()


def test_the_result_says_what_it_assumes_and_keeps_a_margin(debug):
    session = debug(Skipping(), torch.randn(64, 2, 16), precision="bf16", **CARD)
    recompute, nodes = session.recompute, {node.op: node for node in session.exported.nodes}
    assert "_scaled_dot_product_flash_attention" in nodes
    assert session.exported.values[nodes["_softmax"].outputs[0]].dtype == "float32"
    found = recompute.footprint()
    assert "prediction" in str(found) and "the context 768.0 MiB" in str(found)
    foreach = recompute.footprint(partial(torch.optim.Adam, foreach=True))
    assert found.curve == foreach.curve
    assert not recompute.fit(total=found.total_bytes + found.margin_bytes + 2).plan
    assert not recompute.fit(total=found.total_bytes, margin=0).plan
    with pytest.raises(gdebug.BudgetError, match=r"(?s)with the margin.*margin= sets another"):
        recompute.fit(total=found.total_bytes)
    with pytest.raises(gdebug.SetupError, match="plan_for=None"):
        session.run()


def test_each_widened_op_has_a_rule_in_cudas_autocast_and_none_in_the_cpus():
    def has_rule(name, key):
        packet = getattr(torch.ops.aten, name)
        names = (getattr(packet, overload).name() for overload in packet.overloads())
        known = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        return not known.isdisjoint(names)

    assert not [name for name in IN_FLOAT32 if not has_rule(name, "AutocastCUDA")]
    assert not [name for name in IN_FLOAT32 if has_rule(name, "AutocastCPU")]
