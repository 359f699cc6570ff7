"""What Dynamo is told to leave alone, and faults of its own, planted through `is_compiling`."""

import contextlib
import functools
import runpy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.compiler import disable, is_compiling
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import gdebug
from tests.compile.models import calls_of, normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:An input requires a gradient")]
SCALE = 3


class Padded(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE * round(x.shape[0], -1)


def test_a_fault_of_dynamos_has_a_script_and_a_saved_session_keeps_the_marks(compiled, tmp_path):
    torch.manual_seed(0)
    model, x = Padded(2, 2), torch.ones(13, 2)
    torch._dynamo.mark_dynamic(x, 0)
    session = compiled(model, x)
    assert set(session.blame().save_repro(tmp_path).weights) == {"weight", "bias"}
    script = (tmp_path / "repro.py").read_text()
    assert "class Padded" in script and "gdebug" not in script and "tests" not in script
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(tmp_path / "repro.py"), run_name="__main__")
    session.save(tmp_path / "a.gdebug")
    with gdebug.load(tmp_path / "a.gdebug", model) as live:
        assert live.guards == session.guards
        assert any("[any, 2]" in group.text for group in live.guards)


def test_a_saved_session_knows_which_values_its_model_returns(compiled, tmp_path):
    compiled(lambda x, y: (x.sin() - y, x.cos()), (normal(2), normal(2) + 1)).save(tmp_path / "a")
    with pytest.raises(gdebug.GdebugError, match="not the model"):
        gdebug.load(tmp_path / "a", lambda x, y: (x.sin() - x, y.cos()))


def test_a_saved_session_knows_its_constants_and_says_what_it_cannot_know(compiled, tmp_path):
    def scaled(factor):
        def part(x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x * factor

        return lambda x: part(part(x)).cos()

    session = compiled(scaled(2.0), normal(2))
    assert [node.op for node in session.exported.nodes][:3] == ["sin", "graph break", "mul"]
    session.save(tmp_path / "a")
    with pytest.raises(gdebug.ModelError, match="other constants"):
        gdebug.load(tmp_path / "a", scaled(3.0))
    with pytest.warns(UserWarning, match="at a graph break was not compared"):
        gdebug.load(tmp_path / "a", scaled(2.0)).close()


def test_a_tensor_that_was_given_twice_is_one_again_after_loading(compiled, tmp_path):
    x = normal(2)
    compiled(lambda x, y: x + y, (x, x)).save(tmp_path / "a")
    with gdebug.load(tmp_path / "a", lambda x, y: x + y) as loaded:
        assert loaded.live


def leaking(x):
    h = x.sin()
    h = h.detach() if is_compiling() else h
    return h.cos() + x


def test_a_lost_gradient_has_its_line_and_a_saved_input_still_requires_one(compiled, tmp_path):
    session = compiled(leaking, normal(4).requires_grad_())
    blame = session.blame()
    assert blame.stage == "dynamo" and "detach" in blame.source.code
    session.save(tmp_path / "a.gdebug")
    with gdebug.load(tmp_path / "a.gdebug", leaking) as live:
        assert list(live.exported.training.gradients) == ["x"]


def test_none_and_strings_are_compared(compiled):
    def labelled(x, label):
        return x @ x, {"label": label if is_compiling() else "cat", "extra": None}

    x = normal(2, 2)
    rows = compiled(labelled, (x, "cat")).check([(x, "cat"), (x, "dog"), (x, None)]).rows
    assert [row.ok for row in rows] == [True, False, False]
    assert "'dog' instead of 'cat'" in rows[1].cause


@pytest.mark.parametrize("when", [True, False])
def test_a_write_that_only_one_side_makes_is_wrong(compiled, when):
    def model(x, total):
        if is_compiling() == when:
            total.addmm_(x, x)
        return x @ x

    session = compiled(model, (normal(2, 2), torch.zeros(2, 2)))
    assert session.blame().stage == "dynamo"
    assert [row.name for row in session.compare().rows if not row.ok] == ["total (written)"]


def test_rows_past_the_limit_of_recompiles_do_not_pass(compiled):
    with torch._dynamo.config.patch(recompile_limit=1):
        session = compiled(lambda x, _: x @ x if _ else x, (normal(2, 2), "a"))
    report = session.check([(normal(2, 2), key) for key in "abca"])
    assert [row.checked for row in report.rows] == [True, False, False, True]
    assert not report.ok and "limit of recompiles" in report.headline


def test_a_disabled_module_breaks_the_graph_and_an_allowed_function_does_not(compiled):
    @torch.compiler.allow_in_graph
    def noisy(x):
        print(end="")
        return x @ x

    part = torch.compiler.disable(nn.Linear(2, 2), reason="mine")
    session = compiled(lambda x: part(noisy(x)), normal(2, 2))
    assert [node.op for node in session.exported.nodes] == ["noisy", "graph break"]
    assert "mine" in session.breaks[0].reason


def captured(model, x):
    """The ops in each graph that a plain torch.compile captures."""
    graphs = []

    def backend(module, _inputs):
        graphs.append([node.name for node in module.graph.nodes if node.op.startswith("call")])
        return module.forward

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(model, backend=backend)(x)
    return graphs


def flipped(original):
    @functools.wraps(original)
    def forward(self, x):
        return original(self, x).t()

    return forward


@contextlib.contextmanager
def disallowed(function):
    torch._dynamo.disallow_in_graph(function)
    yield
    torch._dynamo.allow_in_graph(function)


SETTINGS = {
    "stance": lambda: torch.compiler.set_stance("force_eager"),
    "set": lambda: torch._dynamo.config.patch(reorderable_logging_functions={print}),
    "rule": lambda: disallowed(torch.mm),
    "patch": lambda: patch.object(nn.Linear, "forward", flipped(nn.Linear.forward)),
    "disable": lambda: patch.object(nn.Linear, "forward", disable(nn.Linear.forward)),
    "hook": lambda: nn.modules.module.register_module_forward_hook(lambda _m, _x, y: y.t()),
}


@pytest.mark.filterwarnings("ignore:torch.compile is switched off", "ignore:Dynamo does not know")
def test_what_is_set_in_the_process_gives_the_graphs_of_a_plain_compile(compiled):
    def model(x):
        h = torch.mm(layer(x @ x), x)
        print(end="")
        return h @ h

    layer, x, seen = nn.Linear(2, 2), normal(2, 2), []
    for setting in (*SETTINGS.values(), contextlib.nullcontext):
        with setting():
            expected, nodes = captured(model, x), compiled(model, x).exported.nodes
        own = [n.name.rpartition(".")[2] for n in nodes if n.op not in ("graph break", "Python")]
        assert own == [name for graph in expected for name in graph] and expected not in seen
        seen.append(expected)


def test_the_choice_of_attention_kernels_is_the_callers(compiled):
    with sdpa_kernel(SDPBackend.MATH):
        session = compiled(lambda q: scaled_dot_product_attention(q, q, q), normal(1, 1, 4, 8))
    assert "extern_kernels.bmm" in calls_of(session.optimized)


def test_suppress_errors_leaves_the_function_to_eager_mode_and_says_so(compiled):
    def broken(_graph):
        raise ValueError("no such op")

    options = {"post_grad_custom_pre_pass": broken}
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns() as caught:
        session = compiled(lambda x: x @ x, normal(2, 2), compile_options=options)
    assert any("suppress_errors" in str(warning.message) for warning in caught)
    assert "no such op" in session.breaks[0].reason
    assert not session.compare().ok and session.compare().finding.startswith("Not checked")
