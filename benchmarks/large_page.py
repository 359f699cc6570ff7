"""The page on 20,000 nodes: its pictures against Netron's, and the time to answer.

python -m benchmarks.large_page [scoped] [unscoped] [tangle]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnxruntime as ort
from playwright.sync_api import Locator
from playwright.sync_api import TimeoutError as TookTooLong

from benchmarks.drawing import BOTH_DRAWN, NETRON_SECONDS, ROUNDS, netron_seconds, wait_until_there
from benchmarks.generated import LARGE
from benchmarks.measure import seconds, show
from scripts.lab import Lab, jupyter_lab

# Resolves with the milliseconds from an action until the frame after the page has settled.
_TIMED = """async (root, [action, argument]) => {
    await new Promise((rested) => setTimeout(rested, 200));  // as fast as a person acts
    const pane = root.querySelector(".gd-pane");
    const box = root.querySelector("[type=search]");
    const closed = [...pane.querySelectorAll("[data-scope][aria-expanded=false]")];
    const actions = {
        type() {
            box.focus();
            box.value = argument;
            box.dispatchEvent(new Event("input", { bubbles: true }));
        },
        find: () => box
            .dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true })),
        open: () => closed[argument % closed.length]
            .dispatchEvent(new MouseEvent("click", { bubbles: true })),
        pan() {
            pane.focus({ preventScroll: true });
            pane.querySelector(".gd-scene")
                .dispatchEvent(new WheelEvent("wheel", { deltaY: argument, bubbles: true }));
        },
    };
    const started = performance.now();
    actions[action]();
    do await new Promise(requestAnimationFrame); while (root.getAttribute("aria-busy") === "true");
    await new Promise((painted) => setTimeout(painted));
    return performance.now() - started;
}"""
_CLOSED = ".gd-pane:first-child [data-scope][aria-expanded=false]"
_QUERIES = ("m", "ma", "matmul", "v1", "v19", "v1999", "w77", "zzz", "/^v1.*9$/", "relu")


def answers(debugger: Locator) -> dict[str, list[float]]:
    def timed(action: str, argument: object = None) -> float:
        return float(debugger.evaluate(_TIMED, [action, argument]))

    found = {"typing a search": [timed("type", query) for query in _QUERIES * 2]}
    found["opening a scope"] = []
    for at in range(20):
        if at % 4 == 0 or not debugger.locator(_CLOSED).count():
            debugger.get_by_role("button", name="Close all scopes").click()
            timed("pan", 0)
        found["opening a scope"].append(timed("open", 7 * at))
    found["going to a match"] = []
    for at in range(10):
        timed("type", f"v{1_800 * at + 1_001}")
        found["going to a match"].append(timed("find"))
    found["panning"] = [timed("pan", -300) for _ in range(20)]
    return found


def pictures(lab: Lab, path: Path, then_act: bool) -> tuple[float, float]:
    with lab.notebook("%load_ext gdebug", f"%gdebug {path}") as notebook:
        notebook.run(0)
        started = time.perf_counter()
        notebook.start(1)
        wait_until_there(notebook.page, ".gd-pane [data-key]")
        exported = time.perf_counter() - started
        if not notebook.page.locator(BOTH_DRAWN).count():
            print(f"{path.stem}: the exported graph was drawn while the optimizer worked")
        wait_until_there(notebook.page, BOTH_DRAWN)
        elapsed = time.perf_counter() - started
        for what, times in answers(notebook.debugger()).items() if then_act else ():
            middle, most = statistics.median(times), sorted(times)[int(0.9 * len(times)) - 1]
            print(
                f"{path.stem}: {what} (goal 100 ms): median {middle:.0f} ms, "
                f"90% within {most:.0f} ms, slowest {max(times):.0f} ms",
                flush=True,
            )
        assert not notebook.problems, notebook.problems
        return exported, elapsed


def optimizer_seconds(path: Path) -> float:
    """ONNX Runtime's own passes, in a plain process that has the machine to itself."""
    level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    compiler = ort.ModelCompiler(ort.SessionOptions(), path, graph_optimization_level=level)
    return seconds(compiler.compile_to_bytes)


def one_round(lab: Lab, path: Path, then_act: bool) -> tuple[float, ...]:
    ours = pictures(lab, path, then_act)
    try:
        theirs = netron_seconds(lab, path)
    except TookTooLong:
        print(f"{path.stem}: Netron drew nothing in {NETRON_SECONDS} s")
        theirs = NETRON_SECONDS
    print(f"{path.stem}: both graphs in this round: {ours[1] / theirs:.2f}×")
    return *ours, optimizer_seconds(path), theirs


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, jupyter_lab() as lab:
        for kind in sys.argv[1:] or LARGE:
            path = Path(folder, f"{kind}.onnx")
            onnx.save(LARGE[kind](20_000), path)
            rounds = [one_round(lab, path, at == 0) for at in range(ROUNDS)]
            exported, both, alone, theirs = map(statistics.median, zip(*rounds, strict=True))
            show(f"{kind}: the exported graph, against Netron", exported, theirs, 0.2)
            show(f"{kind}: both graphs, against Netron's one", both, theirs, 0.3)
            show(f"{kind}: ONNX Runtime's optimizer alone", alone, theirs, None)


if __name__ == "__main__":
    main()
