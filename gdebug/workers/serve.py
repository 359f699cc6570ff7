"""A worker's main loop: one request in, one reply out."""

import errno
import os
import pickle
import pkgutil
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gdebug.errors import GdebugError, RunError, SetupError, StorageError


@dataclass(frozen=True)
class Service:
    """What a worker's entry point returns."""

    methods: Mapping[str, Callable[..., Any]]
    describe: Callable[[BaseException], str] = str
    """An error of the framework as a message."""


def serve(title: str, entry: str, log: str, *arguments: str) -> None:
    # Interrupting the kernel signals this process too. That ends work, but spares an idle worker.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are routine here
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    service, broken = Service({}), None
    try:
        service = pkgutil.resolve_name(entry)(Path(log), *arguments)
    except Exception as error:
        broken = SetupError(f"{title} does not import: {error}. `gdebug doctor` tells more.")
    while True:
        try:
            calls = pickle.load(requests)
        except EOFError:
            return
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        reply = broken or _answer(service, calls)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        pickle.dump(reply, replies, protocol=5)
        replies.flush()
        del reply, calls


def _answer(service: Service, calls: list[tuple[str, Any]]) -> Any:
    """The last call's result, or the first error."""
    failure = None
    for method, arguments in calls:
        try:
            result = service.methods[method](*arguments)
        except Exception as error:
            failure = failure or _translated(error, service)
    return failure or (result,)


def _translated(error: Exception, service: Service) -> GdebugError:
    if isinstance(error, GdebugError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StorageError(
            f"Cannot write to {Path.cwd()}: {error.strerror}. TMPDIR chooses another place."
        )
    return RunError(service.describe(error))
