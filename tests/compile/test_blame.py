"""Faults of PyTorch 2.13 itself, each among ops that are right, and differences that are none."""

import runpy

import pytest
import torch
from torch.nn import functional

from tests.compile.models import normal

pytestmark = pytest.mark.slow


def unscaled(x, bias):
    h = x.cos()
    h = torch.addmm(bias, h, torch.ones(3, 2), beta=0.0)
    return h + 1


def silenced(x):
    h = x.exp()
    h = h * 0
    return h + x


def folded(grid):
    grid[torch.tensor([1])] = torch.ones(1, 8)
    grid.sub_(grid.flip(0))
    return grid


def least(x):
    shifted = (x + 1).clone()
    return shifted, x.amin()


def shrunk(x):
    h = x.sin()
    return functional.avg_pool2d(h, 2, ceil_mode=True)


def padded(x):
    y = x + 1
    size = round(x.shape[0], -1)
    return y * size


def dynamic(x):
    torch._dynamo.mark_dynamic(x, 0)
    return x


FAULTS = {
    "decomposition": (unscaled, lambda: (normal(1, 3), torch.full((2,), torch.nan)), "addmm"),
    "pass": (silenced, lambda: torch.tensor([1.0, 200.0]), "h * 0"),
    "fusion": (folded, lambda: normal(4, 8), "sub_"),
    "lowering": (shrunk, lambda: normal(1, 1, 5, 5).requires_grad_(), "avg_pool2d"),
    "codegen": (least, lambda: torch.arange(9, 73, dtype=torch.uint8), "amin"),
    "dynamo": (padded, lambda: dynamic(torch.ones(13)), "round"),
}


@pytest.mark.filterwarnings("ignore:An input requires a gradient")
@pytest.mark.parametrize("stage", FAULTS)
def test_blame_finds_the_stage_the_line_and_a_cure(compiled, stage):
    function, inputs, line = FAULTS[stage]
    if stage == "codegen" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the fault is in x86 vector code")
    session = compiled(function, inputs())
    blame = session.blame()
    assert blame.stage == stage and line in blame.source.code
    assert not session.compare().ok
    assert "wrong" in {row.status for row in session.compare().rows}
    if stage != "dynamo":
        session.passes.disable(*blame.passes)
        assert len(blame.passes) == 1 and session.compare().ok


def test_the_reproduction_fails_without_gdebug_and_the_workaround_works(compiled, tmp_path):
    x = torch.tensor([1.0, 200.0])
    blame = compiled(silenced, x).blame()
    assert [node.op for node in blame.save_repro(tmp_path).nodes] == ["mul"]
    assert "gdebug" not in (tmp_path / "repro.py").read_text()
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(str(tmp_path / "repro.py"), run_name="__main__")
    assert eval(blame.workaround, {"torch": torch, "model": silenced})(x)[1].isnan()


def test_a_pass_of_the_users_is_blamed_where_it_first_goes_wrong(compiled):
    def careless(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.abs.default):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    def model(x):
        harmless = x.exp().abs() @ x
        return (harmless - 1).abs() @ x

    options = {"post_grad_custom_post_pass": careless}
    blame = compiled(model, normal(4, 4), compile_options=options).blame()
    assert (blame.stage, blame.passes) == ("pass", ["post_grad_custom_post_pass"])
    assert blame.source.code.startswith("return")


def test_a_pass_that_raises_is_blamed(compiled):
    def broken(_graph):
        raise ValueError("no such op")

    options = {"post_grad_custom_pre_pass": broken}
    blame = compiled(torch.nn.Linear(2, 2), normal(2), compile_options=options).blame()
    assert (blame.symptom, blame.passes) == ("load", ["post_grad_custom_pre_pass"])


def test_a_step_after_a_rounding_is_called_rounding(compiled):
    session = compiled(lambda x: x.softmax(1).sum(1) >= 1, normal(64, 40))
    blame = session.blame()
    assert blame.error > 0 and (blame.stage, blame.passes) == (None, [])
    assert "rounding" in blame.headline and "float64" in blame.headline


def test_bounds_that_are_too_tight_for_the_type_accuse_no_pass(compiled):
    session = compiled(lambda x: (x * x + x).sin() * x, normal(256).bfloat16())
    blame = session.blame(atol=1e-5, rtol=1e-4)
    assert blame.symptom == "values" and blame.stage is None and "rounding" in blame.headline


def test_a_model_that_is_another_in_float64_hides_no_fault(compiled):
    def careless(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    def model(x):
        return x.sin() + 1e8 * torch.finfo(x.dtype).eps

    options = {"post_grad_custom_post_pass": careless}
    assert compiled(model, normal(64), compile_options=options).blame().stage == "pass"


class Storing(torch.nn.Module):
    calls = 0

    def forward(self, x, into):
        self.calls += 1
        self.extra = silenced(x)
        into.append(x.sin())
        return x.cos()


@pytest.mark.parametrize(("last", "ok"), [(1.0, True), (100.0, False)])
def test_what_a_call_stores_is_compared_and_its_counter_is_carried(compiled, last, ok):
    x = torch.tensor([0.5, last])
    session = compiled(Storing(), (x, []))
    assert session.compare().ok == ok
    if ok:
        report = session.check([(x, []), (x, [])])
        assert "self.calls == 1" in report.rows[1].recompiled and "not carried" in report.skipped[0]


def test_no_draw_excuses_a_nan_and_a_hook_that_is_left_out_is_said(compiled):
    def faulty(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.log.default

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Dropout(0.1))
    model[0].weight.register_post_accumulate_grad_hook(print)
    options = {"train": True, "compile_options": {"post_grad_custom_post_pass": faulty}}
    with pytest.warns(match="fallback_random"):
        session = compiled(model, normal(4, 8), loss=torch.sum, **options)
    comparison = session.compare()
    assert not comparison.ok and "A hook on a parameter" in " ".join(comparison.skipped)
    assert session.blame().symptom == "nonfinite"
