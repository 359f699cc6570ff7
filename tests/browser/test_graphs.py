import re

import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, find, inspector, is_within, panes, switch

pytestmark = pytest.mark.browser


@pytest.mark.pretrained
def test_unticking_a_pass_on_bert_shows_fused_nodes_with_their_story(notebook):
    book = notebook(
        "from benchmarks.models import *\nmodel, x = pretrained('bert'), example_inputs('bert')",
        "%gdebug model x",
    )
    book.run(1)
    book.run(2)
    debugger = book.debugger()
    left, right = panes(debugger)
    expect(right).to_have_attribute("data-node-count", "429")
    switch(debugger, "MatMulAddFusion").uncheck()
    expect(right).to_have_attribute("data-node-count", "321")
    find(debugger, "/^BiasGelu$/")
    expect(debugger.locator(".gd-search output")).to_have_text("1 of 12")
    expect(inspector(debugger)).to_contain_text("Made by BiasGeluFusion from 2 nodes")
    expect(inspector(debugger)).to_contain_text("activations.py")
    expect(left.locator(".related")).to_have_count(2)
    expect(right).to_contain_text("×11")


def test_the_panes_and_python_follow_each_other(notebook):
    book = notebook(
        "s = gdebug.debug(small_cnn()); s", "s.selection.name", "s.selection = '/block.3/Add'"
    )
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    assert is_within(left.locator('[data-node="/stem/Conv"]'), left)
    left.locator('[data-scope="block.0"]').click()
    expect(right.locator('[data-scope="block.0"]')).to_have_attribute("aria-expanded", "true")
    left.locator('[data-node="/stem/BatchNormalization"]').click()
    expect(right.locator(".related")).to_contain_text("Conv")
    expect(book.run(2)).to_have_text(re.compile("/stem/BatchNormalization"))
    book.run(3)
    expect(left.locator(".selected")).to_have_attribute("data-node", "/block.3/Add")
    book.debugger()
    assert is_within(left.locator(".selected"), left)
    assert is_within(right.locator(".related"), right)

    before = right.locator(".related").evaluate("node => node.getBoundingClientRect().y")
    left.press("Shift+ArrowDown")
    book.page.wait_for_function(
        "([pane, y]) => pane.querySelector('.related').getBoundingClientRect().y < y - 1",
        arg=[right.element_handle(), before],
    )


def test_the_last_of_quick_toggles_wins_and_the_view_is_kept(notebook):
    book = notebook(
        "s = gdebug.debug(small_cnn()); s",
        "off = [p.name for p in s.passes if not p.enabled and p.stage == 'onnxruntime']\n"
        "print(off, len(s.optimized.nodes))",
    )
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    find(debugger, "block.2/Add")
    expect(switch(debugger, "ConvBNFusion")).to_be_visible()
    place = book.debugger().locator(".selected").bounding_box()
    for name in ("ConvBNFusion", "NchwcTransformer") * 2 + ("ConvBNFusion",):
        switch(debugger, name).click()
    count = panes(book.debugger())[1].get_attribute("data-node-count")
    assert left.locator(".selected").bounding_box() == place
    expect(switch(debugger, "ConvBNFusion")).not_to_be_checked()
    expect(book.run(2)).to_have_text(f"['ConvBNFusion'] {count}")
    debugger.get_by_role("combobox", name="Level").select_option("disable")
    expect(right).to_have_attribute("data-node-count", "35")
    debugger.get_by_role("spinbutton", name="batch").fill("-3")
    debugger.get_by_role("spinbutton", name="batch").press("Enter")
    expect(debugger.get_by_role("alert")).to_contain_text("whole number")
    expect(debugger.get_by_role("spinbutton", name="batch")).to_have_value("1")
    debugger.get_by_role("spinbutton", name="batch").clear()
    debugger.get_by_role("spinbutton", name="batch").press("Enter")
    expect(debugger.get_by_role("spinbutton", name="batch")).to_have_value("1")


def test_it_draws_while_the_kernel_is_busy_and_survives_a_reload(notebook):
    book = notebook("gdebug.debug(small_cnn())", "print('asleep', flush=True)\ntime.sleep(600)")
    book.command("notebook:run-all-cells")
    expect(panes(book.debugger())[1].locator("[data-node]").first).to_be_visible()
    expect(book.page.locator(".jp-InputPrompt").nth(2)).to_contain_text("*")
    expect(book.page.locator(".jp-OutputArea").nth(2)).to_contain_text("asleep")
    book.command("notebook:interrupt-kernel")
    expect(book.page.locator(".jp-InputPrompt").nth(2)).not_to_contain_text("*")
    switch(book.debugger(), "ConvBNFusion").uncheck()
    count = panes(book.debugger())[1].get_attribute("data-node-count")
    book.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    book.page.on("dialog", lambda dialog: dialog.accept())
    book.page.reload()
    expect(panes(book.debugger())[1]).to_have_attribute("data-node-count", count)
    button(book.debugger(), "Step").click()
    expect(book.debugger()).to_contain_text(f"step 1 of {count}")


def test_two_debuggers_in_a_layout_do_not_disturb_each_other(notebook):
    book = notebook(
        "import ipywidgets\nipywidgets.VBox([gdebug.debug(conv_bn_relu()).widget for _ in 'ab'])"
    )
    book.run(1)
    first, second = book.debugger(0), book.debugger(1)
    count = panes(second)[1].get_attribute("data-node-count")
    first.get_by_role("combobox", name="Level").select_option("disable")
    panes(first)[0].locator('[data-node="relu"]').click()
    expect(panes(first)[1]).to_have_attribute("data-node-count", "3")
    expect(panes(second)[1]).to_have_attribute("data-node-count", count)
    expect(second.locator(".selected")).to_have_count(0)


def test_names_stay_text_and_an_optimizer_error_shows_in_place(notebook):
    book = notebook(
        "m = parse('g (float x) => (float y) { a = Sin(x) y = local.Mystery(a) }')\n"
        "m.graph.name = m.graph.node[1].name = '<img src=x onerror=alert(1)>'\n"
        "m.graph.node[0].name = 'constructor'\ns = gdebug.debug(m); s",
        "s.close()",
    )
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    expect(right.get_by_role("alert")).to_contain_text("Mystery")
    left.locator("[data-node]").last.click()
    expect(inspector(debugger)).to_contain_text("<img src=x onerror=alert(1)>")
    expect(debugger.locator("img")).to_have_count(0)
    book.run(2)
    expect(debugger).to_contain_text("This session is closed")


def test_it_works_by_keyboard_in_the_dark_and_when_narrow(notebook):
    book = notebook("gdebug.debug(small_cnn())", width=900)
    book.run(1)
    debugger = book.debugger()
    left, right = panes(debugger)
    expect(debugger.get_by_role("complementary", name="Passes")).to_be_hidden()
    assert min(pane.bounding_box()["width"] for pane in (left, right)) > 340
    for key in ("n", "d", "d"):
        left.press(key)
    expect(inspector(debugger)).to_contain_text("/stem/Conv")
    expect(book.page.locator(".jp-CodeCell")).to_have_count(2)
    for key in ("Escape", *["ArrowDown"] * 6, "Enter"):
        left.press(key)
    expect(right.locator('[data-scope="block.0"]')).to_have_attribute("aria-expanded", "true")
    left.press("/")
    expect(debugger.get_by_role("searchbox")).to_be_focused()
    expect(debugger).to_have_css("background-color", "rgb(255, 255, 255)")
    book.set_theme("Dark")
    expect(debugger).to_have_css("background-color", "rgb(22, 25, 30)")
    button(debugger, "Full screen").click()
    expect(debugger).to_have_css("width", "900px")
