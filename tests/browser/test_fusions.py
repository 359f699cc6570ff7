import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, inspector, panes, switch

pytestmark = pytest.mark.browser
_OPEN = """from tests.fusions.blocks import *
s = gdebug.debug(attention_block(GUARD), INPUTS); s"""


def test_a_near_miss_is_marked_and_the_search_reports_its_timings(notebook):
    book = notebook(_OPEN)
    book.run(1)
    switch(book.debugger(), "transformers").check()
    debugger = book.debugger()
    guard = panes(debugger)[0].locator('[data-node="guard"]')
    row = debugger.locator(".gd-pass", has=switch(book.page, "FusionAttention"))
    button(row, "Why not").click()
    expect(debugger.get_by_role("tabpanel")).to_contain_text("FusionAttention did not fire")
    expect(guard).to_contain_text("wanted Softmax")
    expect(inspector(debugger)).to_contain_text("wanted Softmax, found Where")

    debugger.get_by_label("Filter passes").fill("AttentionFusion")
    button(debugger, "Why not").first.click()
    expect(debugger.get_by_role("tabpanel")).to_contain_text("native pass, and gives no reason")

    button(debugger, "Choose faster").click()
    timings = debugger.get_by_role("table", name="Timed changes")
    expect(timings).to_contain_text("ort_fusions on", timeout=300_000)
