import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, find, inspector, panes, switch

pytestmark = pytest.mark.browser


def test_stepping_finds_the_first_nan_and_shows_the_tensor(notebook):
    book = notebook("s = gdebug.debug(hidden_nan()); s", "s.run('exported').step(3);")
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    debugger.get_by_label("Add a breakpoint").select_option("the first NaN or Inf")
    button(debugger, "Resume").click()
    expect(debugger).to_contain_text("Stopped at /layer.1/norm/Sqrt")
    for pane in (left, right):
        expect(pane.locator(".cursor")).to_have_attribute("data-node", "/layer.1/norm/Sqrt")
    expect(inspector(debugger).locator(".gd-alarm")).to_contain_text("NaN")
    expect(inspector(debugger).get_by_role("img", name="Heatmap")).to_be_visible()
    inspector(debugger).get_by_label("Fill value").fill("2")
    button(debugger, "Replace").click()
    expect(inspector(debugger).locator(".gd-figures")).to_contain_text("min2max2")
    button(debugger, "Resume").click()
    expect(button(debugger, "Step")).to_be_disabled()
    expect(debugger).not_to_contain_text("Stopped at")
    expect(debugger).to_contain_text('you replaced "layer.1.norm.sqrt"')
    book.run(2)
    expect(debugger).to_contain_text("step 3 of 17")
    button(debugger, "Step back").click()
    expect(left.locator(".cursor")).to_have_attribute("data-node", "/layer.0/norm/Mul")


def test_bodies_show_their_iteration_and_endless_work_can_be_cancelled(notebook):
    book = notebook("gdebug.debug(loop(), LOOP_INPUTS | {'n': 10**12})")
    book.run(1)
    debugger = book.debugger()
    for _ in range(8):
        button(debugger, "Step into a body").click()
    expect(debugger).to_contain_text("Inside loop › iteration 1")
    button(debugger, "Resume").click()
    button(debugger, "Cancel").click()
    button(book.debugger(), "Step").click()
    expect(inspector(book.debugger()).locator(".gd-figures")).to_be_visible()
    button(book.debugger(), "Restart").click()
    expect(debugger).to_contain_text("step 0 of 2")


def test_a_node_that_runs_on_the_cpu_is_marked(notebook):
    book = notebook(
        "gdebug.debug(parse('g (float[3,3] x) => (float y) "
        "{ a = Relu(x) [det] d = Det(a) y = Neg(d) }'))"
    )
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_label("Device").select_option("webgpu")
    expect(book.debugger().get_by_role("alert")).to_have_count(0)
    node = panes(debugger)[1].locator('[data-node="det"]')
    expect(node).to_contain_text("on CPU")
    node.click()
    expect(inspector(debugger)).to_contain_text("MemcpyToHost")


def test_one_click_blames_a_pass_and_one_more_cures_it(notebook, lab):
    book = notebook("gdebug.debug(transposed_matvec())")
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_role("tab", name="Compare").click()
    button(debugger, "Blame a pass").click()
    expect(debugger).to_contain_text("MatmulTransposeFusion causes wrong values")
    expect(panes(debugger)[1].locator(".gd-item.wrong")).to_have_count(2)
    expect(debugger).to_contain_text("Layers that add the most error")
    button(debugger, "Switch it off").click()
    expect(switch(debugger, "MatmulTransposeFusion")).not_to_be_checked()
    expect(debugger).to_contain_text("Before the setting changed: MatmulTransposeFusion")
    debugger.get_by_label("Folder for the reproduction").fill("typed")
    for tab in ("Run", "Compare"):
        debugger.get_by_role("tab", name=tab).click()
    button(debugger, "Save a reproduction").click()
    expect(debugger).to_contain_text("Saved 3 nodes")
    (script := lab.folder / "typed" / "repro.py").unlink()
    button(debugger, "Save a reproduction").click()
    expect(debugger).to_contain_text("holds a reproduction already")
    assert not script.exists()
    button(debugger, "Overwrite").click()
    expect(debugger).to_contain_text("Saved 3 nodes")
    assert "MatmulTransposeFusion" in script.read_text()
    button(book.debugger(), "Compare values").click()
    expect(debugger).to_contain_text("The outputs agree")


def test_memory_follows_the_switches_and_the_cursor_and_profile_heats_the_graph(notebook):
    book = notebook("gdebug.debug(small_cnn())")
    book.run(1)
    debugger = book.debugger()
    right = panes(debugger)[1]
    debugger.get_by_role("tab", name="Memory").click()
    expect(debugger.get_by_role("row", name="Measured")).to_contain_text("192.0 KiB")
    reuse = debugger.get_by_role("row", name="No reuse").get_by_role("cell")
    assert reuse.nth(1).inner_text() != reuse.nth(2).inner_text()
    debugger.get_by_role("combobox", name="Level").select_option("disable")
    expect(reuse.nth(2)).to_have_text(reuse.nth(1).inner_text())
    debugger.locator(".gd-list button").first.click()
    expect(right.locator(".gd-item.lit").first).to_be_visible()
    find(debugger, "/block.1/Add")
    button(debugger, "Run to here").click()
    expect(debugger).to_contain_text("Live at step 16")

    debugger.get_by_role("tab", name="Profile").click()
    button(debugger, "Time both graphs").click()
    expect(right.locator(".gd-item.heat").first).to_be_visible()
    button(book.debugger(), "Name").click()
    expect(debugger.get_by_role("table", name="Timings").get_by_role("row").nth(1)).to_contain_text(
        "Add"
    )
    with book.page.expect_download() as download:
        button(debugger, "Chrome trace: optimized").click()
    assert len(json.loads(Path(download.value.path()).read_text())["traceEvents"]) == 35


def test_the_header_switches_to_pytorchs_graph_and_its_precision(notebook):
    book = notebook(
        "from gdebug.examples.transformer import *\ns = gdebug.debug(*small_transformer(1)); s",
        "s.settings['target'], s.settings['precision']",
    )
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_role("combobox", name="Target").select_option("torch")
    debugger.get_by_role("combobox", name="Precision").select_option("bf16")
    expect(switch(debugger, "MixedPrecisionO1")).to_be_visible()
    find(book.debugger(), "linear_gelu")
    button(debugger, "Run to here").click()
    expect(inspector(debugger)).to_contain_text("bf16[2, 16, 256] on cpu")
    expect(book.run(2)).to_contain_text("('torch', 'bf16')")
