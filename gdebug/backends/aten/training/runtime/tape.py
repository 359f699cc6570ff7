"""Following one forward pass op by op, and dropping the results that a plan names."""

import collections
import contextlib
import functools
import threading
import weakref

import torch
import torch.utils._python_dispatch

from gdebug.backends.aten.training.runtime.repeats import (
    _Any,
    _Call,
    _describe,
    _is_plain,
    _map,
    _parts,
    _readers,
    _Saved,
    _Value,
    _written,
)

_autograd: _Any = torch._C._autograd
_running = threading.local()
_fake_mode = functools.partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)


def _kernel_flags() -> _Any:
    cudnn = torch.backends.cudnn
    libraries: _Any = torch.backends.cuda.matmul, getattr(cudnn, "conv", cudnn)
    tf32 = [getattr(it, "fp32_precision", None) or it.allow_tf32 for it in libraries]
    return tf32, torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()


def _pack_hook() -> _Any:
    return (_autograd._top_saved_tensors_default_hooks(False) or [None])[0]


class _Tape(torch.utils._python_dispatch.TorchDispatchMode):
    """Sees the ops of one forward pass, and gives autograd a recipe for each planned result."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, keys: "_Keys") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.is_paused, self.refusal = keys, False, ""
        self.flags, self.fake_mode = _kernel_flags(), _fake_mode()
        self.seen: _Any = collections.Counter()
        self.values: _Any = weakref.WeakKeyDictionary()  # by storage

    def unseen(self, work: _Any, *args: _Any) -> _Any:
        before, self.is_paused = self.is_paused, True
        try:
            return work(*args)
        finally:
            self.is_paused = before

    def within(self, module: _Any, keys: "_Keys", forward: _Any) -> _Any:
        outer, self.keys = self.keys, keys
        try:
            return forward()
        finally:
            self.keys = outer
            if hasattr(module, "_get_fsdp_state"):  # only its own backward has its weights again
                self.values.clear()
                for weight in filter(_is_plain, module.parameters()):
                    _readers.pop(weight.untyped_storage(), None)  # gathering is no write

    def pack(self, t: _Any) -> _Any:
        if type(t) in (torch.Tensor, torch.nn.Parameter):
            with torch._C._DisableTorchDispatch():
                return _Saved(t, self.values, True)
        if (shard := _parts.get(type(t).__name__)) and (local := self.pack(t._local_tensor)).value:
            return self.unseen(shard, t, local)
        return self.unseen(_Saved, t, self.values, True)

    @contextlib.contextmanager
    def running(self) -> _Any:
        unpack = functools.partial(self.unseen, lambda saved: saved.get())
        outer, _running.tape = getattr(_running, "tape", None), self
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, unpack), self:
                yield
        finally:
            _running.tape = outer
            self.values.clear()

    def __torch_dispatch__(
        self, op: _Any, types: _Any, args: _Any = (), kwargs: _Any = None
    ) -> _Any:
        kwargs = kwargs or {}
        if types and any(t.__name__ in ("DTensor", "AsyncCollectiveTensor") for t in types):
            return NotImplemented  # it comes back as ops on local tensors
        if self.is_paused or not hasattr(op, "_schema") or _fake_mode() is not self.fake_mode:
            return op(*args, **kwargs)
        (name, writes, _), keys, call = _describe(op), self.keys, None
        if name in keys.totals:
            self.seen[keys, name] = count = self.seen[keys, name] + 1
            call = self.call(op, args, kwargs) if (name, count) in keys.dropped else None
        written = _written(op, args, kwargs) if writes else ()
        for storage in [t.untyped_storage() for t in written if t.layout == torch.strided]:
            self.values.pop(storage, None)
            for saved in _readers.pop(storage, ()):
                saved.before_write(storage)
        out = op(*args, **kwargs)
        if call is not None:
            for at in keys.dropped[name, count]:
                t = dict(enumerate(out)).get(at) if isinstance(out, list | tuple) else out
                if isinstance(t, torch.Tensor) and _is_plain(t):
                    version = t._version + any(t is target for target in written)
                    value = self.values[t.untyped_storage()] = _Value(call, t, version)
                    call.results.append((at, weakref.ref(value)))
        return out

    def call(self, op: _Any, args: _Any, kwargs: _Any) -> _Any:
        """None where a repeat might give another result."""
        # Inside an autograd.Function, such as a reentrant checkpoint, kernels may write unseen.
        if _pack_hook() != self.pack or not torch._C._is_fwd_grad_enabled():
            self.refusal = "parts of the model checkpoint themselves. Switch that off"
            return None
        given, tensors = (*args, *kwargs.values()), list[torch.Tensor]()
        _map(tensors.append, given)
        has_generator = torch.Generator in map(type, given)
        if has_generator or not all(map(_is_plain, tensors)) or _kernel_flags() != self.flags:
            return None
        name, _, is_random = _describe(op)
        kind = _parts.get("random") if is_random else _parts.get(name, _Call)
        if kind is None:
            self.refusal = f"{name} draws random numbers here, and did not when the plan was made"
        return kind and kind(op, args, kwargs, self.values)


class _Keys:
    """One module's part of a plan. `mul:2/3` is the second of its three `mul` ops, and
    `batch_norm.1` the second result of its only one."""

    def __init__(self, name: str, text: str, blocks: _Any = (), autocast: _Any = None) -> None:
        self.name, self.is_block, self.autocast = name, name in blocks, autocast
        self.unchecked: list[_Keys] = []  # in the model's own: all, until a miss has been told
        block = next((block for block in blocks if f"{name}.".startswith(f"{block}.")), "")
        self.place = name.removeprefix(block), text  # so blocks that are alike compile once
        self.totals: dict[str, int] = {}
        self.dropped: dict[tuple[str, int], list[int]] = {}
        for key in text.split():
            result, _, place = key.partition(":")
            op, _, at = result.partition(".")
            call, self.totals[op] = map(int, (place or "1/1").split("/"))
            self.dropped.setdefault((op, call), []).append(int(at or 0))
