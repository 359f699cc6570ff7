"""The tensors of stepped runs, and the one-node sessions that work on them."""

import itertools
import os
import secrets
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from gdebug.backends.onnx.ort.worker import values
from gdebug.backends.onnx.ort.worker.sessions import build, options_for
from gdebug.backends.onnx.ort.worker.settings import SessionSettings
from gdebug.tensors.arrays import Array, dtype_name
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.tensors.summary import Nonfinite, Summary, count_nonfinite, summarize
from gdebug.tensors.window import Window, cut_window

Described = tuple[int, str, tuple[int, ...] | None, str, int]
"""key, dtype, shape, device, bytes"""
_MOST_SESSIONS = 256


@dataclass
class _Kernel:
    session: Any
    inputs: list[str]
    outputs: list[str]
    plain: bool


@dataclass
class _Held:
    value: Any
    device: str = "cpu"
    binding: Any = None
    """A device value comes back to the host through the binding that made it."""
    index: int = 0


@lru_cache(maxsize=8)
def _mapped(file: str, _size: int) -> Array:
    return np.memmap(file, np.uint8, "c").view(np.ndarray)


class Kernels:
    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._keys = itertools.count(1)
        self._kernels: OrderedDict[str, _Kernel] = OrderedDict()
        self._shared_threads: bool | None = None
        self._running = ort.RunOptions()

    def hurry(self) -> None:
        """End the Loop that is running."""
        self._running.terminate = True

    def _hold(self, held: _Held, key: int = 0) -> Described:
        key, value = key or next(self._keys), held.value
        self._held[key] = held
        if isinstance(value, ort.OrtValue):
            dtype, shape = values.dtype_of(value), tuple(value.shape())
            return key, dtype, shape, held.device, values.size_in_bytes(dtype, shape)
        if isinstance(value, np.ndarray):
            return key, "string", value.shape, "cpu", value.nbytes
        if isinstance(value, list):
            first = value[0] if value else None
            dtype = (
                f"sequence<{dtype_name(first)}>" if isinstance(first, np.ndarray) else "sequence"
            )
            return key, dtype, None, "cpu", sum(getattr(item, "nbytes", 0) for item in value)
        return key, "optional" if value is None else "map", None, "cpu", 0

    def put(self, data: Any, key: int = 0) -> Described:
        return self._hold(_Held(values.to_feed(data, as_ort=True)), key)

    def load(self, file: str, offset: int, dtype: str, shape: tuple[int, ...], key: int) -> None:
        raw = _mapped(file, os.path.getsize(file))[offset:][: values.size_in_bytes(dtype, shape)]
        self._held[key] = _Held(values.from_raw(raw, dtype, shape))

    def fetch(self, key: int) -> Any:
        held = self._held[key]
        if held.device == "cpu":
            return values.to_python(held.value)
        if held.device.startswith("cuda") and values.is_foreign(held.value):
            return values.to_python(values.foreign_to_host(held.value))
        return held.binding.copy_outputs_to_cpu()[held.index]

    def free(self, keys: Sequence[int] = ()) -> None:
        for key in keys:
            self._held.pop(key, None)

    def move(self, key: int) -> Described:
        """A copy on the host."""
        return self.put(self.fetch(key))

    def run(
        self, name: str, model: bytes | None, device: str, strict: bool, keys: Sequence[int]
    ) -> list[Described] | None:
        """Run the kernel called `name`. None asks for its model; `strict` forbids the CPU."""
        if name not in self._kernels:
            if model is None:
                return None
            self._kernels[name] = self._build(model, device, strict)
            if len(self._kernels) > _MOST_SESSIONS:
                self._kernels.popitem(last=False)
        self._kernels.move_to_end(name)
        kernel, self._running.terminate = self._kernels[name], False
        if kernel.plain and device != "cpu":
            return self._run_on_device(kernel, device, keys)
        if kernel.plain:
            feeds = dict(zip(kernel.inputs, map(self._on_host, keys), strict=True))
            results = kernel.session.run_with_ort_values(kernel.outputs, feeds, self._running)
            return [self._hold(_Held(result)) for result in results]
        data = (values.to_feed(self.fetch(key)) for key in keys)
        feeds = dict(zip(kernel.inputs, data, strict=True))
        return list(map(self.put, kernel.session.run(kernel.outputs, feeds, self._running)))

    def _on_host(self, key: int) -> Any:
        held = self._held[key]
        return held.value if held.device == "cpu" else values.to_feed(self.fetch(key), as_ort=True)

    def _run_on_device(self, kernel: _Kernel, device: str, keys: Sequence[int]) -> list[Described]:
        kind, _, index = device.partition(":")
        binding = kernel.session.io_binding()
        for name, key in zip(kernel.inputs, keys, strict=True):
            binding.bind_ortvalue_input(name, self._held[key].value)
        for name in kernel.outputs:
            binding.bind_output(name, kind, int(index or 0))
        binding.synchronize_inputs()
        kernel.session.run_with_iobinding(binding, self._running)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()
        return [
            self._hold(_Held(value, "cpu" if value.device_name() == "cpu" else device, binding, at))
            for at, value in enumerate(binding.get_outputs())
        ]

    def _build(self, model: bytes, device: str, strict: bool) -> _Kernel:
        if self._shared_threads is None:
            self._shared_threads = hasattr(ort, "set_global_thread_pool_sizes")
            if self._shared_threads:
                ort.set_global_thread_pool_sizes(0, 1)
        ort.set_seed(secrets.randbits(31))  # else every random node would draw the same numbers
        settings = SessionSettings(device)
        options, providers = options_for(settings)
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if self._shared_threads:
            options.use_per_session_threads = False
        else:  # many spinning pools slow each other severalfold
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if strict and device != "cpu":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            providers = providers and providers[:1]
        file = Path("kernel.onnx")  # from a file, so that external tensors are found
        file.write_bytes(model)
        session = build(str(file.resolve()), settings, options, providers)
        inputs, outputs = session.get_inputs(), session.get_outputs()
        plain = all(values.is_plain_tensor(end.type) for end in (*inputs, *outputs))
        return _Kernel(session, [end.name for end in inputs], [end.name for end in outputs], plain)

    def summary(self, key: int) -> Summary:
        return summarize(self.fetch(key), self._held[key].device)

    def nonfinite(self, key: int) -> Nonfinite:
        return count_nonfinite(self.fetch(key))

    def window(self, key: int, request: Mapping[str, Any]) -> Window:
        return cut_window(self.fetch(key), **request)

    def deviation(self, expected: int, actual: int, tolerance: Tolerance) -> Deviation:
        return deviation(self.fetch(expected), self.fetch(actual), tolerance)
