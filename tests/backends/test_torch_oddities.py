"""Layouts, casts and writes that a pass or a copy can lose, against eager mode."""

import copy
import subprocess
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import gdebug

aten = torch.ops.aten
NOT_DENSE = {
    "sliced": lambda: torch.arange(12.0).view(2, 6)[:, ::2],
    "expanded": lambda: torch.arange(3.0).expand(2, 3),
    "of a large tensor": lambda: torch.arange(6e5).view(2, -1, 3)[:, -1],
}


def bumped(x):
    return x.contiguous().add_(1) + x


@pytest.mark.parametrize("layout", NOT_DENSE)
def test_an_input_that_is_not_dense_stays_so_and_a_saved_session_too(debug, tmp_path, layout):
    make = NOT_DENSE[layout]
    session = debug(bumped, make(), target="torch")
    np.testing.assert_array_equal(*session.run().resume().outputs.values(), bumped(make()))
    session.save_model(tmp_path / "a.pt2")
    assert torch.export.load(tmp_path / "a.pt2").module()(make())[0].equal(bumped(make()))
    session.save(tmp_path / "a.gdebug")
    with gdebug.load(tmp_path / "a.gdebug", bumped) as live:
        np.testing.assert_array_equal(*live.run().resume().outputs.values(), bumped(make()))


def test_mixed_precision_keeps_the_models_own_float(debug):
    class Offset(nn.Linear):
        def forward(self, x):
            return super().forward(x).float() + 1000

    model, x = Offset(4, 4), torch.ones(2, 4)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    outputs = debug(model, x, target="torch", precision="bf16").run().resume().outputs
    np.testing.assert_array_equal(*outputs.values(), expected)


def test_a_constant_output_is_new_on_each_call(debug, tmp_path):
    session = debug(lambda x: (x + 1, torch.zeros(3)), torch.ones(3), target="torch")
    session.save_model(tmp_path / "a.pt2")
    saved = torch.export.load(tmp_path / "a.pt2").module()
    saved(torch.ones(3))[1].add_(5)
    assert not saved(torch.ones(3))[1].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "old", "new"),
    [
        (lambda x: x.relu() * 2, -torch.ones(4), aten.relu.default, aten.relu_.default),
        (lambda x: x.conj() * 2, torch.tensor([1j]), aten._conj.default, aten.alias.default),
    ],
)
def test_a_script_shows_a_write_and_an_imaginary_part(debug, tmp_path, model, x, old, new):
    session = debug(model, x, target="torch")

    @session.passes.register
    def careless(module):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new

    session.blame().save_repro(tmp_path)
    done = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, check=False)
    assert b"is wrong" in done.stdout


def test_scratch_space_that_depends_on_the_data_is_unknown(debug):
    memory = debug(lambda x: x[x > 0].sum(), torch.ones(8, 8), target="torch").memory()
    assert memory.unknown == ("index (scratch)",) and "Lower bounds" in str(memory)


class WritesInRegions(nn.Linear):
    def __init__(self, region):
        super().__init__(4, 4)
        self.region = region
        self.register_buffer("queue", torch.ones(2, 4))
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("shown", torch.ones(2, 4))

    def forward(self, x):
        before = self.queue.sum()
        with self.region():
            self.weight.div_(2)
            self.queue[0].add_(x)
            row = self.shown[1]
            with torch.autocast("cpu", enabled=False):
                x.mul_(3)
        row.add_(1)
        with self.region():
            self.count += 1
        return super().forward(x) + self.queue.sum() + before + self.shown


@pytest.mark.parametrize("region", [torch.no_grad, torch.enable_grad], ids=["no_grad", "plain"])
@pytest.mark.slow
def test_writes_inside_regions_go_to_copies(debug, region):
    model = WritesInRegions(region).requires_grad_(region is torch.no_grad)
    twin, untouched = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    expected = twin(torch.ones(4)).detach()
    session = debug(model, torch.ones(4), target="torch")
    for off in ([], ["Inline"]):
        session.passes.disable(*off)
        assert (found := session.compare()).ok and not found.skipped, found
        session.profile(repeats=1)
        for graph in ("exported", "optimized"):
            np.testing.assert_allclose(
                *session.run(graph).resume().outputs.values(), expected, 1e-6
            )
    torch.testing.assert_close(model.state_dict(), untouched, rtol=0, atol=0)


def selected(x):
    kept = x[x > 0].unsqueeze(1).reshape(-1).mul_(2)
    return x.cos() + kept.sum()


def repointed(x):
    kept = torch.empty(0).set_(x.sin())
    return x.cos() + kept


def filled(x):
    kept = torch.empty(0)
    torch.sin(x, out=kept)
    return x.cos() + kept


@pytest.mark.parametrize(
    ("model", "kept"), [(selected, "index"), (repointed, "sin"), (filled, "empty")]
)
@pytest.mark.slow
def test_a_storage_is_held_whole_while_any_alias_needs_it(debug, model, kept):
    memory = debug(model, x := torch.rand(64, 64) + 1, target="torch").memory("exported")
    assert not memory.can_share(kept, "cos")
    assert next(it.nbytes for it in memory.buffers if it.name == kept) == x.nbytes
    assert abs(memory.offsets[kept] - memory.offsets["cos"]) >= x.nbytes


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("both", torch.zeros(2, 2))
        self.register_buffer("row", self.both[0])
        self.cache = [{"sum": torch.zeros(2)}]

    def forward(self, x):
        self.row.add_(x)
        self.cache[0]["sum"].add_(x)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.both[1].add_(2)
        return super().forward(self.both.sum(0) + self.cache[0]["sum"]).sum()


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.slow
def test_shared_buffers_and_listed_caches_are_stepped_and_put_back(debug, tmp_path, train):
    expected = copy.deepcopy(model := Stateful())(torch.ones(2)).item()
    session = debug(model, torch.ones(2), target="torch", train=train)
    session.save(tmp_path / "a")  # it tries each pass off
    assert session.compare().ok
    for graph in ("exported", "optimized"):
        assert next(iter(session.run(graph).resume().outputs.values())) == pytest.approx(expected)
    assert not (model.both.any() or model.cache[0]["sum"].any())


def test_a_write_to_a_large_models_parameter_is_told_of(debug, monkeypatch):
    monkeypatch.setattr("gdebug.backends.pytorch.state._SMALL_BYTES", 0)
    with pytest.warns(UserWarning, match='wrote to its parameter "weight"'):
        debug(WritesInRegions(torch.no_grad), torch.ones(4), target="torch")


def in_regions(x):
    with torch.no_grad():
        x = x.sin()
        with torch.autocast("cpu", torch.bfloat16):
            h = x @ x
    return h + x


@pytest.mark.slow
def test_regions_are_in_a_saved_model_and_in_a_reproduction(debug, tmp_path):
    def on_the_input(module):
        for node in module.graph.nodes:
            if str(node.target) == "wrap_with_autocast":
                node.update_arg(5, module.graph.find_nodes(op="placeholder")[0])

    session = debug(in_regions, x := torch.randn(4, 4), target="torch")
    session.save_model(tmp_path / "a.pt2", graph="exported")
    assert torch.export.load(tmp_path / "a.pt2").module()(x)[0].equal(in_regions(x))
    session.passes.register(on_the_input)
    script = session.blame().save_repro(tmp_path / "bug").folder / "repro.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "is wrong" in done.stdout, done.stderr
    assert "wrap_with_set_grad_enabled(" in script.read_text()


class Cache:
    def __init__(self):
        self.layers = [SimpleNamespace(keys=torch.ones(1, 2), length=torch.zeros(()))]


class Decoder(torch.nn.Linear):
    def forward(self, x, cache):
        (layer,) = cache.layers
        layer.keys = torch.cat([layer.keys, super().forward(x)])
        return layer.keys.sum() * layer.length.add_(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This is a trace")
@pytest.mark.parametrize("train", [False, True])
def test_a_cache_among_the_arguments_is_left_as_it_was(debug, train):
    model, x, cache = Decoder(2, 2), torch.ones(1, 2), Cache()
    session = debug(model, (x, cache), target="torch", train=train)
    assert session.compare().ok
    assert (cache.layers[0].keys.tolist(), cache.layers[0].length.item()) == ([[1, 1]], 0)
    for _ in range(2):  # the user's call moves it on
        session.configure(inputs=(x, cache))
        (found, *_) = session.run().resume().outputs.values()
        assert found == pytest.approx(model(x, cache).item())


@pytest.mark.filterwarnings("ignore:This is a trace")
def test_a_cache_that_the_call_fills_is_named_as_the_cause_of_a_wrong_second_step(debug):
    def model(x, cache):
        cache.total = x + getattr(cache, "total", 0)
        return cache.total * 2

    report = debug(model, (torch.ones(2), SimpleNamespace()), target="torch").check(steps=2)
    assert [row.ok for row in report.rows] == [True, False]
    [said] = report.skipped
    assert '"SimpleNamespace_1.total". The export has no such write' in said


MISSING = object()


class Batch:
    __slots__ = ("h", "mask", "seen")

    def __init__(self):
        self.h, self.mask, self.seen = torch.ones(3, 2), MISSING, {"all": deque()}


class Batched(torch.nn.Linear):
    def forward(self, x, batch):
        batch.h = batch.h + super().forward(x)
        batch.seen["all"].append(batch.h)
        return batch.h.sum() * len(batch.seen["all"]) * (1 if batch.mask is MISSING else 5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This is a trace")
@pytest.mark.parametrize("train", [False, True])
def test_an_object_keeps_its_slots_and_identities_and_is_not_resized(debug, train):
    model, x, batch = Batched(2, 2), torch.ones(3, 2), Batch()
    session, h = debug(model, (x, batch), target="torch", train=train), batch.h
    (found, *_) = session.run().resume().outputs.values()
    assert found == pytest.approx(model(x, Batch()).item()) and session.compare().ok
    with pytest.raises(gdebug.InputError, match=r"Batch_1\.h, cannot be resized"):
        if train:
            session.recompute.largest("batch", total="1 GiB")
        else:
            session.check(dims={"batch": [7]})
    assert batch.h is h and h.tolist() == [[1, 1]] * 3 and not batch.seen["all"]


def test_a_watcher_says_that_it_keeps_no_tensor_inside_an_object():
    model = Batched(2, 2)
    with gdebug.watch(model, torch.optim.SGD(model.parameters())) as watcher:
        model(torch.ones(3, 2), Batch())
    with pytest.warns(UserWarning, match=r"Batch_1\.h, were not kept"):
        watcher.debug().close()


def test_a_buffer_that_is_written_through_a_helper_is_compared_by_its_name(debug):
    model = torch.nn.Module()
    model.register_buffer("total", torch.zeros(2))
    helper = SimpleNamespace(total=model.total)
    model.forward = lambda x: helper.total.add_(x) * 2
    report = debug(model, torch.ones(2), target="torch").check(steps=2)
    assert report.ok and not report.skipped


def branching(x):
    with torch.autocast("cpu"):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        branching,
        lambda x: torch.vmap(torch.dot)(x, x),
        lambda x: flex_attention(*[x[None, None]] * 3),
    ],
)
def test_an_export_that_sets_modes_is_drawn_and_not_run(debug, model):
    debug(model, torch.ones(3, 2), target="torch").memory()
    session = debug(model, torch.ones(3, 2), target="torch")
    assert session.optimized.nodes
    for work in (session.compare, session.blame, session.check, session.run, session.profile):
        with pytest.raises(gdebug.SetupError, match="drawn but not run"):
            work()
    assert not torch.is_autocast_enabled("cpu")
    assert torch._C._functorch.maybe_current_level() is None


def test_a_region_in_float32_takes_a_narrow_value(debug):
    def partly(x):
        h = x @ x
        with torch.autocast("cpu", enabled=False):
            return h.float().softmax(-1)

    assert debug(partly, torch.eye(4), target="torch", precision="bf16").compare().ok
