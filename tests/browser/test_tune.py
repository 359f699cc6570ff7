import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, inspector, panes
from tests.models import normal

pytestmark = pytest.mark.browser


def test_a_model_is_tuned_and_its_nodes_are_kept_by_mouse(notebook, lab):
    (lab.folder / "tuning").mkdir()
    for at in range(3):
        np.savez(lab.folder / "tuning" / f"{at}.npz", x=normal(16, 256, seed=at))
    book = notebook(
        "s = gdebug.debug(outlier_layer(), 'tuning/0.npz'); s",
        "s.settings['block']",
        "s.settings['block']",
    )
    book.run(1)
    debugger = book.debugger()
    debugger.get_by_label("Precision").select_option("int8")
    left, _ = panes(book.debugger())
    scope = left.locator("[data-scope='block.0']")
    scope.hover()
    scope.locator("[data-pin]").click()
    expect(scope.locator("[data-pin]")).to_have_text("float32")
    expect(book.run(2)).to_contain_text("['block.0']")
    book.debugger().locator("[data-scope='block.0'] [data-pin]").first.click()
    expect(scope.locator("[data-pin]")).to_have_text("keep float32")

    book.debugger().get_by_role("tab", name="Tune").click()
    debugger.get_by_label("Samples").fill("tuning")
    button(debugger, "Tune").click()
    expect(debugger).to_contain_text("int8 meets the limit of 0.05 on 3 samples")
    expect(debugger.get_by_label("Keep /block.3/down/MatMul in float32")).to_be_checked()
    button(book.debugger(), "/block.3/down/MatMul").click()
    expect(inspector(debugger).get_by_label("this node")).to_be_checked()
    button(debugger, "Size").click()
    book.debugger().locator(".gd-tune circle[aria-label*=' 0 nodes']").last.press("Enter")
    expect(inspector(debugger).get_by_label("this node")).not_to_be_checked()
    expect(debugger).to_contain_text("Other settings are in use now")
    inspector(book.debugger()).get_by_label("block.3.down").click()
    expect(debugger.get_by_label("Keep /block.3/down/MatMul in float32")).to_be_checked()
    button(book.debugger(), "Show code").click()
    expect(debugger).to_contain_text("'/block.3/down/MatMul'")
    button(debugger, "Save model").click()
    expect(debugger).to_contain_text("Saved ")
    saved = lab.folder / "model.int8.onnx"
    written = saved.read_bytes()
    saved.write_text("mine")
    button(debugger, "Save model").click()
    expect(debugger.get_by_role("alert")).to_contain_text("model.int8.onnx exists")
    assert saved.read_text() == "mine"
    button(debugger, "Overwrite").click()
    expect(debugger).to_contain_text("Saved ")
    assert saved.read_bytes() == written
    expect(book.run(3)).to_contain_text("['block.3.down']")
