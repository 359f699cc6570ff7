"""What the user has typed or chosen stays through keys, tabs and changes of setting."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, find, inspector

pytestmark = pytest.mark.browser

MODEL = """import numpy as np
text = 'g (float[batch] x) => (float[batch] y) { [square] a = Mul(x, x) y = Sub(a, x) }'
s = gdebug.debug(parse(text), np.float32([1, 2])); s"""


def test_work_outlives_keys_tabs_and_settings(notebook):
    book = notebook(MODEL, "s.configure(inputs=np.float32([1, 77]))", "")
    book.run(1)
    debugger, keyboard = book.debugger(), book.page.keyboard
    find(debugger, "square")
    inspector(debugger).get_by_role("button", name=re.compile("^in x")).first.click()
    most = inspector(debugger).locator(".gd-figures dd").nth(1)
    expect(most).to_have_text("2")
    book.run(2)
    expect(most).to_have_text("77")

    cell = book.page.locator(".jp-CodeCell .cm-content").nth(3)
    cell.click()
    keyboard.type("kept")
    for place in (debugger.get_by_role("tab", name="Run"), debugger.get_by_role("searchbox")):
        place.click()
        for _ in range(3):
            keyboard.press("Control+z")
        expect(cell).to_have_text("kept")
    keyboard.press("Escape")

    sides, adding = (
        debugger.get_by_role("group", name="Graph to run"),
        debugger.locator(".gd-break"),
    )
    button(sides, "Exported").click()
    button(debugger, "Step").click()
    expect(debugger).to_contain_text("step 1 of 2")
    button(sides, "Optimized").click()
    adding.press("ArrowDown")
    keyboard.press("Escape")
    adding.select_option("every Sub")
    expect(debugger.locator(".gd-run .gd-chip")).to_have_text(["op Sub ✕"])
    expect(debugger).to_contain_text("step 0 of 2")

    size = debugger.get_by_role("spinbutton", name="batch")
    size.focus()
    for batch in (3, 4):
        keyboard.press("ArrowUp")
        expect(inspector(debugger)).to_contain_text(re.compile(rf"\[{batch}\]"))
    expect(size).to_be_focused()

    debugger.get_by_role("tab", name="Check").click()
    debugger.get_by_label("Sweep").fill("batch=1,7")
    debugger.get_by_label("Metric").select_option("cosine")
    for tab in ("Run", "Check"):
        debugger.get_by_role("tab", name=tab).click()
    expect(debugger.get_by_label("Sweep")).to_have_value("batch=1,7")
    expect(debugger.get_by_label("Metric")).to_have_value("cosine")
