"""Real JupyterLab in Chromium, for the browser tests, the benchmarks and the screenshot."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from playwright.sync_api import TimeoutError as TookTooLong

TOKEN = "gdebug"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_numbers = itertools.count()
# A kernel says that it is idle only after a request, and a page can connect too late to hear it.
_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    if (kernel?.status === "idle") return !document.querySelector("#jupyterlab-splash");
    if (kernel?.connectionStatus === "connected") kernel.requestKernelInfo().catch(() => {});
    return false;
}"""
_PATIENCE_MS = 60_000
expect.set_options(timeout=_PATIENCE_MS)


def chromium_path() -> str | None:
    """None leaves the choice to Playwright, which then needs its own download."""
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return os.environ.get("CHROMIUM") or next(filter(None, found), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(url: str, process: "subprocess.Popen[Any]") -> None:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline and process.poll() is None:
        try:
            urllib.request.urlopen(url, timeout=5).close()
        except OSError:
            time.sleep(0.2)
        else:
            return
    raise RuntimeError(f"Nothing answers at {url}")


@dataclass
class Notebook:
    page: Page
    problems: list[str]
    """Uncaught errors of the page, and requests that would leave the machine."""

    def command(self, name: str, **arguments: Any) -> None:
        script = "([name, args]) => void jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def start(self, cell: int) -> None:
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {cell}")
        self.command("notebook:run-cell")

    def run(self, cell: int) -> Locator:
        """Run a cell to its end, and return its output."""
        box = self.page.locator(".jp-CodeCell").nth(cell)
        prompt = box.locator(".jp-InputPrompt")
        before = prompt.inner_text()
        self.start(cell)
        expect(prompt).not_to_have_text(before)
        expect(prompt).not_to_contain_text("*", timeout=300_000)
        return box.locator(".jp-OutputArea")

    def debugger(self, number: int = 0) -> Locator:
        """The debugger, once it has drawn all that was asked of it."""
        found = self.page.locator(".gdebug").nth(number)
        expect(found).to_have_attribute("aria-busy", "false", timeout=300_000)
        return found

    def set_theme(self, name: str) -> None:
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@dataclass
class Lab:
    url: str
    folder: Path
    browser: Browser

    @contextmanager
    def notebook(
        self, *cells: str, width: int = 1700, height: int = 1200, scale: float = 1, app: str = "lab"
    ) -> Iterator[Notebook]:
        """`app` is "lab", or "notebook" for Jupyter Notebook 7."""
        name = f"notebook{next(_numbers)}"
        v4: Any = nbformat.v4
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        document = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)), metadata=kernel)
        (self.folder / f"{name}.ipynb").write_text(json.dumps(document))
        page = self.browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        page.set_default_timeout(_PATIENCE_MS)
        notebook = Notebook(page, [])
        page.on("pageerror", lambda error: notebook.problems.append(f"{error}\n{error.stack}"))
        local = (self.url, f"blob:{self.url}", "data:")
        page.on(
            "request",
            lambda r: None if r.url.startswith(local) else notebook.problems.append(r.url),
        )
        try:
            route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
            page.goto(f"{self.url}/{route}/{name}.ipynb?token={TOKEN}")
            try:
                page.wait_for_function(_IS_READY, polling=500, timeout=60_000)
            except TookTooLong:  # on a busy machine, JupyterLab can miss its kernel's start
                page.reload()
                page.wait_for_function(_IS_READY, polling=500, timeout=90_000)
            page.evaluate("jupyterapp.shell.collapseLeft()")
            yield notebook
        finally:
            page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")
            page.close()


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def serving(module: str, options: list[str], url: str, **place: Any) -> Iterator[None]:
    command = [sys.executable, "-m", module, *options]
    server = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **place
    )
    try:
        wait_for(url, server)
        yield
    finally:
        server.terminate()
        server.wait(60)


@contextmanager
def jupyter_lab(browser: Browser | None = None, more: Sequence[str] = ()) -> Iterator[Lab]:
    """`more` are options for the server."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        nullcontext(browser) if browser else chromium() as opened,
    ):
        home, port = Path(scratch), free_port()
        for name, settings in _SETTINGS.items():
            file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        (home / "work").mkdir()
        places = (
            "JUPYTER_CONFIG_DIR",
            "JUPYTER_DATA_DIR",
            "JUPYTERLAB_WORKSPACES_DIR",
            "IPYTHONDIR",
        )
        environment = {name: str(home / name) for name in places}
        environment["JUPYTERLAB_SETTINGS_DIR"] = str(home / "settings")
        options = [
            *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1"),
            *(f"--port={port}", f"--IdentityProvider.token={TOKEN}"),
            *("--LabApp.extension_manager=readonly", "--LabApp.news_url=None"),
            *("--JupyterNotebookApp.expose_app_in_browser=True", *more),
        ]
        url, place = (
            f"http://127.0.0.1:{port}",
            {"cwd": home / "work", "env": os.environ | environment},
        )
        with serving("jupyterlab", options, f"{url}/api", **place):
            yield Lab(url, home / "work", opened)
