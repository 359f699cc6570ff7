"""The page in JupyterLab: the first picture against Netron's, and the time to answer a click."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import Locator, Page, expect

from benchmarks.measure import show
from benchmarks.models import exported
from scripts.lab import Lab, free_port, jupyter_lab, wait_for

ROUNDS = 7
NETRON_SECONDS = 300
"""How long Netron is waited for."""
BOTH_DRAWN = '.gdebug[aria-busy=false] [aria-label="Optimized graph"] [data-key]'
# Clicks, and resolves with the milliseconds until the frame after the page has settled.
_TIMED_CLICK = """async (target, where) => {
    const root = target.closest(".gdebug");
    const frame = () => new Promise(requestAnimationFrame);
    await new Promise((rested) => setTimeout(rested, 200));  // as fast as a person clicks
    const box = target.getBoundingClientRect();
    const started = performance.now();
    target.dispatchEvent(new MouseEvent("click", {
        bubbles: true, clientX: box.x + where * box.width, clientY: box.bottom - 3,
    }));
    do await frame(); while (root.getAttribute("aria-busy") === "true");
    await new Promise((painted) => setTimeout(painted));
    return performance.now() - started;
}"""


def wait_until_there(page: Page, selector: str) -> None:
    """Playwright's own waits look on every frame, which takes a core, or only twice a second."""
    look = "(selector) => !!document.querySelector(selector)"
    page.wait_for_function(look, arg=selector, polling=25, timeout=1000 * NETRON_SECONDS)


def netron_seconds(lab: Lab, path: Path) -> float:
    """From opening its page, with its server already up, until the graph is drawn."""
    port = free_port()
    serve = (
        f"import netron; netron.start({str(path)!r}, ('127.0.0.1', {port}), False); netron.wait()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", serve], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(f"http://127.0.0.1:{port}", server)
            page = lab.browser.new_page(viewport={"width": 1700, "height": 1200})
            page.on("dialog", lambda dialog: dialog.accept())
            # Its requests for a location and for analytics are refused at once.
            page.route(
                lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort()
            )
            page.add_init_script(
                "localStorage.setItem('consent', Date.now());"
                " document.cookie = 'consent=' + Date.now()"
            )
            started = time.perf_counter()
            with page:
                page.goto(f"http://127.0.0.1:{port}")
                wait_until_there(page, "body.default .graph-node")
                return time.perf_counter() - started
        finally:
            server.kill()


def click_times(target: Locator, count: int) -> str:
    times = sorted(target.evaluate(_TIMED_CLICK, (at + 0.5) / count) for at in range(count))
    return f"median {statistics.median(times):.0f} ms, 90% within {times[int(0.9 * count)]:.0f} ms"


def first_picture(lab: Lab, path: Path, then_step: bool) -> float:
    with lab.notebook("%load_ext gdebug", f"%gdebug {path}") as notebook:
        notebook.run(0)
        started = time.perf_counter()
        notebook.start(1)
        wait_until_there(notebook.page, BOTH_DRAWN)
        elapsed = time.perf_counter() - started
        if then_step:
            debugger = notebook.debugger()
            expect(debugger.get_by_text("changed nothing")).to_be_visible()
            step = debugger.get_by_role("button", name="Step", exact=True)
            click_times(step, 1)
            print(f"a click on step (goal 100 ms): {click_times(step, 60)}")
        return elapsed


def many_buffers(lab: Lab) -> None:
    source = (
        f"import sys; sys.path.append({str(Path.cwd())!r})\nimport gdebug, benchmarks.generated\n"
    )
    with lab.notebook(source + "gdebug.debug(benchmarks.generated.long_graph(20_000))") as notebook:
        notebook.run(0)
        notebook.debugger().get_by_role("tab", name="Memory").click()
        chart = notebook.page.get_by_role("img", name="Buffers over time")
        expect(chart).to_be_visible(timeout=300_000)
        notebook.debugger()
        print(f"a click on a chart of 20,000 buffers: {click_times(chart, 20)}")


def main() -> None:
    path = exported("bert")
    with jupyter_lab() as lab:
        pairs = [
            (first_picture(lab, path, at == 0), netron_seconds(lab, path)) for at in range(ROUNDS)
        ]
        print("both graphs in each round:", *(f"{ours / theirs:.2f}×" for ours, theirs in pairs))
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        show("both graphs drawn, against Netron's one", ours, theirs, 0.5)
        many_buffers(lab)


if __name__ == "__main__":
    main()
