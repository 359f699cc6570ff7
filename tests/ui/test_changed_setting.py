"""What the page holds through a change of setting."""

import numpy as np
import pytest
import torch

from tests.models import normal, parse
from tests.ui.test_presenter import Page


def chips(page, graph):
    return [(it["text"], it["isAbsent"]) for it in page["breakpoints"][graph]]


@pytest.fixture
def dense(debug):
    text = """g (float[batch, 4] x) => (float[batch, 4] y) {
        [product] p = MatMul(x, w) [bias] q = Add(p, b) [negate] y = Neg(q) }"""
    return debug(parse(text, w=normal(4, 4), b=normal(4)), normal(3, 4))


def test_new_inputs_of_the_same_shape_are_announced(dense):
    page = Page(dense)
    before = page["generation"]
    dense.configure(inputs=normal(3, 4, seed=1))
    assert page["generation"] > before


def test_each_graph_shows_and_removes_its_own_breakpoints_after_a_change(dense):
    page = Page(dense)
    page.ask("breakpoint", graph="optimized", op="Gemm")
    page.ask("breakpoint", graph="exported", node="negate")
    page.ask("breakpoint", graph="exported", remove="op Gemm")
    page.ask("move", graph="exported", how="step")
    dense.configure(dims={"batch": 2})
    assert chips(page, "exported") == [("node negate", False)]
    assert chips(page, "optimized") == [("op Gemm", False)]
    page.ask("breakpoint", graph="optimized", remove="node negate")
    assert chips(page, "optimized") == [("op Gemm", False)]
    page.ask("breakpoint", graph="optimized", remove="op Gemm")
    assert (chips(page, "exported"), chips(page, "optimized")) == ([("node negate", False)], [])


def test_a_breakpoint_follows_its_node_through_a_switch_or_is_kept_as_absent(dense):
    page, fused = Page(dense), dense.optimized.nodes[0].name
    page.ask("breakpoint", graph="optimized", node=fused)
    page.ask("breakpoint", graph="optimized", op="Gemm")
    dense.passes.disable("MatMulAddFusion")
    assert chips(page, "optimized") == [("node bias", False), ("op Gemm", True)]
    page.ask("move", graph="optimized", how="resume")
    assert page["run"]["reason"] == "node bias"
    page.ask("breakpoint", graph="optimized", node="product")
    dense.passes.reset()
    page.ask("move", graph="optimized", how="resume")
    assert page["run"]["node"] == fused
    assert chips(page, "optimized") == [(f"node {fused}", False), ("op Gemm", False)]
    dense.passes.disable("MatMulAddFusion")
    assert ("node product", False) in chips(page, "optimized")


@pytest.mark.parametrize("label", ["[wide]", ""])
def test_the_measured_curve_has_a_bodys_peak_at_its_loop(debug, label):
    text = f"""g (float[4] x) => (float[4] y) {{
        a = Neg(x)
        b = Loop<body = body (int64 i, bool c, float[4] v) => (bool d, float[4] u) {{
            d = Identity(c) {label} t = Expand(v, shape) u = ReduceSum<keepdims = 0>(t, axes)
        }}>(n, yes, a)
        y = Abs(b) }}"""
    weights = {"n": np.int64(2), "yes": True, "shape": [1000, 4], "axes": [0]}
    session = debug(parse(text, **weights), normal(4))
    page = Page(session)
    page.ask("analyze", name="memory")
    memory = page["memory"]["exported"]
    measured = memory["measured"]["reuse_off"]
    assert measured["curve"][1] == measured["peak_bytes"] >= 16_000 > memory["peak_bytes"]
    assert max(measured["curve"][0], measured["curve"][2]) < 16_000
    assert "not predicted" in memory["notes"][0]


def test_a_row_that_failed_its_limit_fails_compare_and_blame_too(dense):
    dense.configure(precision="int8")
    page = Page(dense)
    page.ask("check", samples="", sweep="", steps="", metric="cosine", limit="1e-9")
    page.ask("follow", row=0)
    for name in ("compare", "blame"):
        page.ask("analyze", name=name)
        assert page[name]["optimized"]["basis"].endswith("held to a limit of 1e-09.")
    assert (page["compare"]["optimized"]["ok"], dense.compare().ok) == (False, True)


def test_the_settings_of_a_precision_come_back_with_it(dense):
    dense.configure(precision="int8", per_channel=True, weight_type="uint8")
    dense.configure(precision="fp16")
    assert not dense.settings["per_channel"]
    dense.configure(precision="int8", weight_type="int8")
    assert (dense.settings["per_channel"], dense.settings["weight_type"]) == (True, "int8")


@pytest.mark.slow
def test_a_plan_that_is_set_aside_is_announced_and_comes_back(debug):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    s = debug(model, torch.ones(4, 8), train=True, loss=torch.sum)
    s.recompute.enable("Gelu+")
    page, plan = Page(s), s.recompute.plan
    page.ask("configure", settings={"plan_for": "cuda"})
    assert "Yours comes back" in page["state"]["notices"][-1]
    page.ask("configure", settings={"plan_for": "device"})
    assert (s.recompute.plan, page["state"]["notices"]) == (plan, [])


@pytest.mark.slow
def test_the_page_says_that_an_export_has_earlier_weights(run):
    session = run("""import gdebug, torch
model = torch.nn.Linear(4, 4)
s = gdebug.debug(model, torch.ones(3, 4))
page = s.widget._presenter""")["s"]

    def notices(cell):
        page = run(cell)["page"]
        page.jobs.wait()
        return page.documents["state"]["notices"]

    with session:
        assert notices("s.compare(); model(torch.ones(4)).sum().backward()") == []
        (notice,) = notices("torch.optim.SGD(model.parameters()).step()")
        assert "weights have changed" in notice
        assert notices("s.configure(inputs=torch.ones(2, 4))") == []


@pytest.mark.slow
def test_the_page_follows_a_cell_that_thaws_or_writes_to_weights(run):
    session = run("""import gdebug, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 1))
s = gdebug.debug(model, torch.ones(3, 4), train=True, loss=torch.sum)
page = s.widget._presenter""")["s"]
    page = run("s.compare()")["page"]

    def shown(name):
        page.jobs.wait()
        return page.documents[name]

    with session:
        assert shown("compare")
        before = shown("left")["count"]
        run("with torch.no_grad(): model[1].weight.mul_(2)")
        assert not shown("compare")
        run("model.requires_grad_(True)")
        assert before < shown("left")["count"] == len(session.exported.nodes)
        run("model.requires_grad_(False)")
        assert "No gradient reaches" in shown("status")["error"]
