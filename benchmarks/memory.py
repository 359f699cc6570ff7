"""Predicted against measured memory, and the arena against the floor.

    python -m benchmarks.memory [FOLDER]

FOLDER holds buffer sets in MiniMalloc's CSV form, each named `<name>.<capacity>.csv`.
"""

import csv
import statistics
import sys
import time
from pathlib import Path

import gdebug
from benchmarks.measure import show
from benchmarks.models import REPOSITORIES, example_inputs, exported, pretrained
from gdebug.memory.buffers import arena_size
from gdebug.memory.validation import find_overlap


def real_models() -> None:
    for name in REPOSITORIES:
        with gdebug.debug(exported(name), example_inputs(name)) as session:
            session.passes.enable("onnxscript")
            memory = session.memory()
            measured = memory.measured()
            assert measured is not None
            peak = memory.peak_bytes / 1e6
            show(
                f"{name}: predicted against measured peak",
                peak,
                measured.peak_bytes / 1e6,
                1.05,
                "MB",
            )
            show(f"{name}: arena against floor", memory.arena_bytes / 1e6, peak, 1.02, "MB")


def aten_graphs() -> None:
    for name in REPOSITORIES:
        with gdebug.debug(pretrained(name), example_inputs(name), target="torch") as session:
            memory = session.memory()
            measured = memory.measured()
            assert measured is not None
            sizes = memory.peak_bytes / 1e6, measured.peak_bytes / 1e6
            show(f"{name} in ATen: predicted against measured peak", *sizes, 1.05, "MB")


def hard_sets(folder: Path) -> None:
    ratios, times = [], []
    for path in sorted(folder.glob("*.csv")):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        buffers = [
            gdebug.Buffer(r["id"], int(r["lower"]), int(r["upper"]), int(r["size"])) for r in rows
        ]
        started = time.perf_counter()
        offsets = gdebug.pack(buffers)
        times.append(time.perf_counter() - started)
        assert find_overlap(buffers, offsets) is None
        ratios.append(arena_size(buffers, offsets) / int(path.stem.rpartition(".")[2]))
        print(f"{path.name}: {ratios[-1]:.3f}× capacity in {times[-1]:.1f} s", flush=True)
    print(f"mean: {statistics.mean(ratios):.3f}× (goal 1.15×) in {statistics.mean(times):.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        hard_sets(Path(sys.argv[1]))
    else:
        real_models()
        aten_graphs()
