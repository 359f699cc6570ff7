"""The tensors of stepped runs, and running nodes on them."""

import contextlib
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnxruntime as ort

from gdebug.backends.onnx.ort.worker import values
from gdebug.backends.onnx.ort.worker.settings import COUNTS, BatchedNode, Described, NodeModel
from gdebug.backends.onnx.ort.worker.stepping.figures import DeviceFigures
from gdebug.backends.onnx.ort.worker.stepping.node_sessions import NodeSessions
from gdebug.backends.onnx.ort.worker.values import SessionValue
from gdebug.tensors.arrays import Array
from gdebug.tensors.deviation import Deviation, Tolerance, deviation
from gdebug.tensors.summary import Nonfinite, Summary, count_nonfinite, summarize
from gdebug.tensors.window import Window, cut_window


@lru_cache(maxsize=8)
def _mapped(file: str, _size: int) -> Array:
    return np.memmap(file, np.uint8, "c").view(np.ndarray)


def _from_file(file: str, offset: int, dtype: str, shape: tuple[int, ...]) -> Any:
    raw = _mapped(file, os.path.getsize(file))[offset:][: values.size_in_bytes(dtype, shape)]
    return values.from_raw(raw, dtype, shape, as_ort=False)


class _Store(dict[int, SessionValue]):
    """key → value. A weight is loaded on first use, so that its faults show only there."""

    def __init__(self) -> None:
        self.unloaded: dict[int, Callable[[], Any]] = {}

    def __missing__(self, key: int) -> SessionValue:
        self[key] = SessionValue(self.unloaded[key]())
        del self.unloaded[key]
        return self[key]


class Kernels:
    def __init__(self) -> None:
        self._held = _Store()
        self._keys = itertools.count(1)
        self._sessions = NodeSessions()
        self._running = ort.RunOptions()
        self._figures = DeviceFigures(self._run_on)

    def hurry(self) -> None:
        """End the Loop or the batch that is running."""
        self._running.terminate = True

    def _hold(self, stored: SessionValue) -> Described:
        key = next(self._keys)
        self._held[key] = stored
        is_count = stored.dtype in COUNTS and stored.device == "cpu" and stored.value.size == 1
        item = stored.value.item() if is_count else None
        return key, stored.dtype, stored.shape, stored.device, stored.nbytes, item

    def put(self, data: Any) -> Described:
        if isinstance(data, np.ndarray):
            data = np.asarray(data, order="C")
        return self._hold(SessionValue(values.to_feed(data)))

    def load(self, file: str, offset: int, dtype: str, shape: tuple[int, ...], key: int) -> None:
        self._held.unloaded[key] = partial(_from_file, file, offset, dtype, shape)

    def load_array(self, data: Array, key: int) -> None:
        self._held.unloaded[key] = partial(values.to_feed, data)

    def keep_on_card(self, key: int, _unused_key: int) -> None:
        with contextlib.suppress(Exception):  # a weight's faults show where it is used
            if isinstance((weight := self._held[key]).value, np.ndarray):
                weight.copies = weight.copies or {}

    def fetch(self, key: int) -> Any:
        data = self._held[key].fetch()
        is_locked = isinstance(data, np.ndarray) and not data.flags.writeable
        return data.copy() if is_locked else data  # it would reach the user as read-only

    def free(self, keys: Sequence[Any] = ()) -> None:
        for key in keys:
            self._held.pop(key, None)
            self._held.unloaded.pop(key, None)
            self._sessions.free(key)

    def move(self, key: int) -> Described:
        """A copy on the host."""
        return self.put(self.fetch(key))

    def run(
        self, name: str, model: NodeModel | None, keys: Sequence[int]
    ) -> list[Described] | None:
        """Run the session called `name`. None asks for its model."""
        session = self._sessions.get(name)
        if session is None:
            if model is None:
                return None
            session = self._sessions.add(name, model)
        self._running.terminate = False
        return list(map(self._hold, session.run([self._held[key] for key in keys], self._running)))

    def pack(self, models: Mapping[str, NodeModel]) -> None:
        """Build these sessions on all cores. One that fails is reported when its node runs."""
        self._running.terminate = False
        self._sessions.add_all(models, lambda: self._running.terminate)

    def run_batch(
        self,
        nodes: Sequence[BatchedNode],
        feeds: Mapping[str, int],
        drops: Sequence[Sequence[str]],
        limits: tuple[float, float, bool],
    ) -> tuple[int, bool, dict[str, Described]]:
        """How many of the nodes ran, whether the next must run alone, and the results left."""
        seconds, room, only_finite = limits
        deadline, held, options = time.perf_counter() + seconds, self._held, self._running
        made: dict[str, SessionValue] = {}
        count, is_stuck, options.terminate = 0, True, False
        for sessions, reads, writes in nodes:
            if sessions is not None:
                try:
                    fed = [made.get(name) or held[feeds[name]] for name in reads]
                    kinds = tuple([feed.kind for feed in fed])
                    name = sessions if isinstance(sessions, str) else sessions.get(kinds)
                    if name is None or (session := self._sessions.get(name)) is None:
                        break
                    results = session.run(fed, options)
                except Exception:  # it fails again when it runs alone, and is reported then
                    break
                made.update(zip(writes, results, strict=True))
                if not drops:
                    room -= sum([result.nbytes for result in results])
            else:  # a Constant, whose value is among the feeds
                results = [held[feeds[writes[0]]]] if only_finite else []
            if only_finite and any(any(self._nonfinite(result)) for result in results):
                for name in writes:
                    made.pop(name, None)
                break
            for name in drops[count - 1] if drops and count else ():
                made.pop(name, None)
            count += 1
            if room < 0 or options.terminate or time.perf_counter() > deadline:
                is_stuck = False
                break
        left = {name: self._hold(stored) for name, stored in made.items()}
        return count, is_stuck and count < len(nodes), left

    def _run_on(self, device: str, model: bytes, feeds: Sequence[SessionValue]) -> SessionValue:
        name = device + hashlib.sha1(model, usedforsecurity=False).hexdigest()
        session = self._sessions.get(name) or self._sessions.add(
            name, NodeModel(model, self._sessions.settings[device], is_strict=True)
        )
        return session.run(feeds, ort.RunOptions())[0]

    def summary(self, key: int) -> Summary:
        value = self._held[key]
        return self._figures.summary(value) or summarize(value.fetch(), value.device)

    def nonfinite(self, key: int) -> Nonfinite:
        return self._nonfinite(self._held[key])

    def _nonfinite(self, value: SessionValue) -> Nonfinite:
        if value.dtype.startswith(("int", "uint", "bool")):
            return Nonfinite()
        return self._figures.nonfinite(value) or count_nonfinite(value.fetch())

    def window(self, key: int, request: Mapping[str, Any]) -> Window:
        value = self._held[key]
        return self._figures.window(value, request) or cut_window(value.fetch(), **request)

    def deviation(self, expected: int, actual: int, tolerance: Tolerance) -> Deviation:
        return deviation(self.fetch(expected), self.fetch(actual), tolerance)
