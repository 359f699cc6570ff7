"""What ten times the size costs, for every public operation on deep, wide and looping graphs.

    python -m benchmarks.growth [SIZE] [KIND ...]

SIZE (2,000) counts nodes, or the nodes that a loop runs. Time is the processor's, of the kernel's
process and its workers together. Memory is the most that they hold beyond what they held before
the session. Each size is measured in a new process.
"""

import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import psutil

import gdebug
from benchmarks.generated import looping, transformer, wide
from benchmarks.scale import alone, family, peak_added

GOAL = 13
_LEAST_SECONDS, _LEAST_MEGABYTES = 0.02, 5  # the clock ticks at 0.01 s; less than this is noise
KINDS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "deep": lambda size: transformer(size, scopes=True),
    "wide": wide,
    "looping": looping,
}


def _operations(path: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    sessions: list[gdebug.Session] = []
    yield "debug", lambda: sessions.append(gdebug.debug(path))
    (s,) = sessions
    folder = path.parent

    def step_through() -> None:
        run = s.run("exported")
        while not run.done:
            run.step_into()
        run.back(10)

    def switch() -> object:
        s.passes.disable("ConstantFolding")
        return s.diff()

    def plan() -> object:
        memory = s.memory()
        return memory.clusters, memory.arena_bytes

    with s:
        yield "print a graph", lambda: (str(s.exported), s.exported.to_dict())
        yield "diff", s.diff
        yield "fired passes", lambda: [p.fired for p in s.passes]
        yield "print the diff", lambda: str(s.diff())
        yield "widget", lambda: s.widget.left
        yield "resume", lambda: s.run().break_on(nonfinite=True).resume().outputs
        yield "step_into, back", step_through
        yield "compare", lambda: str(s.compare())
        yield "blame", lambda: s.blame(progress=lambda _: None)
        yield "check", lambda: s.check(progress=lambda _: None)
        yield "memory", plan
        yield "measured memory", lambda: str(s.memory())
        yield "profile", lambda: str(s.profile())
        yield "to_dot", s.to_dot
        yield "save_model", lambda: s.save_model(folder / "optimized.onnx")
        yield "to_html", lambda: s.to_html(folder / "page.html")
        yield "save", lambda: s.save(folder / "session.gdebug")
        yield "load", lambda: gdebug.load(folder / "session.gdebug").diff()
        yield "a pass switch", switch


def _seconds() -> float:
    total = 0.0
    for process in family():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with its children that have ended
    return total


def _costs(kind: str, size: int) -> dict[str, tuple[float, float]]:
    """operation → its seconds, and the most megabytes by its end"""
    costs = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(KINDS[kind](20), path)
        for _, operation in _operations(path):  # imports are not counted
            operation()
        onnx.save(KINDS[kind](size), path)
        with peak_added(0.1) as peak:
            for name, operation in _operations(path):
                started = _seconds()
                operation()
                costs[name] = _seconds() - started, peak[0]
    return costs


def _packing(kind: str, size: int) -> dict[str, tuple[float, float]]:
    chance = random.Random(0)
    length = {"deep": 20, "wide": size / 4}[kind]
    buffers = [
        gdebug.Buffer(str(at), at, at + 2 + int(chance.expovariate(1 / length)), 256)
        for at in range(size)
    ]
    with peak_added(0.1) as peak:
        started = _seconds()
        for _ in range(5):
            gdebug.pack(buffers)
        return {"pack": (_seconds() - started, peak[0])}


def main() -> None:
    size = int(sys.argv[1]) if sys.argv[1:] else 2_000
    for kind in sys.argv[2:] or KINDS:
        parts: list[Any] = [_costs] if kind == "looping" else [_costs, _packing]
        for part in parts:
            small, large = (alone(part, kind, times * size) for times in (1, 10))
            for name, (seconds, megabytes) in large.items():
                slower = seconds / max(small[name][0], _LEAST_SECONDS)
                larger = megabytes / max(small[name][1], _LEAST_MEGABYTES)
                verdict = "met" if max(slower, larger) <= GOAL else "MISSED"
                print(
                    f"{kind}: {name}: {seconds:.2f} s, {slower:.1f}×; "
                    f"{megabytes:.0f} MB, {larger:.1f}× (goal {GOAL}×: {verdict})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
