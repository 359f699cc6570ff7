import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

import gdebug
from scripts.lab import free_port, jupyter_lab, serving
from tests.browser.parts import button, find, inspector, panes, switch

pytestmark = pytest.mark.browser
FAULTY = "s = gdebug.debug(faulty_fusion())\ns.passes.enable('onnxscript')\ns"


@contextmanager
def offline(lab, path):
    context, problems = (
        lab.browser.new_context(offline=True, viewport={"width": 1500, "height": 900}),
        [],
    )
    page = context.new_page()
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda r: r.url.startswith(("file:", "blob:", "data:")) or problems.append(r.url)
    )
    page.goto(path.as_uri())
    expect(page.locator(".gdebug")).to_have_attribute("aria-busy", "false")
    yield page.locator(".gdebug")
    context.close()
    assert problems == []


def test_the_share_menu_gives_a_page_that_works_offline_and_a_session(notebook, lab, tmp_path):
    book = notebook(FAULTY, "s.compare(), s.blame(), s.memory(), s.profile();")
    book.run(1)
    book.run(2)
    for label, name in (("Download a page", "a.html"), ("Download the session", "a.gdebug")):
        button(book.debugger(), "Share").click()
        with book.page.expect_download() as download:
            button(book.debugger(), label).click()
        download.value.save_as(tmp_path / name)
    assert gdebug.load(tmp_path / "a.gdebug").blame().passes == ["add_0_rule"]
    with offline(lab, tmp_path / "a.html") as page:
        expect(page).to_contain_text("add_0_rule causes NaN or Inf")
        expect(panes(page)[1]).to_have_attribute("data-node-count", "5")
        find(page, "/gate/Add")
        expect(inspector(page)).to_contain_text("Removed by add_0_rule")
        page.get_by_role("tab", name="Memory").click()
        expect(page.get_by_role("img", name="Buffers over time")).to_be_visible()
        picker = page.get_by_role("combobox", name="Graph in the left pane")
        picker.select_option("onnxscript")
        middle = page.get_by_role("region", name="onnxscript graph")
        expect(middle).to_have_attribute("data-node-count", "5")
        picker.select_option("exported")
        switch(page, "add_0_rule").uncheck()
        expect(panes(page)[1]).to_have_attribute("data-node-count", "6")
        switch(page, "onnxruntime").click()
        expect(page.get_by_role("alert")).to_contain_text("needs a running kernel")
        expect(switch(page, "onnxruntime")).to_be_checked()
        button(page, "Run to here").click()
        expect(page.get_by_role("alert")).to_contain_text("this is a saved page")


def test_planning_with_the_mouse_and_its_saved_page(notebook, lab, tmp_path):
    book = notebook(
        "from gdebug.examples.training import *\n"
        "m, x = small_language_model(2)\ns = %gdebug m x --train\ns",
        "print(s.recompute.config, s.memory().peak_bytes)",
        f"s.to_html({str(tmp_path / 'a.html')!r})",
    )
    book.run(1)
    page = book.debugger()
    peak, right = page.get_by_label("Predicted peak").locator("strong"), panes(page)[1]
    before, count = peak.inner_text(), int(right.get_attribute("data-node-count"))
    switch(page, "Gelu+").check()
    expect(peak).not_to_have_text(before)
    expect(right).to_have_attribute("data-node-count", str(count + 4))  # each with its view
    button(page, "Details of Gelu+").click()
    switch(page, "gelu_1").uncheck()
    expect(page).to_contain_text("1 of 2")
    expect(book.run(2)).to_contain_text("Gelu+:1:1")
    find(page, "gelu_backward")
    expect(inspector(page)).to_contain_text("Part of the gradient of")
    page.get_by_label("Budget").fill("1 KiB")
    button(page, "Fit").click()
    expect(page.get_by_role("alert")).to_contain_text("lowest reachable peak")
    page.get_by_label("Optimizer").select_option("sgd")
    expect(page.get_by_role("group", name="Whole card")).to_contain_text("optimizer state 0 B")
    for tab in ("Run", "Recompute"):
        page.get_by_role("tab", name=tab).click()
    expect(page.get_by_label("Optimizer")).to_have_value("sgd")
    expect(page.get_by_label("Budget")).to_have_value("1 KiB")
    lowest = (
        page.get_by_role("group", name="Peak against extra compute").get_by_role("button").first
    )
    size = lowest.get_attribute("aria-label").partition(" for")[0]
    lowest.click()
    expect(peak).to_have_text(size)
    book.run(3)
    with offline(lab, tmp_path / "a.html") as saved:
        expect(panes(saved)[1]).to_have_attribute("data-node-count", re.compile(r"\d"))
        count = panes(saved)[1].get_attribute("data-node-count")
        expect(saved.get_by_label("Predicted peak")).to_contain_text(size)
        expect(saved).to_contain_text("checkpoint each layer")
        expect(switch(saved, "Gelu+")).to_have_css("opacity", "0.45")
        switch(saved, "RemoveNoOps").uncheck()
        other = re.compile(rf"^(?!{count}$)\d+$")
        expect(panes(saved)[1]).to_have_attribute("data-node-count", other)
        expect(saved).to_contain_text("checkpoint each layer")


def test_a_saved_notebook_has_a_picture_and_a_restart_says_what_to_do(notebook, lab):
    book = notebook(FAULTY, "s.blame();")
    book.run(1)
    book.debugger()
    picture = book.page.get_by_alt_text("The exported and the optimized graph")
    expect(picture).to_be_hidden()
    book.run(2)
    expect(book.page.locator(".jp-RenderedHTML", has=picture)).to_contain_text("add_0_rule causes")
    book.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    text = (
        lab.folder / book.page.evaluate("jupyterapp.shell.currentWidget.context.path")
    ).read_text()
    assert len(text) < 40_000
    assert re.search(
        "6 nodes exported, 5 optimized.*add_0_rule causes", json.dumps(json.loads(text))
    )
    book.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(book.debugger()).to_contain_text("Run the cell again")
    book.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    book.page.reload()
    expect(picture).to_be_visible()
    expect(book.page.locator(".jp-RenderedHTML", has=picture)).to_contain_text("Run the cell again")


def switch_and_step(book):
    book.run(0)
    page = book.debugger()
    switch(page, "add_0_rule").uncheck()
    expect(panes(page)[1]).to_have_attribute("data-node-count", "6")
    button(page, "Step").click()
    expect(page).to_contain_text("step 1 of 6")
    assert [p for p in book.problems if "/static/notebook/" not in p] == []  # Notebook's own errors


# A gateway's kernel does not get PYTHONPATH, and could import another checkout.
ALONE = f"""import sys
sys.path.insert(0, {str(Path(gdebug.__file__).parents[1])!r})
import gdebug
from gdebug.examples import faulty_fusion
{FAULTY}"""


def test_notebook_7(lab):
    with lab.notebook(ALONE, app="notebook") as book:
        switch_and_step(book)


def test_a_kernel_behind_a_gateway(lab, tmp_path):
    port = free_port()
    url, options = f"http://127.0.0.1:{port}", [f"--KernelGatewayApp.port={port}"]
    options += [
        "--KernelGatewayApp.ip=127.0.0.1",
        "--JupyterWebsocketPersonality.list_kernels=True",
    ]
    with (
        serving("kernel_gateway", options, f"{url}/api", cwd=tmp_path),
        jupyter_lab(lab.browser, [f"--gateway-url={url}"]) as laptop,
        laptop.notebook(ALONE, "import os; os.getcwd()") as book,
    ):
        switch_and_step(book)
        expect(book.run(1)).to_contain_text(tmp_path.name)
