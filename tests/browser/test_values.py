"""Values and buffers as the page shows them."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, inspector

pytestmark = pytest.mark.browser

MODEL = """import numpy as np
names = [f'v{at}' for at in range(33)]
nodes = ' '.join(f'[n{name}] {name} = Mul(x, x)' for name in names)
text = f'g (float[2] x) => (float[2] y) {{ {nodes} y = Sum({",".join(names)}) }}'
gdebug.debug(parse(text), np.float32([1236.25, 1 / 3]))"""


def test_figures_copy_in_full_and_the_peaks_list_is_whole_and_stays(notebook):
    book = notebook(MODEL)
    book.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_role("tab", name="Memory").click()
    button(debugger.get_by_role("group", name="Graph"), "Exported").click()
    alive = debugger.locator(".gd-alive")
    expect(alive).to_contain_text("(the peak)")
    rows = alive.locator(".gd-list button")
    expect(rows).to_have_count(34)
    assert len(set(rows.all_inner_texts())) == 34
    rows.nth(2).click()
    expect(inspector(debugger)).to_contain_text("nv2")
    expect(alive).to_contain_text("(the peak)")
    button(debugger, "Run to here").click()
    button(alive, "Back to the peak").click()
    expect(rows).to_have_count(34)

    inspector(debugger).get_by_role("button", name=re.compile("^in x")).first.click()
    least, most = (inspector(debugger).locator(".gd-figures dd").nth(at) for at in (0, 1))
    expect(most).to_have_text("1236.25")
    expect(least).to_have_text("0.333333")
    least.select_text()
    book.page.keyboard.press("Control+c")
    assert book.page.evaluate("navigator.clipboard.readText()") == "0.33333334"
    button(debugger, "Copy cells").click()
    assert book.page.evaluate("navigator.clipboard.readText()") == "1236.25\t0.33333334"
