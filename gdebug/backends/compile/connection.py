"""The worker that compiles. Starting one takes seconds, so the open sessions share it."""

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import platformdirs

from gdebug.workers.process import Worker, WorkerSpec
from gdebug.workers.workspace import Workspace

_SETTINGS = ("PATH", "CXX", "TORCH", "OMP_", "MKL_", "ATEN_", "CUDA", "TRITON", "XDG_CACHE", "CI")
"""The variables that a worker reads once. With other values, a session gets another worker."""
_shared: WeakValueDictionary[Any, "Connection"] = WeakValueDictionary()
_lock = threading.RLock()  # a finalizer can run while it is held


def cache_folder(workspace: Workspace) -> Path:
    """For built kernels. It is never the folder that the user's own `torch.compile` reads."""
    folder = Path(platformdirs.user_cache_dir("gdebug"), "inductor")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    return workspace.new_path("")


def _keys_in(method: str, result: Any) -> list[int]:
    if method == "run_batch":
        return [each[0] for each in result[2].values()]
    described = result if method == "run_node" else [result] * (method in ("put", "reshape"))
    return [each[0] for each in described]


class Connection:
    def __init__(self) -> None:
        self._workspace, self._users = Workspace(), 0
        spec = WorkerSpec(
            "The process that compiles",
            "gdebug.backends.compile.worker.start:start",
            (str(cache_folder(self._workspace)),),
            keys_in=_keys_in,
            has_huge_pages=True,
        )
        self.worker = Worker(self._workspace, spec)

    @staticmethod
    def join() -> "Connection":
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        key = os.getpid(), tuple(it for it in variables if it[0] != "TORCHINDUCTOR_CACHE_DIR")
        with _lock:
            if (found := _shared.get(key)) is None or not found._users:
                found = _shared[key] = Connection()
            found._users += 1
        found.worker.start()
        return found

    def leave(self, model: Path) -> None:
        """What the worker holds of that model goes with its next call."""
        with _lock:
            self._users -= 1
            self.worker.released.append((self.worker.generation, str(model)))
            if not self._users:
                self._workspace.close()
