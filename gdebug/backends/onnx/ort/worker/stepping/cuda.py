"""One-node sessions on an NVIDIA card. Each has cuBLAS and cuDNN handles of its own, which no
option shares, and which took 145 MiB on an H200."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, Generic, TypeVar

import onnxruntime as ort

from gdebug.backends import cuda_driver
from gdebug.backends.onnx.ort.worker.providers import built_in
from gdebug.backends.onnx.ort.worker.settings import SessionSettings

Built = TypeVar("Built")
_MOST_BYTES = 512 << 20
_LEAST_EACH, _USUAL_EACH, _MOST_EACH = 8 << 20, 145 << 20, 256 << 20
"""Another process may allocate while a session is measured."""
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_SAME_AS_REQUESTED = 1


def for_one_node(settings: SessionSettings) -> SessionSettings:
    """One stream, which borrows the provider's handles and makes no second set."""
    own = dict(settings.provider_options) | {"use_ep_level_unified_stream": "1"}
    own.pop("enable_cuda_graph", None)  # a replay would use the buffers of the node before
    return replace(settings, provider_options=tuple(own.items()))


def share_arena(options: Any, device: str) -> None:
    """A session's own arena would keep the most that it ever held."""
    _register_arena(int(device.partition(":")[2] or 0))
    options.add_session_config_entry("session.use_env_allocators", "1")


@cache
def _register_arena(index: int) -> None:
    kinds = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, ort.OrtMemType.DEFAULT
    arena = ort.OrtArenaCfg({"arena_extend_strategy": _SAME_AS_REQUESTED})
    with contextlib.suppress(RuntimeError):  # each session then makes its own
        ort.create_and_register_allocator_v2(
            built_in()["cuda"], ort.OrtMemoryInfo("Cuda", *kinds), {"device_id": str(index)}, arena
        )


def detached_outputs(binding: Any) -> list[Any]:
    """A value that is taken from a binding keeps its session alive. One that has passed through
    another vector keeps only the allocator."""
    bound, free = binding.get_outputs_as_ortvaluevector(), ort.capi._pybind_state.OrtValueVector()
    for at in range(len(bound)):
        free.push_back(bound[at])
    return [ort.OrtValue(free[at]) for at in range(len(free))]


@contextlib.contextmanager
def _small_workspace(is_wanted: bool) -> Iterator[None]:
    if not is_wanted or _WORKSPACE in os.environ:
        yield
        return
    os.environ[_WORKSPACE] = ":16:8"
    try:
        yield
    finally:
        del os.environ[_WORKSPACE]


class CardSessions(Generic[Built]):
    """As many as fit in 512 MiB, by the driver's count. The least used goes first: a model goes
    round its kinds of node layer by layer, so the least recent is the very one to come next."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Built, int]] = {}
        self._uses: Counter[str] = Counter()

    def get(self, name: str) -> Built | None:
        if name not in self._kept:
            return None
        self._uses[name] += 1
        return self._kept[name][0]

    def add(self, name: str, build: Callable[[], Built], multiplies: bool) -> Built:
        """A workspace can change cuBLAS's choice of algorithm, so a product keeps the usual one."""
        before = cuda_driver.free_bytes()
        with _small_workspace(not multiplies):
            session = build()
        after = cuda_driver.free_bytes()
        cost = _USUAL_EACH if before is None or after is None else before - after
        cost = min(max(cost, _LEAST_EACH), _MOST_EACH)
        while cost + sum(size for _, size in self._kept.values()) > _MOST_BYTES:
            del self._kept[min(self._kept, key=self._uses.__getitem__)]
        self._kept[name] = session, cost
        self._uses[name] += 1
        return session
