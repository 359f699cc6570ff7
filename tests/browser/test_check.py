import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, suggested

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


def test_a_module_is_checked_and_fitted_with_nothing_typed(notebook):
    book = notebook(
        "import torch\nfrom torch import nn\n"
        "net = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(8, 8), nn.GELU())))\n"
        "s = gdebug.debug(net, torch.ones(512, 8), target='torch'); s",
        "data = [torch.ones(2, 8), torch.zeros(2, 8)]\ndef always(a, b): return 0.125",
    )
    book.run(1)
    book.run(2)
    debugger = book.debugger()
    debugger.get_by_role("tab", name="Check").click()
    suggested(debugger, "Samples", "data")
    suggested(debugger, "Limit", "0.1")
    debugger.get_by_label("Metric").select_option("always")
    button(debugger, "Check").click()
    expect(debugger.locator(".gd-check-rows > .bad code")).to_have_text(["0.125"] * 2)

    debugger.get_by_label("Open an axis").select_option("batch")
    expect(debugger.get_by_role("spinbutton", name="batch")).to_have_value("512")
    book.debugger().get_by_role("combobox", name="Mode").select_option("train")
    expect(debugger.get_by_role("alert")).to_contain_text("needs a loss")
    debugger.get_by_label("Loss").select_option("stand-in")
    button(debugger, "Show a training step").click()
    expect(debugger).to_contain_text("The loss is a stand-in")
    book.debugger().get_by_label("Budget").locator("+ select").select_option(index=1)
    button(debugger, "Fit").click()
    expect(debugger.get_by_label("Predicted peak")).to_contain_text("more FLOPs")
    debugger.get_by_label("What must fit").select_option("total")
    button(debugger, "Plan for a CUDA card").click()
    expect(debugger.get_by_label("Plan for")).to_have_value("cuda")
