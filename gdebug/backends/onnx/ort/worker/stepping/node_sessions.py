"""One-node sessions: building them, keeping a bounded number, and running them."""

import contextlib
import os
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from gdebug.backends.onnx.ort.worker import values
from gdebug.backends.onnx.ort.worker.sessions import build, options_for
from gdebug.backends.onnx.ort.worker.settings import NodeModel, SessionSettings
from gdebug.backends.onnx.ort.worker.stepping import cuda
from gdebug.backends.onnx.ort.worker.values import SessionValue
from gdebug.errors import GdebugError

_MOST_SESSIONS = 256
_MOST_VIEWS = 1024
_MOST_BUILDERS = 8


class NodeSession:
    def __init__(self, session: Any, model: NodeModel) -> None:
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self._session, self._device = session, model.settings.device
        self._inputs, self._outputs = ([end.name for end in ends] for ends in (inputs, outputs))
        # Every input is always fed. Python's check of that is quadratic in their number.
        session._validate_input = lambda _names: None
        is_plain = all(values.is_plain_tensor(end.type) for end in (*inputs, *outputs))
        is_foreign = is_plain and any(values.is_foreign_type(end.type) for end in outputs)
        self._view_shapes: dict[tuple[Any, ...], tuple[int, ...]] = {}
        self._run = NodeSession._on_arrays
        if is_plain and model.settings.device != "cpu":
            self._run = NodeSession._on_device
        elif is_foreign:
            self._run = NodeSession._on_ort_values
        elif is_plain and model.is_view:
            self._run = NodeSession._as_view

    def run(self, feeds: Sequence[SessionValue], options: Any) -> list[SessionValue]:
        return self._run(self, feeds, options)

    def _on_arrays(self, feeds: Sequence[SessionValue], options: Any) -> list[SessionValue]:
        fed = {name: feed.on_host() for name, feed in zip(self._inputs, feeds, strict=True)}
        return list(map(SessionValue, self._session.run(self._outputs, fed, options)))

    def _on_ort_values(self, feeds: Sequence[SessionValue], options: Any) -> list[SessionValue]:
        """Twenty times the overhead of `run`, which gives no type that numpy lacks."""
        data = (values.to_feed(feed.on_host(), as_ort=True) for feed in feeds)
        fed = dict(zip(self._inputs, data, strict=True))
        return list(
            map(SessionValue, self._session.run_with_ort_values(self._outputs, fed, options))
        )

    def _as_view(self, feeds: Sequence[SessionValue], options: Any) -> list[SessionValue]:
        """Alone in a session, the kernel has to copy. So it is asked only for each new shape."""
        data, *others = (feed.on_host() for feed in feeds)
        asked = data.shape, *[(other.shape, other.tobytes()) for other in others]
        if asked not in self._view_shapes:
            if len(self._view_shapes) == _MOST_VIEWS:
                self._view_shapes.clear()
            self._view_shapes[asked] = self._on_arrays(feeds, options)[0].value.shape
        return [SessionValue(data.reshape(self._view_shapes[asked]))]

    def _on_device(self, feeds: Sequence[SessionValue], options: Any) -> list[SessionValue]:
        kind, _, index = self._device.partition(":")
        binding = self._session.io_binding()
        bound = [feed.bindable(self._device) for feed in feeds]
        for name, value in zip(self._inputs, bound, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, kind, int(index or 0))
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        binding.clear_binding_inputs()
        if kind == "cuda":
            results, binding = cuda.detached_outputs(binding), None
        else:
            results = binding.get_outputs()
        return [
            SessionValue(
                value, "cpu" if value.device_name() == "cpu" else self._device, binding, at
            )
            for at, value in enumerate(results)
        ]


@cache
def _has_shared_threads() -> bool:
    """The first call makes the pool, which has to come before any session."""
    if hasattr(ort, "set_global_thread_pool_sizes"):
        ort.set_global_thread_pool_sizes(0, 1)
    return hasattr(ort, "set_global_thread_pool_sizes")


class NodeSessions:
    def __init__(self) -> None:
        self._recent: OrderedDict[str, NodeSession] = OrderedDict()
        self._packed: dict[str, NodeSession] = {}
        """Those that hold weights. Each stays until it is freed."""
        self._on_card: cuda.CardSessions[NodeSession] = cuda.CardSessions()
        self.settings: dict[str, SessionSettings] = {}
        """By device, the last that were used there."""

    def get(self, name: str) -> NodeSession | None:
        if name in self._recent:
            self._recent.move_to_end(name)
            return self._recent[name]
        return self._packed.get(name) or self._on_card.get(name)

    def free(self, name: Any) -> None:
        self._packed.pop(name, None)

    def add(self, name: str, model: NodeModel) -> NodeSession:
        def make() -> NodeSession:
            return NodeSession(self._build(model), model)

        self.settings[model.settings.device] = model.settings
        if model.settings.device.startswith("cuda"):
            return self._on_card.add(name, make, model.multiplies)
        session = make()
        (self._packed if model.has_weights else self._recent)[name] = session
        if len(self._recent) > _MOST_SESSIONS:
            self._recent.popitem(last=False)
        return session

    def add_all(self, models: Mapping[str, NodeModel], is_cancelled: Callable[[], bool]) -> None:
        def add(name: str) -> None:
            if name not in self._packed and not is_cancelled():
                with contextlib.suppress(GdebugError):
                    self.add(name, models[name])

        _has_shared_threads()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_BUILDERS)) as builders:
            list(builders.map(add, models))

    def _build(self, model: NodeModel) -> Any:
        has_shared_threads = _has_shared_threads()
        ort.set_seed(secrets.randbits(31))  # else every random node would draw the same numbers
        is_cuda = model.settings.device.startswith("cuda")
        settings = cuda.for_one_node(model.settings) if is_cuda else model.settings
        options, providers = options_for(settings)
        if is_cuda:
            cuda.share_arena(options, settings.device)
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if has_shared_threads:
            options.use_per_session_threads = False
        else:  # many spinning pools slow each other severalfold
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if model.is_strict and model.settings.device != "cpu":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            providers = providers and providers[:1]
        # From a file, so that external tensors are found.
        file = Path(f"kernel-{os.getpid()}-{threading.get_ident()}.onnx").absolute()
        try:
            file.write_bytes(model.data)
            return build(str(file), settings, options, providers)
        finally:
            file.unlink(missing_ok=True)
