"""Timing and reporting for the benchmarks. Each figure has a baseline from the same run."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def show(what: str, ours: float, baseline: float, goal: float | None, unit: str = "s") -> None:
    ratio = ours / baseline
    verdict = "" if goal is None else f" (goal {goal:g}×: {'met' if ratio <= goal else 'MISSED'})"
    print(f"{what}: {ours:.4g} {unit} / {baseline:.4g} {unit} = {ratio:.3g}×{verdict}", flush=True)


def plain_session(model: Path | bytes) -> Any:
    import onnxruntime as ort  # a benchmark may first choose the build

    ort.set_default_logger_severity(3)
    return ort.InferenceSession(model)


def run_program(command: Sequence[str | Path], folder: Path | None = None) -> tuple[float, float]:
    """Seconds, and the peak resident megabytes of the program and its children together."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as program:
        while program.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [program, *program.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
    if program.returncode:
        raise RuntimeError(f"{command} exited with {program.returncode}")
    return time.perf_counter() - started, peak / 1e6
