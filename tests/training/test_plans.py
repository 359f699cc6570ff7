import itertools
import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import gdebug
from gdebug.examples.training import small_language_model
from gdebug.recompute.parse import parse_config, parse_size


@pytest.fixture(scope="module")
def shared():
    with gdebug.debug(*small_language_model(3), train=True) as session:
        yield session


@pytest.fixture
def session(shared):
    shared.recompute.reset()
    return shared


def repeats(session, op):
    return [n.scope[0] for n in session.optimized.nodes if n.phase == "recompute" and n.op == op]


@pytest.mark.slow
def test_an_option_states_its_count_bytes_formula_cost_and_effect(session):
    gelu, before = session.recompute["Gelu+"], session.memory().peak_bytes
    assert (gelu.count, gelu.saved_bytes, gelu.flops) == (
        3,
        3 * 16 * 64 * 256 * 4,
        3 * 16 * 64 * 256,
    )
    assert gelu.formula == f"batch × seq × {3 * 256 * 4}"
    assert session.recompute["MatMul+Mul+Softmax+"].formula == f"batch × seq² × {3 * 4 * 4}"
    change = gelu.peak_change
    assert not gelu.enabled
    session.recompute.enable("Gelu+")
    assert gelu.enabled
    assert session.memory().peak_bytes - before == change < 0
    assert repeats(session, "gelu") == ["layer.2", "layer.1", "layer.0"]
    assert "gelu_recompute" in session.diff().added
    assert session.optimized.node("gelu_recompute").created_by == "Recompute"
    assert "Gelu+" in repr(session.recompute)
    assert json.loads(json.dumps(session.recompute.to_dict()))["config"] == "Gelu+:1:-1"


def test_some_occurrences_or_one_activation(session):
    session.recompute.configure(" Gelu+:1:2 , LayerNorm+:0:-1,")
    assert repeats(session, "gelu") == ["layer.1", "layer.0"]
    session.recompute.disable("gelu").enable("gelu_2")
    assert repeats(session, "gelu") == ["layer.2", "layer.1"]
    session.recompute.disable("Gelu+")
    assert (session.recompute.extra_flops, repeats(session, "gelu")) == (0, [])


def test_one_switch_recomputes_within_each_layer(session):
    session.recompute.level = 1
    assert session.recompute.level == 1
    scopes = {node.scope[0] for node in session.optimized.nodes if node.phase == "recompute"}
    assert scopes == {"layer.0", "layer.1", "layer.2"}
    assert session.recompute["Gelu+"].chosen == 3


@pytest.mark.parametrize(
    "entry",
    ["Gelo+:1:-1", "Gelu+:2:-1", "Gelu+:x:1", "Gelu+:1:-2", "Gelu+:1", "Gelu+:1:1.5", ":1:1"],
)
def test_a_bad_entry_is_named_and_changes_nothing(session, entry):
    plan = session.recompute.enable("Gelu+", 1).plan
    with pytest.raises(gdebug.UsageError) as error:
        session.recompute.configure(f"LayerNorm+:1:-1,{entry}")
    assert f'"{entry}"' in str(error.value)
    assert session.recompute.plan == plan


def test_the_planners_peak_and_flops_are_those_of_the_rewritten_graph(session):
    rng, names = random.Random(0), sorted(session.optimized.values)
    for share in (0.05, 0.2, 0.4, 0.6, 0.8, 0.95, 1):
        session.recompute.plan = rng.sample(names, int(share * len(names)))
        repeated = [node for node in session.optimized.nodes if node.phase == "recompute"]
        assert session.recompute.peak_bytes == session.memory().peak_bytes
        assert session.recompute.extra_flops == sum(node.flops for node in repeated)


def test_extra_flops_are_what_torch_counts(session):
    counts, inputs = [], small_language_model(3)[1]
    for level in (0, 1):
        applied = session.recompute.configure(level=level).apply()
        with FlopCounterMode(display=False) as counter:
            applied(*inputs).backward()
        counts.append(counter.get_total_flops())
    assert session.recompute.extra_flops == pytest.approx(counts[1] - counts[0], rel=0.05)


@pytest.mark.slow
def test_fit_meets_its_budget_or_names_the_lowest_peak(session):
    recompute, full = session.recompute, session.memory().peak_bytes
    costs = []
    for share in (1, 0.8, 0.6, 0.45):
        costs.append(recompute.fit(int(share * full)).extra_flops)
        assert session.memory().peak_bytes <= share * full
    assert 0 == costs[0] < costs[1] < costs[2] < costs[3]
    plan = recompute.plan
    with pytest.raises(gdebug.BudgetError, match="lowest reachable peak") as error:
        recompute.fit("1 KiB")
    assert recompute.plan == plan
    assert str(error.value.lowest_bytes) in str(error.value)
    assert recompute.fit(error.value.lowest_bytes).peak_bytes <= error.value.lowest_bytes


def test_a_whole_card_holds_weights_and_optimizer_state_too(session):
    model, inputs = small_language_model(3)
    weights = sum(4 * parameter.numel() for parameter in model.parameters())
    card = session.memory().peak_bytes + weights + sum(t.nbytes for t in inputs) + 8000
    assert session.recompute.fit(total=card, optimizer="sgd").extra_flops == 0
    assert session.recompute.fit(total=card, optimizer="adam").extra_flops > 0
    assert session.memory().peak_bytes + 3 * weights <= card
    for arguments in ({}, {"total": "lots"}, {"total": card, "optimizer": "lion"}, {"budget": -1}):
        with pytest.raises(gdebug.UsageError):
            session.recompute.fit(**arguments)


@pytest.mark.slow
def test_on_a_small_graph_fit_finds_what_exhaustive_search_finds(debug):
    widths = [16, 96, 24, 128, 40, 8]
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.GELU())]
    session = debug(nn.Sequential(*layers), torch.randn(512, 16), train=True, loss=torch.sum)
    names = [n.outputs[0] for n in session.optimized.nodes if n.op in ("addmm", "gelu")][:-1]
    subsets = (s for size in range(len(names) + 1) for s in itertools.combinations(names, size))
    prices = []
    for subset in subsets:
        session.recompute.plan = subset
        prices.append((session.recompute.peak_bytes, session.recompute.extra_flops))
    for budget in sorted({peak for peak, _ in prices})[:25]:
        best = min(flops for peak, flops in prices if peak <= budget)
        assert session.recompute.fit(budget).extra_flops == best


@given(st.text("Gelu+:,-012 x\n٣", max_size=24) | st.text(max_size=12))
@pytest.mark.slow
def test_any_text_is_read_or_refused(text):
    for read in (
        lambda: [e.count + 1 for e in parse_config(text, (0, 1))],
        lambda: [parse_size(text)],
    ):
        try:
            numbers = read()
        except gdebug.UsageError:
            continue
        assert all(isinstance(number, int) and number >= 0 for number in numbers)


def test_sizes():
    sizes = [parse_size(text) for text in ("24 GiB", "1.5GB", "512 mib", "12", 3.9, "7 B")]
    assert sizes == [24 << 30, 1_500_000_000, 512 << 20, 12, 3, 7]
