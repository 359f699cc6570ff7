"""How memory grows with a model's weights, and whether anything leaks.

    python -m benchmarks.scale [weights] [leaks]

Each figure is taken in a new process.
"""

import gc
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import gdebug
from benchmarks.generated import heavy, transformer
from benchmarks.measure import plain_session, show
from gdebug.graph.outline import outline
from gdebug.ui.documents.graph import graph_document


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def megabytes(processes: list[psutil.Process]) -> float:
    """Resident, with the pages of mapped files."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


@contextmanager
def peak_added(every: float = 0.02) -> Iterator[list[float]]:
    """The most megabytes that this process and its children hold beyond what they held before."""
    before, peak, done = megabytes(family()), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(every):
            peak[0] = max(peak[0], megabytes(family()) - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield peak
    time.sleep(0.05)
    done.set()
    watcher.join()


def warm_up() -> None:
    """Imports are not counted."""
    with gdebug.debug(transformer(20, True)) as session:
        session.memory()
        assert session.widget


def _plain(path: Path, x: Any) -> tuple[float, Any]:
    with peak_added() as peak:
        session = plain_session(path)
        (result,) = session.run(None, {"x0": x})
    return peak[0], result


def _drawing(path: Path) -> float:
    warm_up()
    with peak_added() as peak, gdebug.debug(path) as session:
        graph_document("exported", session.exported, outline(session.exported))
        time.sleep(1)  # its worker has started by then
    return peak[0]


def _stepping(path: Path, x: Any) -> tuple[float, Any]:
    with peak_added() as peak, gdebug.debug(path, x) as session:
        session.diff()
        (result,) = session.run().resume().outputs.values()
    return peak[0], result


def weights(folder: Path) -> None:
    for form in ("MatMul", "Transpose"):
        path, x = heavy(folder, transposes=form == "Transpose"), np.ones((8, 4096), np.float32)
        show(f"3 GB, {form}: drawing, against its bound", alone(_drawing, path), 300, 1, "MB")
        (ours, found), (plain, expected) = alone(_stepping, path, x), alone(_plain, path, x)
        np.testing.assert_allclose(found, expected, 1e-3, 1e-5)
        show(
            f"3 GB, {form}: optimizing and stepping, against a plain session",
            ours,
            plain,
            1.3,
            "MB",
        )


def _held(folder: Path) -> dict[str, float]:
    gc.collect()
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        "MB": round(megabytes(family())),
        "processes": len(family()),
        "threads": threading.active_count(),
        "handles": sum(process.num_fds() for process in family()),
        "files": len(files),
        "MB on disk": round(sum(file.stat().st_size for file in files) / 1e6, 1),
    }


def _switching(folder: Path) -> None:
    tempfile.tempdir = str(folder)
    with gdebug.debug(transformer(1_000, True)) as session:
        session.passes.enable("onnxscript")
        session.run().step()
        names = [p.name for p in session.passes if p.fired]
        names += [p.name for p in session.passes if p.name.endswith("Fusion")]
        for count in range(1, 201):
            name = names[(count & -count).bit_length() - 1]  # a Gray code: no setting comes twice
            (session.passes.disable if session.passes[name].enabled else session.passes.enable)(
                name
            )
            session.run().step(10)
            if count % 50 == 0:
                print(f"after {count} pass switches: {_held(folder)}", flush=True)


def _reopening(folder: Path) -> None:
    tempfile.tempdir = str(folder)
    for count in range(1, 51):
        with gdebug.debug(transformer(1_000, True)) as session:
            assert session.widget and session.run().resume().done
        del session
        if count in (10, 30, 50):
            time.sleep(0.5)
            print(f"after {count} sessions: {_held(folder)}", flush=True)


def leaks(folder: Path) -> None:
    alone(_switching, folder)
    alone(_reopening, folder)


def main() -> None:
    parts = {part.__name__: part for part in (weights, leaks)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
