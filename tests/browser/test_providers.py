import pytest
from playwright.sync_api import expect

from tests.browser.parts import button, inspector, panes

pytestmark = [pytest.mark.browser, pytest.mark.pretrained]


def test_the_device_menu_brings_partitions_and_a_saved_page_keeps_them(notebook, openvino, lab):
    book = notebook(
        f"""import os
os.environ["GDEBUG_HOME"] = {str(openvino)!r}
from tests.providers.models import LARGE, hashed
s = gdebug.debug(hashed(), LARGE); s""",
        "print(s.settings['provider_options']); s.to_html('partitions.html')",
    )
    book.run(1)
    debugger = book.debugger()
    expect(debugger.get_by_role("tab", name="Partitions")).to_have_count(0)
    debugger.get_by_label("Device").select_option("openvino")
    debugger.get_by_label("Provider options").fill("device_type=CPU")
    debugger.get_by_label("Provider options").press("Enter")
    book.debugger().get_by_role("tab", name="Partitions").click()
    button(book.debugger(), "Time the partitions").click()

    def shows_them(page):
        rows = page.get_by_role("table", name="Partitions")
        expect(rows).to_contain_text("Hardmax: the runtime gives no reason")
        expect(rows.get_by_role("row").filter(has_text="openvino 1")).to_contain_text("%")
        left, right = panes(page)
        expect(left.locator('[data-scope="openvino 1"]')).to_contain_text("s")
        expect(right.locator('[data-node="openvino 1"]')).to_have_count(1)
        button(page, "cpu 1").click()
        expect(inspector(page)).to_contain_text("Runs on the CPU: the runtime gives no reason")

    shows_them(book.debugger())
    expect(book.run(2)).to_contain_text("{'device_type': 'CPU'}")
    with lab.browser.new_page(viewport={"width": 1440, "height": 900}) as saved:
        saved.goto((lab.folder / "partitions.html").as_uri())
        saved.get_by_role("tab", name="Partitions").click()
        shows_them(saved)
