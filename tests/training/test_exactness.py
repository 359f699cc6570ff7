"""Whatever a plan names, right or wrong, the gradients are those of plain autograd."""

import copy
import ctypes
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gdebug
from gdebug.backends.aten.training.runtime.installed import InstalledPlan
from tests.training.oracles import assert_equal_training

pytestmark = pytest.mark.filterwarnings("ignore:The recompute plan|This is a trace")


class Doubling(torch.autograd.Function):
    """As a Triton kernel does, it writes where PyTorch does not see it."""

    @staticmethod
    def forward(context, x):
        out = torch.zeros_like(x)
        out.numpy()[...] = 2 * x.detach().numpy()
        context.save_for_backward(out)
        return out

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        x.detach().numpy()[...] *= 3
        context.mark_dirty(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.last, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(5)
        self.instance = nn.InstanceNorm1d(5, track_running_stats=True)
        self.lstm, self.gru = nn.LSTM(8, 8, 2, dropout=0.3), nn.GRU(8, 8)
        self.conv, self.attention = nn.Conv1d(5, 5, 3, padding=1), nn.MultiheadAttention(8, 2, 0.2)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.register_buffer("mean", torch.zeros(8))
        self.generator, self.body = torch.Generator().manual_seed(0), body

    def forward(self, x):
        return self.last(self.body(self, self.first(x)).float().tanh()).square().mean()


def input_written_later(_, h):
    made = (h + 1).sin()
    h.mul_(2)
    return made * h.cos()


def written_through_views(_, h):
    h = h * 2
    before = (h + 1).sin()
    h[:, :2] = 0
    h[0].add_(h[1])
    h.transpose(0, 1)[2:].relu_()
    return before + h.cos()


def written_behind_autograds_back(_, h):
    h = h + 1
    made = h.sin()
    h.data.mul_(0.5)
    return made


def weight_swapped(model, h):
    whole = model.last.weight.data
    model.last.weight.data = whole.sign()
    made = model.last(h).sin()
    model.last.weight.data = whole
    return made


def buffer_averaged(model, h):
    made = (h - model.mean).sin()
    model.mean.data.lerp_(h.detach().float().mean((0, 1)), 0.5)
    return made * (h - model.mean).cos()


def statistics_read_then_updated(model, h):
    return (h - model.norm.running_mean[:, None]).sin() + model.norm(h).relu()


def frozen_then_trained(model, h):
    frozen = model.norm.eval()(h).sin()
    return frozen + model.norm.train()(h).sin()


def reshaped_in_place(_, h):
    h = h + 1
    made = (h * 2).sin()
    return made + h.unsqueeze_(0).transpose_(1, 2).cos().transpose(1, 2)[0]


def reseeded(_, h):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        h = functional.dropout(h, 0.5).sin()
    return functional.dropout(h, 0.5).sin()


def without_onednn(model, h):
    unchanged = {"fp32_precision": None} if torch.__version__ >= "2.9" else {}
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, **unchanged):
        return model.conv(h).sin()


def penalty(model, h):
    (slope,) = torch.autograd.grad(model.last(h.sin()).tanh().sum(), h, create_graph=True)
    return (slope * h).sin()


def under_no_grad(model, h):
    with torch.no_grad():
        scale = model.last(h).exp()
    return (h * scale).sin()


def checkpointed(reentrant):
    def layer(t):
        return functional.dropout(t.sin(), 0.5).exp()

    return lambda _, h: checkpoint(layer, h * 2, use_reentrant=reentrant).sin()


BODIES = {
    "dropouts": lambda _, h: functional.dropout1d(functional.alpha_dropout(h, 0.3, True)).sin(),
    "dropout in place": lambda _, h: functional.dropout(h.relu().add(1), 0.5, inplace=True).sin(),
    "dropout of a transpose": lambda _, h: functional.dropout(h.mT.sin()).mT.sin(),
    "noise": lambda _, h: (h * torch.randn_like(h) + torch.rand(8)).sin()[torch.randperm(4)],
    "own generator": lambda model, h: (h * torch.rand(8, generator=model.generator)).sin(),
    "reseeded": reseeded,
    "rrelu": lambda _, h: functional.rrelu(
        functional.rrelu(h, training=True), 0.1, 0.9, True, True
    ),
    "chain in place": lambda _, h: (h * 2).add_(h).add_(1).relu_().sin(),
    "added to itself": lambda _, h: (y := h * 2).add_(y).sin(),
    "out argument": lambda _, h: h * torch.exp(h.detach(), out=torch.empty(0, dtype=h.dtype)),
    "input written later": input_written_later,
    "written through views": written_through_views,
    "written behind autograd's back": written_behind_autograds_back,
    "reshaped in place": reshaped_in_place,
    "foreach": lambda _, h: torch.stack(torch._foreach_exp([h, h * 2])).sin().sum(0),
    "weight swapped": weight_swapped,
    "buffer averaged": buffer_averaged,
    "batch norm twice": lambda model, h: model.norm(model.norm(h).relu()).sin(),
    "statistics read, then updated": statistics_read_then_updated,
    "frozen, then trained": frozen_then_trained,
    "instance norm": lambda model, h: model.instance(h.float()).sin(),
    "spectral norm": lambda model, h: model.spectral(model.spectral(h).sin()).sin(),
    "tied": lambda model, h: model.first(model.first(h.sigmoid()).sin()),
    "recurrent": lambda model, h: model.gru(model.lstm(h.float())[0].float())[0].sin(),
    "attention": lambda model, h: model.attention(h, h, h, need_weights=False)[0].sin(),
    "many results": lambda _, h: (h.sort()[0] * h.max(-1, True)[0] * torch.var_mean(h)[0]).sin(),
    "split": lambda _, h: torch.cat([part.sin() for part in (h * 2).chunk(2, -1)], -1),
    "complex": lambda _, h: torch.fft.irfft((z := torch.fft.rfft(h.float())) * z.conj().exp()),
    "bits": lambda _, h: h * ((h * 2).float().view(torch.int32) % 3),
    "sparse": lambda _, h: (torch.eye(4).to_sparse() @ h.flatten(1).float()).sin().view_as(h),
    "size from data": lambda _, h: h * h[h > 0].sin().sum(),
    "vmap": lambda _, h: torch.vmap(lambda row: (row * 2).sin())(h).sin(),
    "unseen kernel": lambda _, h: Doubling.apply(h.float()).sin(),
    "unseen kernel in place": lambda _, h: Dirty.apply(h.float() + 1).sin(),
    "other kernel flags": without_onednn,
    "gradient penalty": penalty,
    "no_grad": under_no_grad,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


def every_key(model, x):
    """Each result of each op, with no regard for what a planner would allow."""
    stack, names, ran = [""], {m: n for n, m in model.named_modules()}, []

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            name = op.overloadpacket.__name__
            results = len(out) if isinstance(out, list | tuple) else 1
            if not op.is_view:
                kinds = [kind for kind in ("batch_norm", "scaled_dot_product") if kind in name]
                ran.append((stack[-1], kinds[0] if kinds else name, results))
            return out

    for part in model.modules():
        part.register_forward_pre_hook(lambda part, _: stack.append(names[part]))
        part.register_forward_hook(lambda *_: stack.__delitem__(-1))
    with Ops():
        model(x)
    places = [(module, op) for module, op, _ in ran]
    return [
        (
            module,
            f"{op}.{result}:{places[: at + 1].count((module, op))}/{places.count((module, op))}",
        )
        for at, (module, op, results) in enumerate(ran)
        for result in range(results)
    ]


def train(model, x, autocast=False):
    """Two forward passes that are both pending, two backward passes, and one more step."""
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        first, second = model(x), model(x.flip(0))
    torch.rand(3)
    second.backward(retain_graph=True)
    (first + second).backward()
    model(2 * x).backward()
    return torch.rand(3)


@pytest.mark.parametrize("body", BODIES)
def test_any_keys_give_eagers_gradients(body):
    x, rng = torch.randn(4, 5, 8), random.Random(0)
    start = Net(BODIES[body])
    for autocast in (False, True)[: 1 + (body not in ("sparse", "recurrent"))]:
        plain = copy.deepcopy(start)
        after = train(plain, x, autocast)
        with torch.autocast("cpu", enabled=autocast):
            keys = every_key(copy.deepcopy(start), x)
        for share in (1, 0.8, 0.5, 0.5):
            model, plan = copy.deepcopy(start), {}
            for module, key in rng.sample(keys, int(share * len(keys))):
                plan[module] = f"{plan.get(module, '')} {key}"
            with InstalledPlan(model, plan, []):
                assert torch.equal(train(model, x, autocast), after)
            assert_equal_training(model, plain)


def unseen_write(_, h):
    h = h + 1
    before = (h * 2).sin()
    h.detach().numpy()[0] = 0
    return before + h.sin()


def extension_writes(_, h):
    h = h + float(h.detach().sum())  # no fake tensor gets past this line
    before = (h * 2).sin()
    with torch._C.DisableTorchFunction():  # as C code does, it takes the address without a call
        ctypes.memset(h.data_ptr(), 0, 64)
    return before + h.sin()


PLANNED = BODIES | {"NumPy writes": unseen_write, "an extension writes": extension_writes}


@pytest.mark.filterwarnings("ignore:The model's own checkpoint")
@pytest.mark.parametrize("body", PLANNED)
def test_the_fullest_plan_gives_eagers_gradients(debug, body):
    model, x = Net(PLANNED[body]), torch.randn(4, 5, 8)
    session = debug(model, x, train=True)
    model.generator.manual_seed(0)
    plain = copy.deepcopy(model)
    session.recompute.plan = session.optimized.values
    assert session.recompute.extra_flops
    with session.recompute.install():
        assert torch.equal(train(model, x), train(plain, x))
    assert_equal_training(model, plain)


def fully_planned(debug, model, x, **options):
    session = debug(model, x, train=True, **options)
    session.recompute.plan = session.optimized.values
    session.recompute.install()
    return model


def test_a_gradient_of_a_gradient(debug):
    model, x = Net(BODIES["dropouts"]), torch.randn(4, 5, 8, requires_grad=True)
    plain = copy.deepcopy(model)
    for module in (fully_planned(debug, model, x), plain):
        torch.manual_seed(1)
        torch.autograd.grad(module(x), x, create_graph=True)[0].square().sum().backward()
    assert_equal_training(model, plain)


@pytest.mark.parametrize("written", ["dropped", "weight", "input"])
def test_a_saved_tensor_that_was_written_to_is_an_error(debug, written):
    seen = []
    model, x = Net(lambda _, h: h.sin()), torch.randn(4, 5, 8)
    plain = copy.deepcopy(model)
    for module in (plain, fully_planned(debug, model, x)):
        module.last.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        loss = module(x)
        with torch.no_grad():
            {"dropped": seen.pop(), "weight": module.last.weight, "input": x}[written].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as error:
            loss.backward()
    assert isinstance(error.value, gdebug.RunError)


def test_a_write_within_the_forward_pass_is_an_error_as_in_autograd():
    model = Net(lambda _, h: h.exp().add_(1))
    InstalledPlan(model, {"": "exp add_"}, [])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.randn(4, 5, 8)).backward()


@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda t: t.untyped_storage().resize_(0)])
def test_what_only_a_repeat_needs_is_guarded_too(change):
    model = Net(lambda model, h: (h + model.mean).sin())
    InstalledPlan(model, {"": "add"}, [])
    loss = model(torch.randn(4, 5, 8))
    change(model.mean)
    with pytest.raises(gdebug.RunError, match=r"written to|freed"):
        loss.backward()


def test_a_chain_of_thousands_of_ops_needs_no_deep_stack():
    def body(_, h):
        for _ in range(3000):
            h = h + 0.001
        return h

    model, x = Net(body), torch.randn(4, 5, 8)
    plain = copy.deepcopy(model)
    InstalledPlan(model, {"": " ".join(f"add:{n + 1}/3000" for n in range(3000)) + " tanh"}, [])
    for module in (model, plain):
        module(x).backward()
    assert_equal_training(model, plain)


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_a_step_even_without_the_collector(debug, backward):
    alive = []

    class Storages(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and not op.is_view:
                alive.append(weakref.ref(out.untyped_storage()))
            return out

    x = torch.randn(4, 5, 8)
    model = fully_planned(debug, Net(BODIES["dropout in place"]), x)
    gc.disable()
    try:
        with Storages():
            model(x).backward() if backward else model(x)
        model.zero_grad()
        assert len(alive) > 10
        assert not any(storage() is not None for storage in alive)
    finally:
        gc.enable()


def test_a_step_that_is_interrupted_leaves_nothing_switched_on(debug):
    model, x = Net(lambda _, h: h.sin()), torch.randn(4, 5, 8)
    plain = copy.deepcopy(model)
    fully_planned(debug, model, x)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.last.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    torch.func.grad(torch.sum)(x)  # it refuses to run under saved-tensor hooks
    assert not torch._C._len_torch_dispatch_stack()
    for module in (model, plain):
        module(x).backward()
    assert_equal_training(model, plain)
