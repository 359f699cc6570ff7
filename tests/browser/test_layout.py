"""The page at 1440×900 with the file browser open, and down to 470 px."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, find, inspector, is_within, panes, switch

pytestmark = pytest.mark.browser

_PLACES = """pane => [...pane.querySelectorAll('[data-key]')].map(item => {
    const [{e, f}, frame] = [item.getScreenCTM(), pane.getBoundingClientRect()];
    return [item.dataset.key, Math.round(e - frame.x), Math.round(f - frame.y)];
})"""
_PUSHED_OUT = """page => {
    const frame = page.getBoundingClientRect();
    return [...page.querySelectorAll('button, input, select, li, h3, [role=listbox]')]
        .filter(element => {
            const box = element.getBoundingClientRect();
            return box.width && (box.left < frame.left || box.right > frame.right);
        })
        .map(element => element.outerHTML.slice(0, 120));
}"""
_HEAR_SAVES = """() => void jupyterapp.shell.currentWidget.context.saveState.connect(
    (_, state) => { window.saveState = state; })"""


def pictures(book):
    return [pane.evaluate(_PLACES) for pane in panes(book.debugger())]


def on_a_laptop(notebook, *cells):
    book = notebook(*cells, width=1440, height=900)
    book.page.evaluate("jupyterapp.shell.expandLeft()")
    book.run(1)
    book.debugger().evaluate("page => page.scrollIntoView({block: 'nearest'})")
    return book


def test_answers_are_in_view_and_a_switch_moves_nothing(notebook):
    book = on_a_laptop(notebook, "s = gdebug.debug(small_cnn()); s")
    debugger, window = book.debugger(), book.page.locator(".jp-WindowedPanel-outer")
    left, right = panes(debugger)
    assert all(p.bounding_box()["width"] > 400 for p in (left, right))
    assert left.bounding_box()["height"] > 560

    debugger.get_by_role("tab", name="Changes").click()
    row = debugger.get_by_role("listitem").filter(has_text="4× Conv + BatchNormalization + Add")
    expect(row).to_contain_text("Relu → Conv, by NchwcTransformer−12")
    for number in range(2):
        row.get_by_role("button").first.click()
        expect(row).to_contain_text(f"{number + 1} of 4")
        expect(left.locator(f'.related[data-node="/block.{number}/Add"]')).to_be_visible()
    expect(right.get_by_role("navigation", name="Breadcrumb")).to_contain_text("block.1")
    for part in (inspector(book.debugger()), debugger.get_by_role("tabpanel")):
        assert is_within(part, window)
    assert is_within(right.locator(".selected"), right)

    first = pictures(book)
    switch(debugger, "NchwcTransformer").uncheck()
    changed = pictures(book)
    assert changed[0] == first[0] and changed[1] != first[1]
    switch(debugger, "NchwcTransformer").check()
    assert pictures(book) == first
    debugger.get_by_role("spinbutton", name="batch").fill("-3")
    debugger.get_by_role("spinbutton", name="batch").press("Enter")
    assert is_within(debugger.get_by_role("alert"), window)
    assert pictures(book) == first
    button(debugger, "Dismiss").click()

    line, width = (
        part.bounding_box()
        for part in (debugger.get_by_role("separator", name="Width of the left graph"), left)
    )
    book.page.mouse.move(line["x"], line["y"] + 99)
    book.page.mouse.down()
    book.page.mouse.move(line["x"] + 120, line["y"] + 99)
    book.page.mouse.up()
    assert left.bounding_box()["width"] == pytest.approx(width["width"] + 120, abs=2)
    button(right, "Show only this graph").click()
    expect(left).to_be_hidden()
    assert right.bounding_box()["width"] > 800
    button(right, "Show both graphs").click()

    book.page.set_viewport_size({"width": 838, "height": 900})
    expect(debugger).to_have_css("width", "470px")
    for tab in debugger.get_by_role("tab").all():
        tab.click()
        book.debugger().get_by_role("searchbox").fill("Conv")
        assert debugger.evaluate(_PUSHED_OUT) == []
        assert is_within(inspector(debugger), debugger)
        debugger.get_by_role("searchbox").press("Escape")


def test_keys_stay_in_the_page_but_for_saving_and_running(notebook, lab):
    book = on_a_laptop(notebook, "gdebug.debug(small_cnn())", "1")
    debugger, keyboard = book.debugger(), book.page.keyboard
    left, right = panes(debugger)
    box = left.locator('[data-scope="block.0"]')
    box.dblclick()
    expect(box).to_have_attribute("aria-expanded", "true")

    find(debugger, "/(/")
    expect(debugger).to_contain_text("bad regex")
    find(debugger, "ReorderOutput")
    expect(debugger.locator(".gd-search output")).to_have_text("1 of 1")
    keyboard.press("Escape")
    expect(right).to_be_focused()
    keyboard.press("n")
    expect(inspector(debugger).get_by_role("heading")).to_contain_text("Gemm")

    debugger.get_by_role("tab", name="Memory").click()
    chart = debugger.get_by_role("img", name="Buffers over time")
    for target in (inspector(debugger).locator("p").first, chart):
        target.click()
        book.debugger()
        keyboard.type("dd00")
    expect(book.page.locator(".jp-CodeCell")).to_have_count(3)
    expect(book.page.locator(".jp-Dialog")).to_have_count(0)
    button(debugger, "Clear the selection").click()
    expect(debugger.locator(".gd-pane:focus")).to_have_count(1)

    switch(debugger, "NchwcTransformer").uncheck()
    expect(debugger.locator(".gd-search output")).to_have_text("0")
    book.debugger().get_by_text(re.compile(r"\d+ changed nothing")).click()
    switch(debugger, "GeluFusionL2").uncheck()
    expect(debugger.locator("details [aria-label=GeluFusionL2]")).to_have_count(0)
    expect(switch(book.debugger(), "GeluFusionL2")).to_be_focused()

    # The preview may follow the switch after the save, so the notebook need not stay clean.
    book.page.evaluate(_HEAR_SAVES)
    keyboard.press("Control+s")
    book.page.wait_for_function("window.saveState === 'completed'")
    path = book.page.evaluate("jupyterapp.shell.currentWidget.context.path")
    assert "widget-view" in (lab.folder / path).read_text()
    prompt = book.page.locator(".jp-InputPrompt").nth(1)
    before = prompt.inner_text()
    keyboard.press("Shift+Enter")
    expect(prompt).not_to_have_text(before)
