"""The graphs, kernels, switches and stepper, against a plain torch.compile and eager mode."""

import numpy as np
import pytest
import torch

import gdebug
from gdebug.session import engine_of
from tests.compile.models import calls_of, example, normal, stock

pytestmark = pytest.mark.slow


def test_the_kernels_and_their_stepped_outputs_are_stocks(block, session):
    outputs, calls = stock(block[0], example())
    assert calls_of(session.optimized) == calls
    run = session.run().resume()
    assert not run.back(len(calls)).done
    for stepped, expected in zip(run.resume().outputs.values(), outputs, strict=True):
        np.testing.assert_array_equal(stepped, expected.numpy())
    np.testing.assert_array_equal(run.value("counter"), 0)


@pytest.mark.parametrize("graph", ["exported", "optimized"])
def test_a_program_that_steps_gets_true_values_and_no_custom_op_runs_early(
    compiled, tmp_path, graph
):
    log = tmp_path / "calls"

    @torch.library.custom_op(f"stepped_{graph}::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        log.touch()
        return x.clone()

    def model(x):
        for _ in range(24):
            x = x @ turn
        return noted(x) @ turn

    noted.register_fake(torch.empty_like)
    turn, x = torch.eye(4).roll(1, 0), normal(4, 4)
    run = compiled(model, x).run(graph)
    log.unlink(missing_ok=True)
    for _ in range(24):
        run.step()
    assert not log.exists()
    for done in range(24, 0, -1):
        np.testing.assert_array_equal(run.value(run.node.outputs[0]), x.roll(-done, 1))
        run.back()
    np.testing.assert_array_equal(*run.resume().outputs.values(), x.roll(-25, 1))
    assert log.exists()


def test_stepping_back_over_a_norm_puts_its_statistics_back(compiled):
    def normed(x, mean, variance):
        return torch.batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5, False) + mean

    given = normal(4, 2), torch.zeros(2), torch.ones(2)
    expected = normed(*(each.clone() for each in given))
    run = compiled(normed, given).run("exported")
    for _ in range(2):
        run.resume()
        np.testing.assert_allclose(run.outputs[run.graph.outputs[0]], expected, atol=1e-6)
        run.restart()


def test_the_breakpoint_for_nan_stops_at_its_kernel(compiled):
    run = compiled(lambda x: (x @ x @ x).log() @ x @ x, -torch.ones(2, 2)).run()
    assert "log" in run.break_on(nonfinite=True).resume().node.op and run.position == 3


def test_a_kernel_leads_to_its_code_its_nodes_and_its_line(session):
    kernel = next(node for node in session.optimized.nodes if "layer_norm" in node.op)
    assert 'extern "C"' in kernel.code and "var_mean" in kernel.attributes["ATen nodes"]
    origins = [session.exported.node(name) for name in kernel.origins]
    assert (origins[0].op, origins[0].scope) == ("layer_norm", ("norm",))
    assert origins[0].source.code == "h = self.norm(self.project(x)).relu()"
    assert all(node.source for node in session.optimized.nodes)
    product = session.optimized.nodes[0]
    assert product.code is None and "extern call" in session.why_not_fused(product, kernel)
    assert "Python runs between" in session.why_not_fused(product, session.optimized.nodes[-1])
    before, after = ({n.op for n in session.graphs[name].nodes} for name in ("aten", "post_grad"))
    assert "bmm" in before - after


def test_a_break_has_its_reason_its_line_and_a_node(session):
    (found,) = session.breaks
    assert "branching" in found.reason and found.source.code == "if h.sum() > 0:"
    for graph in session.graphs.values():
        assert [node.source for node in graph.nodes if node.op == "graph break"] == [found.source]
    guards = session.guards
    assert guards[0].kind == "TENSOR_MATCH" and "[8, 16]" in guards[0].text
    assert len(guards) < 30 < sum(group.count for group in guards)


def test_a_break_in_a_loop_leaves_no_graph_and_no_claim(compiled):
    def halve(x):
        for _ in range(3):
            x = x / 2 if x.abs().max().item() > 1 else x
        return x

    with pytest.warns(match="no graph"):
        session = compiled(halve, normal(4))
    assert session.breaks[0].skips_frame
    assert "compared with itself" in session.compare().skipped[0] and not session.compare().ok


def test_values_are_eagers_or_said_to_be_never_stored(block, session):
    model, (x, _) = block[0], example()
    run = session.run().break_on(op="graph break").resume()
    assert run.node.op == "graph break"
    np.testing.assert_allclose(run.value("linear"), model.project(x).detach(), atol=1e-5)
    with pytest.raises(gdebug.UsageError, match="never stored"):
        run.value("layer_norm")
    assert all(row.status == "agrees" for row in session.compare().rows)


def test_a_replaced_value_goes_on_through_the_break(block, session):
    model, run = block[0], session.run().step()
    run.replace(run.node.outputs[0], normal(8, 16, seed=3).numpy())
    with model.project.register_forward_hook(
        lambda _m, args, y, seen=[]: y if seen else seen.append(1) or normal(8, 16, seed=3)
    ):
        expected = model(*example())[0].detach()
    np.testing.assert_allclose(next(iter(run.resume().outputs.values())), expected, atol=1e-4)


def test_a_number_that_a_kernel_computed_is_baked_into_the_next_graph(compiled):
    def scale(x):
        return x * x.sum().item()

    session = compiled(scale, normal(300))
    whole = engine_of(session).snapshot().subject.outputs()
    np.testing.assert_array_equal(*session.run().resume().outputs.values(), *whole.values())


def test_each_kind_of_switch_changes_the_kernels(session):
    def code():
        return [(node.op, node.code) for node in session.optimized.nodes]

    usual, passes = code(), session.passes
    fusion = next(p.name for p in passes if p.name.startswith("fuse:"))
    names = "_sfdp_pattern", "decompose:aten.native_layer_norm.default", "lower:aten.sin.default"
    for name in (*names, fusion):
        assert passes[name].fired and "no option" in passes[name].description
        passes.disable(name)
        assert code() != usual and not passes[name].fired
        passes.reset()
    assert not passes["remove_assert_ops"].fired
    passes.disable("remove_assert_ops")
    assert code() == usual


def test_a_decomposition_can_be_switched_off_in_a_ci_job(debug, monkeypatch):
    monkeypatch.setenv("CI", "true")
    session = debug(torch.nn.Linear(4, 4, bias=False), normal(2, 4), target="compile")
    session.passes.disable("decompose:aten.t.default")
    assert session.optimized.nodes[0].op == "torch.ops.aten.t.default"
    assert session.compare().ok


def test_a_switch_that_is_an_option_gives_that_options_kernels(block, session):
    assert "{'max_fusion_size': 1}" in session.passes["fuse_kernels"].description
    session.passes.disable("fuse_kernels")
    assert (
        calls_of(session.optimized) == stock(block[0], example(), options={"max_fusion_size": 1})[1]
    )


def test_the_profile_times_each_kernel_and_the_peak_is_the_measured_one(compiled):
    layers = torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 256)
    session = compiled(torch.nn.Sequential(*layers, torch.nn.Linear(256, 256)), normal(32, 64))
    assert {it.name for it in session.profile(repeats=1).nodes} == session.optimized.by_name.keys()
    memory = session.memory()
    assert memory.peak_bytes == memory.measured(reuse=True).peak_bytes == 2 * 32 * 256 * 4


def test_check_says_which_sample_recompiles(compiled):
    session = compiled(torch.nn.Linear(4, 4), normal(3, 4))
    report = session.check([normal(n, 4, seed=n) for n in (3, 5, 6, 1)])
    assert report.ok
    assert [row.recompiled is not None for row in report.rows] == [False, True, False, True]
    assert "expected 3, actual 5" in report.rows[1].recompiled


def test_a_file_and_a_page_keep_kernels_breaks_and_guards(session, tmp_path):
    session.save(tmp_path / "a.gdebug")
    loaded = gdebug.load(tmp_path / "a.gdebug")
    assert loaded.breaks == session.breaks and loaded.guards == session.guards
    assert [n.code for n in loaded.optimized.nodes] == [n.code for n in session.optimized.nodes]
    loaded.to_html(tmp_path / "a.html")


def test_a_function_that_cannot_be_stepped_is_compared_by_its_outputs(compiled):
    def slope(x):
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.sin().sum(), x)[0]

    found = compiled(slope, normal(4, 8)).compare()
    assert found.ok and found.error < 1e-6 and "only its outputs" in " ".join(found.skipped)


def test_the_reason_for_a_recompile_quotes_no_text_of_a_sample(compiled):
    x = torch.ones(2)
    session = compiled(lambda x, prompt: x[:1] if prompt == "a" else x[1:], (x, "it's private"))
    assert session.check([(x, "another")]).rows[0].recompiled == "prompt == '…'"


def test_an_op_that_takes_the_place_of_a_no_op_keeps_its_own_origin(compiled):
    def model(x):
        h = x.sin()
        return h + torch.zeros_like(h)

    session = compiled(model, normal(4, 8))
    (kernel,) = session.optimized.nodes
    assert "sin" in kernel.code and "h" in kernel.origins
    assert session.exported.node("h").op == "sin"
