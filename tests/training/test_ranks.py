"""`world_size=`: the step of one rank, against two real processes on gloo."""

import json
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import gdebug
from tests.training import gloo_rank
from tests.training.oracles import lowest

pytestmark = pytest.mark.slow
SHARDINGS = ("fsdp", "tensor_parallel")


@pytest.fixture(scope="module")
def ranked():
    """One session, since each starts a worker. `chosen` has the function that shards."""
    task, chosen = gloo_rank.TASKS["llama"](), [gloo_rank.fsdp]
    options = {"world_size": 2, "parallelize": lambda *given: chosen[0](*given)}  # noqa: PLW0108
    with gdebug.debug(task.model, task.inputs, train=True, **options) as session:

        def sharded_by(shard):
            chosen[0] = shard
            session.configure(inputs=dict(task.inputs), world_size=2, plan_for=None, dims=None)
            session.recompute.reset()
            return session

        yield task, sharded_by


@pytest.fixture(scope="module")
def two_ranks(ranked, tmp_path_factory):
    """What was predicted, and what each rank found. The ranks compare their gradients."""
    folder, predicted, code = tmp_path_factory.mktemp("ranks"), {}, {}
    for name in SHARDINGS:
        session = ranked[1](getattr(gloo_rank, name))
        plain, recompute = session.recompute.peak_bytes, lowest(session)
        assert recompute.peak_bytes < 0.7 * plain
        drawn = (node.op for node in session.optimized.nodes if node.domain == "c10d")
        code[name] = recompute.code()
        predicted[name] = {
            "collectives": Counter(op.replace("_", "") for op in drawn),
            "totals": [recompute.footprint("adamw", n).total_bytes for n in (1, 2)],
        }
    (folder / "cases").write_text(json.dumps(code))
    command, root = [sys.executable, "-m", gloo_rank.__name__], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), folder], cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return predicted, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", SHARDINGS)
def test_real_ranks_run_the_drawn_collectives_in_the_predicted_memory(two_ranks, name):
    predicted, ranks = two_ranks
    for found in ranks:
        assert found[name]["collectives"] == predicted[name]["collectives"] != {}
        assert predicted[name]["totals"] == pytest.approx(found[name]["totals"], rel=0.03)


def test_a_sharded_model_is_refused_with_the_way_and_still_trains(two_ranks):
    errors = two_ranks[1][0]["refused"]
    assert len(errors) == 8
    assert all("sharded already" in error and "parallelize=" in error for error in errors)


def test_sizes_are_a_ranks_and_the_users_side_is_left_alone(ranked):
    task, session = ranked[0], ranked[1](gloo_rank.fsdp)
    whole = sum(p.nbytes for p in task.model.parameters())
    layer = sum(p.nbytes for p in task.model.model.layers[0].parameters())
    session.recompute.level = 1
    session.configure(world_size=4)
    found = session.recompute.footprint()
    assert not session.recompute.plan
    assert found.gradient_bytes == whole / 4
    assert (found.weight_bytes, found.optimizer_bytes) == pytest.approx(
        (whole / 4, whole / 2), 0.01
    )
    gathers = [n for n in session.exported.nodes if n.op == "all_gather" and n.scope]
    assert [node.attributes["bytes"] for node in gathers[:2]] == [layer, layer]
    weights = found.curve.parts["weights"]
    assert max(weights) - weights[-1] > layer
    assert not distributed.is_initialized()
    assert all(type(p) is nn.Parameter and p.grad is None for p in task.model.parameters())
    for work in (session.run, session.compare, session.profile):
        with pytest.raises(gdebug.SetupError, match="planned, but not run"):
            work()
    session.configure(world_size=2)
    assert session.recompute.level == 1


def test_weights_that_stay_gathered_count_beside_the_gradients_and_the_state(ranked):
    def staying(model, mesh):
        gloo_rank.fsdp(model, mesh)
        model.set_reshard_after_backward(False)

    whole = sum(p.nbytes for p in ranked[0].model.parameters())
    found = ranked[1](staying).recompute.footprint()
    assert found.gradient_bytes == whole / 2
    assert sum(part[-1] for part in found.curve.parts.values()) >= 3 * whole


def test_the_largest_batch_of_a_rank_on_a_card_is_saved(ranked, tmp_path):
    session = ranked[1](gloo_rank.fsdp)
    session.configure(plan_for="cuda")
    found = session.recompute.largest("batch", total="3 MiB", margin=0)
    assert found > found.without_recompute > 0
    assert found.footprint.total_bytes <= 3 << 20
    session.save(tmp_path / "rank.gdebug")
    with gdebug.load(tmp_path / "rank.gdebug") as loaded:
        assert loaded.recompute.footprint(margin=0) == found.footprint
        assert loaded.recompute.to_dict()["footprint"] == found.footprint.to_dict()
        assert loaded.recompute.code() == session.recompute.code()


def test_what_cannot_be_sharded_is_a_clear_error(ranked, debug):
    lock = threading.Lock()
    for shard, message in (
        (lambda model, mesh: 1 / 0, "cannot be sharded over 2 ranks. ZeroDivisionError"),
        (lambda model, mesh: nn.Sequential(model), "in place"),
        (lambda model, mesh: nn.parallel.DistributedDataParallel(model), "DDP shards nothing"),
        (lambda model, mesh: lock.locked(), "cannot be pickled"),
    ):
        with pytest.raises(gdebug.GdebugError, match=message):
            ranked[1](shard)
    with pytest.warns(UserWarning, match="sharded no parameter"):
        ranked[1](lambda model, mesh: None)
    with pytest.warns(UserWarning, match="CPU offload is not followed"):
        ranked[1](
            lambda model, mesh: fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
        )
    for options, message in (
        ({"parallelize": print}, "needs train=True and world_size="),
        ({"world_size": 0}, "whole number"),
        ({"world_size": 2, "device": "cuda"}, "plan_for="),
    ):
        with pytest.raises(gdebug.UsageError, match=message):
            debug(nn.Linear(2, 1), torch.ones(1, 2), train=True, **options)
