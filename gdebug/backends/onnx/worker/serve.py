"""The worker's main loop: one request in, one reply out."""

import errno
import os
import pickle
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gdebug.errors import GdebugError, RunError, SetupError, StorageError


def _methods(log: Path, libraries: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    # The training build would import its Python half, which needs an old PyTorch.
    modules: dict[str, Any] = sys.modules
    modules["onnxruntime.training"] = None
    from gdebug.backends.onnx.worker import kernels, measuring, optimizing, sessions, training

    sessions.LOG, sessions.LIBRARIES = log, libraries
    store = kernels.Kernels()
    functions = (
        *(sessions.about, sessions.check_device, sessions.check_libraries),
        *(sessions.trial, sessions.placements),
        *(optimizing.list_passes, optimizing.optimize, optimizing.save, measuring.profile),
        *(training.differentiate, training.optimize_step, training.memory_clusters),
        *(training.run_step, training.time_step),
        *(store.load, store.put, store.fetch, store.run, store.move, store.free),
        *(store.summary, store.nonfinite, store.window, store.deviation),
    )
    return {function.__name__: function for function in functions}


def serve(log: str, *libraries: str) -> None:
    # Interrupting the kernel signals this process too. That ends work, but spares an idle worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    methods: dict[str, Callable[..., Any]] = {}
    broken = None
    try:
        methods = _methods(Path(log), libraries)
    except Exception as error:
        broken = SetupError(f"ONNX Runtime does not import: {error}. `gdebug doctor` tells more.")
    while True:
        try:
            calls = pickle.load(requests)
        except EOFError:
            return
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        reply = broken or _answer(methods, calls)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply, calls


def _answer(methods: dict[str, Callable[..., Any]], calls: list[tuple[str, Any]]) -> Any:
    """The last call's result, or the first error."""
    failure = None
    for method, arguments in calls:
        try:
            result = methods[method](*arguments)
        except GdebugError as error:
            failure = failure or error
        except OSError as error:
            failure = failure or storage_error(error)
        except Exception as error:
            failure = failure or RunError(readable(error))
    return failure or (result,)


def storage_error(error: OSError) -> GdebugError:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(readable(error))
    return StorageError(
        f"Cannot write to {Path.cwd()}: {error.strerror}. TMPDIR chooses another place."
    )


def readable(error: BaseException) -> str:
    """ONNX Runtime's message without its C++ file names and signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
    text = re.sub(r"Load model from \S+ failed:\s*", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ [^(\n]*\((?:[^()]|\([^()]*\))*\)( const)?", "", text)
    text = re.sub(r"\[with [^\]]*\]", "", text)
    return re.sub(r"\s+", " ", text).strip()[:1500] or type(error).__name__
