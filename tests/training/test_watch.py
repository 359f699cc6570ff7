import contextlib
import copy
import pickle
import random

import pytest
import torch
from torch import nn

import gdebug
from tests.training.oracles import assert_equal_training


class Fragile(nn.Module):
    """The loss stays finite, but `sqrt` has no gradient where the dropout leaves only zeros."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        self.dropout = nn.Dropout(0.25)

    def forward(self, x, *, scale=1.0):
        h = self.norm(self.first(x))
        length = self.dropout(h).square().sum(-1, keepdim=True).sqrt()
        return (self.last(h) * length * scale * (1 + random.random())).square().mean()


def steady():
    model = Fragile()
    model.dropout.p = 0.0
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def loop(model, optimizer, batches, accumulate=1, context=contextlib.nullcontext):
    for at, x in enumerate(batches, 1):
        with context():
            loss = model(x, scale=0.5)
        loss.backward()
        if at % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def first_nan(session):
    run = session.run()
    run.break_on(nonfinite=True)
    return run.resume().node


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_nan_from_a_dropouts_draw_is_stopped_and_found_again(accumulate, autocast):
    model, batches = Fragile(), torch.randn(400, 8, 4)
    optimizer, losses, whole = torch.optim.AdamW(model.parameters(), 0.01), [], []
    model.register_forward_hook(lambda *call: losses.append(call[2].detach()))
    model.first.weight.register_hook(lambda gradient: whole.append(bool(gradient.isfinite().all())))
    with (
        pytest.raises(gdebug.RunError, match="weights are whole"),
        gdebug.watch(model, optimizer) as watcher,
    ):
        loop(model, optimizer, batches, accumulate, lambda: torch.autocast("cpu", enabled=autocast))
    at = whole.index(False)
    assert watcher.steps == at // accumulate
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert torch.equal(watcher.batch[0][0], batches[at])
    torch.manual_seed(99)
    model.eval()
    with watcher.debug() as session:
        for _ in range(2):
            torch.rand(5), random.random()
            node = first_nan(session)
            assert (node.phase, session.optimized.node(node.forward).op) == ("backward", "sqrt")
            assert ".sqrt()" in node.source.code
        loss = session.run().resume().outputs[session.optimized.training.loss]
        assert float(loss) == float(losses[at])
        assert session.compare().export.ok
    assert not model.training


def test_a_healthy_loop_is_left_alone_and_nothing_stays_on_the_model():
    (model, optimizer), batches = steady(), torch.randn(12, 8, 4)
    plain = copy.deepcopy(model)
    random.seed(0)
    with gdebug.watch(model, optimizer) as watcher:
        twin = copy.deepcopy(model)
        loop(model, optimizer, batches, 3)
        twin(batches[0] * torch.nan).backward()
    random.seed(0)
    loop(plain, torch.optim.AdamW(plain.parameters(), 0.01), batches, 3)
    assert_equal_training(model, plain)
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert not optimizer._optimizer_step_pre_hooks
    with pytest.raises(gdebug.UsageError, match="4 steps were watched"):
        watcher.debug()


def test_a_bad_input_in_a_reused_buffer_leaves_weights_and_statistics_whole():
    (model, optimizer), batches, buffer = steady(), torch.randn(6, 8, 4), torch.empty(8, 4)
    batches[4, 0, 0] = torch.nan
    with (
        pytest.raises(gdebug.RunError, match=r"Step 2 .* micro-batch 2 of 3"),
        gdebug.watch(model, optimizer) as watcher,
    ):
        loop(model, optimizer, (buffer.copy_(x) for x in batches), 3)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    with watcher.debug() as session:
        assert first_nan(session).scope == ("first",)
    with torch.no_grad():
        model.last.bias.add_(1)
    with pytest.warns(UserWarning, match="weights have changed"):
        watcher.debug().close()


@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_that_a_scaler_skips_do_not_stop_it(fused):
    model, scaler = steady()[0], torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with gdebug.watch(model, optimizer) as watcher:
        for x in torch.randn(25, 8, 4):
            with torch.autocast("cpu", torch.float16):
                loss = model(x)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**20
    assert 0 < optimizer.state[model.last.bias]["step"] == watcher.steps < 25


def test_large_and_sparse_gradients_are_no_alarm():
    model = nn.Embedding(4, 4, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-38)
    with gdebug.watch(model, optimizer) as watcher:
        (model(torch.arange(4)) * 3e38).sum().backward()
        optimizer.step()
    assert watcher.steps == 1


def test_a_closure_is_checked_before_its_update():
    model = steady()[0]
    before, optimizer = copy.deepcopy(model), torch.optim.LBFGS(model.parameters())

    def closure():
        (loss := model(torch.full((8, 4), torch.inf))).backward()
        return loss

    with gdebug.watch(model, optimizer), pytest.raises(gdebug.RunError, match="Step 1"):
        optimizer.step(closure=closure)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_the_loops_own_loss_and_a_model_that_trains_in_eval_mode():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.ReLU()).eval(), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(output):
        return (output * 0 + 0 * model[0].bias).sqrt().sum()

    with gdebug.watch(model, optimizer) as watcher, pytest.raises(gdebug.RunError):
        loss(model(x)).backward()
        optimizer.step()
    with watcher.debug(loss) as session:
        assert not any("bernoulli" in node.op for node in session.exported.nodes)
        assert session.optimized.node(first_nan(session).forward).op == "sqrt"


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_batch_is_kept_when_memory_runs_out(in_backward):
    (model, optimizer), batches = steady(), [torch.randn(n, 4) for n in (8, 8, 64, 8)]

    def allocate(_, *tensors):
        torch.empty(1 << 50 if len(tensors[0][0]) == 64 else 1)

    last = model.last
    hook = last.register_full_backward_pre_hook if in_backward else last.register_forward_hook
    with (
        hook(allocate),
        pytest.raises(RuntimeError, match=r"(?s)allocate memory.*watcher.debug"),
        gdebug.watch(model, optimizer) as watcher,
    ):
        loop(model, optimizer, batches)
    with watcher.debug() as session:
        assert session.exported.values["x"].shape == (64, 4)
        assert len(session.recompute.frontier()) > 1


@pytest.mark.slow
def test_a_compiled_model_with_a_plan_is_watched(debug):
    (model, optimizer), batches = steady(), torch.randn(3, 8, 4)
    batches[2, 0, 0] = torch.nan
    debug(model, batches[0], train=True).recompute.configure(level=1).install()
    compiled = torch.compile(model, backend="aot_eager")
    for watched in (compiled, model):
        with gdebug.watch(watched, optimizer) as watcher, pytest.raises(gdebug.RunError):
            loop(compiled, optimizer, batches)
        optimizer.zero_grad()
        with watcher.debug() as session:
            assert (watcher.steps, first_nan(session).scope) == (2, ("first",))


def test_wrong_arguments_are_named():
    model, optimizer = steady()
    for arguments, message in (((optimizer, model), "Module"), ((model, "adam"), "optimizer")):
        with pytest.raises(gdebug.UsageError, match=message):
            gdebug.watch(*arguments)


def test_an_update_that_spoils_float16_weights_is_told_at_once():
    model = nn.Embedding(4, 4).half()  # a row without a gradient divides zero by an eps of zero
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([0])).sum().backward()
    with pytest.raises(gdebug.RunError, match="step 1 made"), gdebug.watch(model, optimizer):
        optimizer.step()


def test_weights_that_the_last_update_spoiled_are_told_of():
    model, optimizer = steady()
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.warns(UserWarning, match="gradients were finite"), gdebug.watch(model, optimizer):
        loop(model, optimizer, torch.randn(1, 8, 4))


class Recurrent(nn.Module):
    """It takes the logarithm of the last batch."""

    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.Linear(4, 1), None

    def forward(self, x):
        h = x if self.last is None else self.last.log() + x
        self.last = x.detach().clone()
        return self.layer(h).square().mean()


def test_a_state_in_a_plain_attribute_is_kept_with_the_batch():
    model = Recurrent()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(gdebug.RunError, match="Step 3"), gdebug.watch(model, optimizer) as watcher:
        for sign in (1, -1, 1):
            model(sign * torch.ones(2, 4)).backward()
            optimizer.step()
    with watcher.debug() as session:
        assert first_nan(session).op == "log"


def test_gradients_from_torch_func_are_stopped_too():
    model = nn.Linear(4, 1)
    optimizer, weights = torch.optim.SGD(model.parameters(), 0.01), model.state_dict()
    slope = torch.func.grad(lambda w, x: torch.func.functional_call(model, w, x).square().sum())
    with (
        pytest.raises(gdebug.RunError, match=r"not under torch\.func"),
        gdebug.watch(model, optimizer),
    ):
        found = torch.func.vmap(slope, (None, 0))(weights, torch.full((2, 4), torch.nan))
        model.weight.grad = found["weight"].mean(0)
        optimizer.step()


class Length(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().sum(-1).sqrt().mean()


def test_a_batch_that_the_loop_skipped_is_not_accused():
    model, zeros = Length(4, 4, bias=False), torch.zeros(2, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(gdebug.RunError, match="2 of 2"), gdebug.watch(model, optimizer) as watcher:
        model(zeros * torch.nan)
        model(zeros).backward()
        optimizer.step()
    assert torch.equal(watcher.batch[0][0], zeros)


def test_batches_that_share_a_backward_pass_are_all_named_and_kept():
    model = Length(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.raises(gdebug.RunError, match=r"1 of 2. It shares its backward pass with 2,"),
        gdebug.watch(model, optimizer) as watcher,
    ):
        (model(torch.ones(2, 4)) + model(torch.zeros(2, 4))).backward()
        optimizer.step()
    with watcher.debug() as first, watcher.debug(micro_batch=2) as second:
        assert torch.tensor(first.run().resume().gradients["weight"]).isfinite().all()
        assert first_nan(second).op == "div"
    with pytest.raises(gdebug.UsageError, match="kept: 1, 2"):
        watcher.debug(micro_batch=3)


def test_a_copy_or_a_checkpoint_has_the_users_hooks_and_none_of_the_watch():
    model = nn.Linear(2, 2)
    model.register_forward_hook(print)
    with gdebug.watch(model, torch.optim.SGD(model.parameters())):
        saved, twin = pickle.dumps(model), copy.deepcopy(model)
    assert saved == pickle.dumps(model)
    assert list(twin._forward_hooks.values()) == [print] and not twin._forward_pre_hooks
