"""The entry point of ONNX Runtime's worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gdebug.backends.onnx.ort.worker.errors import readable
from gdebug.backends.onnx.ort.worker.importing import import_runtime
from gdebug.workers.serve import Service


def start(log: Path, *libraries: str) -> Service:
    import_runtime()
    from gdebug.backends.onnx.ort.worker import (
        measuring,
        optimizing,
        placing,
        racing,
        sessions,
        training,
    )
    from gdebug.backends.onnx.ort.worker.stepping import kernels

    sessions.LOG, sessions.LIBRARIES = log, libraries
    store = kernels.Kernels()

    def free(keys: Sequence[Any]) -> None:
        store.free(keys)
        for key in keys:
            sessions.KEPT.pop(key, None)

    functions = (
        *(sessions.about, placing.check_device, sessions.check_libraries),
        *(sessions.run_model, sessions.time_model, racing.race),
        *(placing.assignment, placing.run_part),
        *(optimizing.list_passes, optimizing.optimize, optimizing.optimize_in_place),
        *(optimizing.save, measuring.profile),
        *(training.differentiate, training.optimize_step, training.memory_clusters),
        *(training.run_step, training.time_step),
        *(store.load, store.load_array, store.put, store.fetch, store.move, free),
        *(store.run, store.pack, store.keep_on_card, store.run_batch),
        *(store.summary, store.nonfinite, store.window, store.deviation),
    )
    return Service({function.__name__: function for function in functions}, readable, store.hurry)
