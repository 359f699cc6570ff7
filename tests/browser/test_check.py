import pytest
from playwright.sync_api import expect

from tests.browser.parts import button

pytestmark = pytest.mark.browser
_OPEN = """import numpy as np, os
os.makedirs("samples", exist_ok=True)
np.savez("samples/symmetric.npz", a=np.eye(5, dtype="f"), v=normal(5))
np.savez("samples/<b>other.npz", a=normal(5, 5), v=normal(5))
s = gdebug.debug(transposed_matvec(), "samples/symmetric.npz"); s"""


def test_a_click_on_the_worst_row_makes_it_the_input(notebook):
    book = notebook(_OPEN, "print(s.compare().ok)")
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_role("tab", name="Check").click()
    debugger.get_by_label("Samples").fill("samples")
    button(debugger, "Check").click()
    expect(debugger).to_contain_text("1 of 2 rows is wrong")
    expect(debugger.get_by_role("img", name="The spread of the error")).to_be_visible()
    worst = debugger.locator(".gd-check-rows > button").first
    expect(worst).to_contain_text("<b>other.npz")
    worst.click()
    expect(worst).to_have_attribute("aria-current", "true")
    expect(book.run(2)).to_contain_text("False")
