"""Hosts other than JupyterLab: marimo itself, and stand-ins for VS Code and Colab."""

import os
import re

import pytest
from playwright.sync_api import expect

import gdebug
from scripts.lab import free_port, serving
from tests.browser.parts import button, find, inspector, panes, switch

pytestmark = pytest.mark.browser

MARIMO = """import marimo

app = marimo.App(width="full")

@app.cell
def _():
    import gdebug, marimo as mo
    from gdebug.examples import faulty_fusion
    s = gdebug.debug(faulty_fusion())
    s.passes.enable("onnxscript")
    again = mo.ui.button(label="Show again", value=0, on_click=lambda n: n + 1)
    again
    return again, mo, s

@app.cell
def _(again, mo, s):
    mo.output.append(mo.md(f"Showing {again.value}"))
    mo.output.append(s)
    return
"""
LIKE_VS_CODE = """() => {
    window.saved = new Promise((resolve) => document.body.addEventListener("click", (event) => {
        const link = event.composedPath().find((node) => node.href?.startsWith("blob:"));
        if (!link) return;
        event.preventDefault();
        setTimeout(async () => resolve([link.download, await (await fetch(link.href)).text()]), 50);
    }));
}"""
LIKE_COLAB = """import threading, types, ipywidgets
colab = types.SimpleNamespace(enable_custom_widget_manager=lambda: None)
colab._widgets = types.SimpleNamespace(_installed_url=None)
sys.modules["google.colab.output"] = colab
send, main = ipywidgets.Widget._send, threading.current_thread()
ipywidgets.Widget._send = lambda *a, **k: threading.current_thread() is main and send(*a, **k)"""
FAULTY = "s = gdebug.debug(faulty_fusion())\ns.passes.enable('onnxscript')\ns"


def expect_nodes(debugger, count):
    expect(panes(debugger)[1]).to_have_attribute("data-node-count", str(count))
    expect(debugger).to_have_attribute("aria-busy", "false")


def test_marimo_draws_switches_and_downloads_and_its_cell_can_run_again(lab, tmp_path):
    (tmp_path / "app.py").write_text(MARIMO)
    (tmp_path / "marimo").mkdir()
    (tmp_path / "marimo" / "marimo.toml").write_text('[display]\ntheme = "dark"\n')
    port = free_port()
    url, options = f"http://127.0.0.1:{port}", ["--headless", "--no-token", f"--port={port}"]
    environment = os.environ | {"XDG_CONFIG_HOME": str(tmp_path), "MARIMO_SKIP_UPDATE_CHECK": "1"}
    with (
        serving("marimo", ["run", "app.py", *options], url, cwd=tmp_path, env=environment),
        lab.browser.new_page(viewport={"width": 1500, "height": 1100}) as page,
    ):
        problems = []
        page.on("pageerror", problems.append)
        page.route(lambda to: not to.startswith((url, "blob:")), lambda route: route.abort())
        page.goto(url)
        debugger = page.locator(".gdebug")
        expect_nodes(debugger, 5)
        expect(debugger).to_have_class(re.compile(r"\bdark\b"))
        find(debugger, "/gate/Add")
        expect(inspector(debugger)).to_contain_text("Removed by add_0_rule")
        button(page, "Show again").click()
        expect(page.get_by_text("Showing 1")).to_be_visible()
        switch(debugger, "add_0_rule").uncheck()
        expect_nodes(debugger, 6)
        button(debugger, "Share").click()
        with page.expect_download() as download:
            button(debugger, "Download the session").click()
        download.value.save_as(tmp_path / "a.gdebug")
    assert not gdebug.load(tmp_path / "a.gdebug").passes["add_0_rule"].enabled
    assert problems == []


def test_a_host_that_saves_links_itself_gets_the_download(notebook):
    book = notebook(FAULTY)
    book.run(1)
    switch(book.debugger(), "add_0_rule").uncheck()
    expect_nodes(book.debugger(), 6)
    book.page.evaluate(LIKE_VS_CODE)
    button(book.debugger(), "Share").click()
    button(book.debugger(), "Download a page").click()
    late = "new Promise((resolve) => setTimeout(resolve, 60000, ['no click was heard', '']))"
    name, text = book.page.evaluate(f"Promise.race([saved, {late}])")
    assert name.endswith(".html")
    assert 'id="gdebug-page"' in text


def test_a_host_that_drops_what_threads_send_is_kept_up_to_date(notebook):
    book = notebook(LIKE_COLAB, FAULTY, "s.passes.enable('add_0_rule');")
    book.run(1)
    book.run(2)
    expect_nodes(debugger := book.debugger(), 5)
    switch(debugger, "add_0_rule").uncheck()
    expect_nodes(debugger, 6)
    book.run(3)
    expect_nodes(debugger, 5)
    button(debugger, "Share").click()
    with book.page.expect_download():
        button(debugger, "Download the session").click()
