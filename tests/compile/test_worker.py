"""Sending a model to the worker, and what that must leave alone."""

import ast
import linecache
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir

import gdebug
from gdebug.backends.compile import parcels
from gdebug.backends.compile.inputs import shared_objects
from gdebug.backends.pytorch.modules import Call
from gdebug.session import engine_of
from tests.compile.models import normal

pytestmark = pytest.mark.slow
CELL = """
import torch
SCALE = torch.tensor(3.0)
@torch.library.custom_op("cell::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2
twice.register_fake(torch.empty_like)
@torch.compile
def helper(x):
    return torch.ops.cell.twice(x) * SCALE
class Net(torch.nn.Module):
    def forward(self, x):
        return helper(x)
"""


def test_a_module_of_a_notebook_cell_is_sent_with_its_globals_and_lines(compiled, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, CELL.splitlines(True), "<cell 1>"))
    exec(compile(CELL, "<cell 1>", "exec"), names := {"__name__": "__main__"})
    session = compiled(names["Net"](), x := normal(4))
    assert session.exported.nodes[0].source.code == "return torch.ops.cell.twice(x) * SCALE"
    assert (*session.run("exported").resume().outputs.values(),)[0] == pytest.approx(x * 6)


def test_looking_leaves_the_users_compiler_and_model_alone(compiled):
    calls = []

    def masked(x, y):
        calls.append(1)
        return x * 0 + y

    def files():
        return {path: path.stat().st_mtime_ns for path in Path(cache_dir()).rglob("*")}

    inputs, theirs = (torch.tensor([torch.inf, 1]), torch.ones(2)), torch.compile(masked)
    before = files(), str(counters), torch.get_rng_state()
    session = compiled(theirs, inputs)
    session.passes.disable("constant_fold_uniform_value")
    assert session.check([inputs, (torch.ones(5), torch.ones(5))]).ok
    assert (files(), str(counters), calls) == (*before[:2], [])
    assert torch.equal(torch.get_rng_state(), before[2])
    assert theirs(*inputs).tolist() == [1, 1]  # Inductor's own mistake: the switch has not leaked


def test_the_callers_config_is_the_workers(compiled):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        session = compiled(lambda x: x * x.sum().long().item(), torch.ones(3))
    assert not session.breaks and session.compare().ok


def test_what_cannot_be_done_says_why(compiled, monkeypatch):
    model, x = torch.nn.Linear(2, 2), normal(2)
    with pytest.raises(gdebug.UsageError, match="nothing"):
        compiled(model, x, compile_options={"nothing": 1})
    with pytest.raises(gdebug.UsageError, match="cpp_wrapper"):
        compiled(model, x, compile_options={"cpp_wrapper": True})
    with pytest.raises(gdebug.SetupError, match=r"C\+\+ compiler"):
        compiled(model, x, compile_options={"cpp.cxx": (None, "no-such-compiler")})
    with pytest.raises(gdebug.ModelError, match="fails on these inputs"):
        compiled(model, normal(3))
    model.lock = threading.Lock()
    with pytest.raises(gdebug.ModelError, match='"lock" of Linear'):
        compiled(model, x)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(gdebug.SetupError, match=r"2\.99"):
        compiled(model, x)


def test_every_hook_is_still_reached(session, compiled):
    """It fails when PyTorch keeps a private name but stops calling it."""
    layers = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.ReLU(), torch.nn.Softmax(1))
    frozen = compiled(layers, normal(1, 4, 5, 5), compile_options={"freezing": True})
    assert session.optimized and frozen.optimized
    compiled(lambda x: x @ x, normal(2, 2)).check([normal(3, 3)])
    transposing = compiled(lambda x: x.t() + 1, normal(2, 2))
    transposing.passes.disable("decompose:aten.t.default")
    assert transposing.optimized
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns():
        compiled(lambda x: x @ x, normal(2, 2), compile_options={"post_grad_custom_pre_pass": abs})
    calls = engine_of(session).snapshot().backend._worker.call("counting", "hook_calls")
    assert len(calls) > 20 and [name for name, count in calls.items() if not count] == []


def test_private_names_of_pytorch_are_in_one_place():
    folder = Path(gdebug.__file__).parent / "backends" / "compile"
    for path in (path for path in folder.rglob("*.py") if path.parent.name != "private"):
        nodes = ast.walk(ast.parse(path.read_text()))
        named = [ast.unparse(n) for n in nodes if isinstance(n, ast.Attribute | ast.ImportFrom)]
        assert [name for name in named if "torch._" in name.replace("torch.__", "")] == [], path


def test_a_run_goes_on_after_the_worker_is_killed(session):
    run = session.run().step(2)
    expected = next(iter(session.run().resume().outputs.values()))
    engine_of(session).snapshot().backend._worker.stop()
    assert (next(iter(run.resume().outputs.values())) == expected).all()


def test_a_parametrized_module_is_sent(tmp_path):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    parcels.pack(model, tmp_path / "parcel", "The model", is_model=True)
    sent, x = parcels.unpack(tmp_path / "parcel", "cpu").content, torch.ones(2, 4)
    torch.testing.assert_close(sent(x), model(x))
    assert sent.state_dict().keys() == model.state_dict().keys()


def test_an_argument_that_the_model_holds_too_is_said_to_be_sent_apart():
    model = torch.nn.Linear(2, 2)
    model.state, x = SimpleNamespace(), torch.ones(2)
    [said] = shared_objects(model, Call((x,), {"state": model.state}))
    assert "the model's own SimpleNamespace" in said
    assert not shared_objects(model, Call((x, SimpleNamespace(), True, None, 2), {}))


def test_the_default_generator_arrives_as_itself_and_another_as_a_copy(tmp_path):
    own = torch.Generator().manual_seed(3)
    parcels.pack([torch.default_generator, own], tmp_path / "parcel", "The model")
    default, other = parcels.unpack(tmp_path / "parcel", "cpu").content
    assert default is torch.default_generator
    assert other is not own and torch.equal(other.get_state(), own.get_state())
