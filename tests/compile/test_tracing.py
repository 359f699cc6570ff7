"""What Dynamo is told to leave alone, and faults of its own, planted through `is_compiling`."""

import runpy

import pytest
import torch
from torch import nn
from torch.compiler import is_compiling

import gdebug
from tests.compile.models import normal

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


def test_suppress_errors_leaves_the_function_to_eager_mode_and_says_so(compiled):
    def broken(_graph):
        raise ValueError("no such op")

    options = {"post_grad_custom_pre_pass": broken}
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns() as caught:
        session = compiled(lambda x: x @ x, normal(2, 2), compile_options=options)
    assert any("suppress_errors" in str(warning.message) for warning in caught)
    assert "no such op" in session.breaks[0].reason
    assert not session.compare().ok and session.compare().finding.startswith("Not checked")
