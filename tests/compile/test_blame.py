"""Faults of PyTorch 2.13 itself, each among ops that are right, and differences that are none."""

import functools
import itertools
import runpy
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.compile.models import normal

pytestmark = pytest.mark.slow
aten = torch.ops.aten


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


def cos_for_sin(graph):
    for node in graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default


def test_a_model_that_is_another_in_float64_hides_no_fault(compiled):
    def model(x):
        return x.sin() + 1e8 * torch.finfo(x.dtype).eps

    options = {"post_grad_custom_post_pass": cos_for_sin}
    assert compiled(model, normal(64), compile_options=options).blame().stage == "pass"


def test_a_compiled_model_brings_its_arguments(compiled):
    options, x = {"post_grad_custom_post_pass": cos_for_sin}, normal(64)
    wrapped = torch.compile(lambda x: x.sin(), options=options, dynamic=True)
    assert "dynamic=True" in compiled(wrapped, x).blame().workaround
    assert compiled(wrapped, x, compile_options=dict.fromkeys(options)).compare().ok
    module = torch.nn.Tanh()
    module.compile(backend="aot_eager")
    with pytest.warns(UserWarning, match="aot_eager"):
        assert "aot_eager" in compiled(module, x).compare().skipped[0]


def test_an_op_that_hides_its_write_is_told_of_and_excuses_no_fault(compiled, tmp_path):
    @torch.library.custom_op("blamed::bump", mutates_args=())
    def bump(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1) * 2

    @bump.register_fake
    def _(x):
        return torch.empty_like(x)

    def model(x):
        h = x.cos()
        return bump(h) + h + x.sin()

    options = {"post_grad_custom_post_pass": cos_for_sin}
    with pytest.warns(UserWarning, match='"bump" writes to an argument'):
        session = compiled(model, normal(64), compile_options=options)
    assert not session.compare().ok
    session.configure(compile_options=None)
    assert "mutates_args" in session.blame().skipped[0]
    assert "bump" in str([node.op for node in session.blame().save_repro(tmp_path).nodes])
    done = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, check=False)
    assert b"not close" in done.stderr


@pytest.mark.filterwarnings("ignore:An input requires a gradient")
def test_a_small_gradient_is_judged_beside_a_large_one_and_a_script_has_the_pass(
    compiled, tmp_path
):
    given = normal(4).requires_grad_(), normal(4, seed=1).requires_grad_()
    options = {"post_grad_custom_post_pass": cos_for_sin}
    session = compiled(lambda a, b: (a.cos() / 1e3 + 1e6 * b).sum(), given, compile_options=options)
    assert session.blame().passes == list(options)
    session.blame().save_repro(tmp_path)
    assert "def cos_for_sin" in (tmp_path / "repro.py").read_text()


def test_a_declared_write_does_not_hide_the_pass_that_is_at_fault(compiled):
    @torch.library.custom_op("blamed::shift", mutates_args={"x"})
    def shift(x: torch.Tensor) -> None:
        x.add_(1)

    def model(x):
        shift(h := x * 2)
        return h * 0 + x.sign()

    assert compiled(model, torch.tensor([1, torch.inf])).blame().passes == [
        "constant_fold_uniform_value"
    ]


def test_a_pass_is_found_at_symbolic_sizes_and_its_workaround_keeps_what_was_off(compiled):
    inputs, options = torch.tensor([1, torch.inf]), {"dynamic": True}
    with torch._inductor.config.patch(disabled_passes="remove_noop_ops"):
        session = compiled(lambda x: (x * 0 + x.sign()).tanh(), inputs, compile_options=options)
    session.passes.disable("vectorize")
    blame = session.blame()
    assert (blame.stage, blame.passes) == ("pass", ["constant_fold_uniform_value"])
    assert blame.workaround == (
        "torch.compile(model, dynamic=True, options={'disabled_passes': "
        "'remove_noop_ops,constant_fold_uniform_value', 'cpp.simdlen': 1})"
    )


@pytest.mark.parametrize("way", ["forward", "wraps", "part"])
def test_arguments_are_found_behind_a_wrapper_and_said_to_be_left_out_of_a_part(compiled, way):
    inner = torch.compile(lambda x: x.sin(), options={"post_grad_custom_post_pass": cos_for_sin})
    module = torch.nn.Module()
    module.forward = inner
    if way == "part":
        with pytest.warns(UserWarning, match="in some of its parts"):
            assert compiled(torch.nn.Sequential(module), normal(64)).compare().skipped
    else:
        model = module if way == "forward" else torch.no_grad()(inner)
        assert not compiled(model, normal(64)).compare().ok


def test_state_that_cannot_be_put_back_is_not_charged_to_the_compiler(compiled):
    calls = itertools.count(1)

    @functools.lru_cache
    def offset():
        return 2

    found = compiled(lambda x: (x + offset(), x * next(calls)), normal(4)).compare()
    assert found.ok and 'do not give "output 1" alike' in found.skipped[0]


def test_a_stored_array_is_compared_though_one_side_leaves_it_as_it_was(compiled):
    def model(x, cache):
        cache.last = (x * 0).numpy()
        return x.sign()

    cache = types.SimpleNamespace(last=np.zeros(2, np.float32))
    assert not compiled(model, (torch.tensor([1, torch.inf]), cache)).compare().ok


STORE = {}


def test_what_is_stored_in_an_object_or_a_global_is_compared(compiled):
    def model(x, cache):
        cache.last = STORE["last"] = silenced(x)
        return x.cos()

    session = compiled(model, (torch.tensor([0.5, 100]), types.SimpleNamespace()))
    found = session.compare().judgement.outputs
    wrong = str([name for name, it in found.items() if it.verdict != "none"])
    assert "argument 1.last" in wrong and "the global STORE" in wrong


def test_outputs_that_only_the_compiler_puts_into_one_storage_are_told_of(compiled):
    def model(x):
        h = x.sin()
        return h.clone(), h.clone()

    one, other = torch.compile(model)(normal(4))
    assert one.data_ptr() == other.data_ptr()
    assert '"output 0" and "output 1" share' in compiled(model, normal(4)).compare().headline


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
