"""What ten times the size costs, for every public operation on deep, wide and looping graphs.

    python -m benchmarks.growth [SIZE] [KIND ...]

SIZE (2,000) counts nodes, or the nodes that a loop runs; modules and stages get a tenth as many.
Time is the processor's, of the kernel's process and its workers together. Memory is the most that
they hold during the operation, beyond what they hold for 20 nodes. Each size has a new process.

A full collection of Python's heap takes longer than many operations, and falls on whichever one
crosses its threshold. So these are taken out of each, and summed in a line of their own. The lines
that begin with "plain" are ONNX Runtime and PyTorch on the same model, without gdebug.
"""

import gc
import random
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
import psutil

import gdebug
from benchmarks.generated import looping, tangle, transformer, wide, with_fault
from benchmarks.operations import on_onnx, on_stages, on_torch
from benchmarks.plain_tools import PLAIN, Operations
from benchmarks.scale import alone

GOAL = 13
_LEAST_SECONDS, _LEAST_MEGABYTES = 0.02, 5  # less is noise
_COLLECTIONS = "the full collections of all these"


class Cost(NamedTuple):
    seconds: float
    in_workers: float
    """Of those seconds, which are mostly ONNX Runtime's."""
    megabytes: float


def _of_file(build: Callable[[int], onnx.ModelProto], size: int, folder: Path) -> Operations:
    onnx.save(with_fault(build(size)), folder / "model.onnx")
    return on_onnx(folder / "model.onnx")


def _of_stages(size: int, folder: Path) -> Operations:
    onnx.save(transformer(max(size // 10, 20), scopes=True), folder / "model.onnx")
    return on_stages(folder / "model.onnx")


def _of_module(is_wide: bool, size: int, folder: Path) -> Operations:
    from benchmarks.training_models import blocks

    return on_torch(*blocks(max(size // 10, 20), is_wide), folder)


def _of_buffers(size: int, _folder: Path) -> Operations:
    chance = random.Random(0)
    for name, life, sizes in (("deep", 20, 1), ("wide", size / 4, 1), ("of six sizes", 20, 6)):
        ends = (at + 2 + int(chance.expovariate(1 / life)) for at in range(size))
        buffers = [
            gdebug.Buffer(str(at), at, end, 64 << chance.randrange(sizes))
            for at, end in enumerate(ends)
        ]
        yield name, partial(_pack, buffers, 20 if sizes == 1 else 1)


def _pack(buffers: list[gdebug.Buffer], times: int) -> None:
    for _ in range(times):
        gdebug.pack(buffers)


KINDS: dict[str, Callable[[int, Path], Operations]] = {
    "deep": partial(_of_file, partial(transformer, scopes=True)),
    "tangle": partial(_of_file, tangle),
    "wide": partial(_of_file, wide),
    "looping": partial(_of_file, looping),
    "stages": _of_stages,
    "deep-module": partial(_of_module, False),
    "wide-module": partial(_of_module, True),
    "pack": _of_buffers,
}


def _worker_seconds() -> float:
    total = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])  # those that have ended
    for child in psutil.Process().children():
        with suppress(OSError):
            total += time.clock_gettime(~child.pid << 3 | 2)  # Linux's CPU clock of a process
    return float(total)


class _Collections:
    """The time that full collections have taken."""

    def __init__(self) -> None:
        self.seconds = self._started = 0.0

    def __call__(self, phase: str, details: Mapping[str, int]) -> None:
        if phase == "start":
            self._started = time.thread_time()
        elif details["generation"] == 2:
            self.seconds += time.thread_time() - self._started


def _take_peak(process: psutil.Process) -> float:
    """Its most resident megabytes since the last call, as Linux counts them."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return int(status.split("VmHWM:")[1].split()[0]) / 1000
    return 0


def _measured(kind: str, size: int) -> Iterator[tuple[str, Cost, float]]:
    """Each operation, its cost without the workers' megabytes, and those."""
    own, collections, collecting = psutil.Process(), _Collections(), 0.0
    gc.collect()
    gc.callbacks.append(collections)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        _take_peak(own)
        before = _take_peak(own)
        for name, operation in KINDS[kind](size, Path(folder)):
            workers, started = _worker_seconds(), time.process_time()
            collections.seconds = 0
            operation()
            seconds = time.process_time() - started - collections.seconds
            workers = _worker_seconds() - workers
            collecting += 0 if name.startswith(PLAIN) else collections.seconds
            cost = Cost(seconds + workers, workers, _take_peak(own) - before)
            yield name, cost, sum(map(_take_peak, own.children()))
    gc.callbacks.remove(collections)
    yield _COLLECTIONS, Cost(collecting, 0, 0), 0


def _costs(kind: str, size: int, smaller: Mapping[str, Cost]) -> dict[str, Cost]:
    """Each is shown against the smaller size's, if that is known."""
    at_rest = {name: workers for name, _, workers in _measured(kind, 20)}  # and it does the imports
    costs = {}
    for name, cost, workers in _measured(kind, size):
        costs[name] = cost._replace(megabytes=cost.megabytes + max(workers - at_rest[name], 0))
        if smaller:
            print(f"{kind}: {name}: {_growth(name, smaller[name], costs[name])}", flush=True)
    return costs


def _growth(name: str, small: Cost, large: Cost) -> str:
    slower = large.seconds / max(small.seconds, _LEAST_SECONDS)
    if name.startswith(PLAIN):
        return f"{large.seconds:.2f} s, {slower:.1f}×"
    larger = large.megabytes / max(small.megabytes, _LEAST_MEGABYTES)
    own = (large.seconds - large.in_workers) / max(small.seconds - small.in_workers, _LEAST_SECONDS)
    verdict = "met" if max(slower, larger) <= GOAL else "MISSED"
    return (
        f"{large.seconds:.2f} s, {slower:.1f}× ({own:.1f}× without the workers); "
        f"{large.megabytes:z.0f} MB, {larger:.1f}× (goal {GOAL}×: {verdict})"
    )


def main() -> None:
    size = int(sys.argv[1]) if sys.argv[1:] else 2_000
    for kind in sys.argv[2:] or KINDS:
        alone(_costs, kind, 10 * size, alone(_costs, kind, size, {}))


if __name__ == "__main__":
    main()
