"""What the inspector, the Run panel and the Memory panel are told."""

import numpy as np
import pytest
import torch

import gdebug
from gdebug.backends.aten.tensors import summary_of
from gdebug.errors import RunError
from gdebug.memory.report import Memory, MemoryRecord
from tests.models import parse
from tests.ui.test_presenter import Page

LARGE = 2**53 + 1


@pytest.fixture(scope="module")
def session():
    model = parse("g (int64[2] x) => (int64[2] y) { [neg] a = Neg(x) [abs] y = Abs(a) }")
    with gdebug.debug(model, np.array([1234567890, LARGE])) as s:
        yield s


@pytest.fixture(scope="module")
def page(session):
    return Page(session)


def inspected(page, name):
    return page.ask("inspect", graph="exported", value=name, window={})["result"]


@pytest.mark.slow
def test_integers_reach_the_page_and_come_back_with_every_digit(page):
    seen = inspected(page, "x")
    assert seen["window"]["cells"] == [[1234567890, str(LARGE)]]
    assert (seen["summary"]["min"], seen["summary"]["max"]) == (1234567890, str(LARGE))
    page.ask("move", graph="exported", how="goto", node="neg")
    for text in ("1.9", "1e19", "1e999", "1e-999", "abc", "nan"):
        assert "error" in page.ask("replace", graph="exported", value="a", text=text)
    assert page["run"]["replaced"] == []
    page.ask("replace", graph="exported", value="a", text=str(-LARGE - 2))
    assert inspected(page, "a")["standing"]["is_replaced"]
    page.ask("move", graph="exported", how="resume")
    seen = inspected(page, "y")
    assert (seen["summary"]["max"], seen["standing"]["depends_on"]) == (str(LARGE + 2), ["a"])


def test_a_breakpoint_or_a_step_in_the_other_graph_keeps_the_run(session, page):
    session.run("exported").step().replace("a", 7)
    page.ask("breakpoint", graph="optimized", node="abs")
    run = page["run"]
    assert (run["graph"], run["position"], run["breakpoints"]) == ("exported", 1, [])
    assert [(it["graph"], it["breakpoints"]) for it in run["others"]] == [
        ("optimized", ["node abs"])
    ]
    page.ask("move", graph="optimized", how="resume")
    assert (page["run"]["graph"], page["run"]["reason"]) == ("optimized", "node abs")
    assert inspected(page, "a")["window"]["cells"] == [[7, 7]]


def test_a_branch_does_not_show_the_other_branchs_value_of_that_name(debug):
    model = parse(
        """g (float[1] x, bool c) => (float[1] y) {
            y = If<then_branch = a () => (float[1] t) { [taken] t = Neg(x) },
                   else_branch = b () => (float[1] t) { [other] t = Abs(x) }>(c)
        }"""
    )
    page = Page(debug(model, ([2], True)))
    page.ask("move", graph="exported", how="step_into")
    taken, other = (
        page.ask("inspect", graph="exported", value="t", node=node, window={})["result"]
        for node in ("taken", "other")
    )
    assert (taken["window"]["cells"], other) == ([[-2]], None)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint64])
def test_a_large_torch_tensor_of_integers_has_exact_ends(dtype):
    top = torch.iinfo(dtype).max - 2
    summary = summary_of(torch.tensor(range(top - 99, top + 1), dtype=dtype))
    assert (summary.min, summary.max, sum(summary.histogram)) == (top - 99, top, 100)


def test_a_missing_measurement_has_its_reason(session):
    def fail(reuse):
        if reuse:
            raise RunError("no such kernel")
        return []

    graph = session.exported
    memory = Memory(graph, dict.fromkeys(graph.values, 16), fail, None)
    assert memory.why_unmeasured() == "No run has been made yet."
    assert "no such kernel" in str(memory)
    saved = Memory(graph, memory._sizes, fail, None, MemoryRecord.of(memory))
    assert saved.to_dict()["unmeasured"] == {
        "reuse_off": "The runtime's allocator reported nothing here.",
        "reuse_on": "The run failed: no such kernel",
    }
