"""Whether the page always opens: one cell run again and again, in a browser that is slowed down.

python -m benchmarks.opening [COUNT]
"""

import statistics
import sys
import time

from playwright.sync_api import expect

from scripts.lab import Notebook, jupyter_lab

_SLOWDOWN = 4
_IN_ONE_KERNEL = 10
_CELLS = (
    "import gdebug, psutil\nfrom gdebug.examples import small_cnn",
    "gdebug.debug(small_cnn())",
    "len(psutil.Process().children(recursive=True))",
)


def opening(notebook: Notebook) -> float:
    """The seconds until both graphs are drawn and a switch is answered. A hang raises."""
    started = time.perf_counter()
    notebook.run(1)
    debugger = notebook.debugger()
    right = debugger.get_by_role("region", name="Optimized graph")
    expect(right.locator("[data-node]").first).to_be_attached()
    count = right.get_attribute("data-node-count") or ""
    debugger.get_by_role("checkbox", name="onnxruntime", exact=True).dispatch_event("click")
    expect(right).not_to_have_attribute("data-node-count", count)
    return time.perf_counter() - started


def main() -> None:
    wanted, times = int(sys.argv[1]) if sys.argv[1:] else 50, list[float]()
    with jupyter_lab() as lab:
        while len(times) < wanted:
            with lab.notebook(*_CELLS) as notebook:
                notebook.run(0)
                browser = notebook.page.context.new_cdp_session(notebook.page)
                browser.send("Emulation.setCPUThrottlingRate", {"rate": _SLOWDOWN})
                times += [
                    opening(notebook) for _ in range(min(_IN_ONE_KERNEL, wanted - len(times)))
                ]
                processes = notebook.run(2).inner_text().split()[-1]
                print(
                    f"{len(times)} openings drew and answered a switch: median "
                    f"{statistics.median(times):.1f} s, slowest {max(times):.1f} s. "
                    f"The kernel has {processes} processes (goal 8).",
                    flush=True,
                )


if __name__ == "__main__":
    main()
