"""The worker's entry point. It settles the environment before PyTorch's compiler reads it."""

import gc
import os
import warnings
from pathlib import Path

from gdebug.workers.serve import Service

_WRITES_FOR_THE_USER = ("TRITON_CACHE_DIR", "TORCH_COMPILE_DEBUG", "TORCH_TRACE", "TORCH_LOGS_OUT")


def start(_log: Path, cache: str) -> Service:
    warnings.simplefilter("ignore")
    for name in _WRITES_FOR_THE_USER:
        os.environ.pop(name, None)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    gc.set_threshold(100_000, 20, 100)  # by default, collecting takes an eighth of a compile

    from gdebug.backends.compile.worker.service import service

    gc.freeze()
    return service(Path(cache))
